"""Check the `evaluation` section against the held-out data, and settle what the run generates at each evaluation."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from trainer.batching.schedule import Schedule
from trainer.console import say, warn
from trainer.data import cases as held_out_cases
from trainer.data.chat.render import Renderer
from trainer.data.corpus import find_sources
from trainer.engine.job import HeldOutPlan, Job
from trainer.errors import UnfitError
from trainer.recipe.schema import Recipe
from trainer.run.best import Criterion, unknown_figure


def require_known_metrics(recipe: Recipe) -> None:
    if recipe.evaluation.metrics:
        from trainer.rewards.judge import require_known

        require_known(recipe.evaluation.metrics)
    if recipe.objective.scored_by:
        from trainer.workflows.preflight.rewards import require_importable

        require_importable(recipe)


def plan_evaluations(job: Job, renderer: Renderer) -> HeldOutPlan:
    plan = _held_out_plan(job, renderer)
    if job.recipe.objective.scored_by:
        from trainer.generation.replies import call_syntax
        from trainer.workflows.preflight.rewards import rehearse_rewards

        syntax = call_syntax(renderer)
        plan.call_syntax = asdict(syntax) if syntax else None
        plan.columns = rehearse_rewards(job, renderer.tokenizer, syntax)
    return plan


def _held_out_plan(job: Job, renderer: Renderer) -> HeldOutPlan:
    recipe, settings, split = job.recipe, job.recipe.evaluation, job.corpus().held_out
    if split is None or not len(split):
        if asked := [key for key in ("metrics", "best", "patience") if getattr(settings, key)]:
            raise UnfitError(f"evaluation.{asked[0]} needs held-out data. Set data.eval, or data.eval_fraction=0.1.")
        return HeldOutPlan()
    train, held_out = find_sources(recipe, job.train.commits | (job.held_out.commits if job.held_out else {}))
    found = held_out or train
    names = held_out_cases.source_names(found)
    is_told_apart = len(set(names)) > 1 or found[0].source.name is not None
    plan = HeldOutPlan(sources=names if is_told_apart else [])
    if settings.best and not recipe.plugins:  # a plug-in may add figures, and the first evaluation then tells
        _require_figure(recipe, list(held_out_cases.by_source(split, names)) * is_told_apart)
    if (settings.best or settings.patience) and _evaluations(job) < 2:
        warn(
            "the run is evaluated only at its start and its end, which leaves evaluation.best and patience no choice. "
            "Set output.eval_every=epoch, or a number of steps."
        )
    if not settings.metrics:
        if recipe.objective.scored_by:
            positions = held_out_cases.first_of_each(held_out_cases.by_source(split, names), settings.rows)
            plan.cases = [held_out_cases.prompt_case(split, position) for position in positions]
        return plan

    from trainer.evaluation.held_out import replies_only
    from trainer.export.saving import generation_config
    from trainer.generation.generate import context_length
    from trainer.generation.replies import call_syntax
    from trainer.rewards import judge as metrics

    split = replies_only(split, found, renderer, None if held_out else recipe.data.max_examples)
    stops = generation_config(job.source, renderer.tokenizer, job.stop_tokens).eos_token_id
    positions = held_out_cases.first_of_each(held_out_cases.by_source(split, names), settings.rows)
    cases, left_out = held_out_cases.cases_of(split, positions, recipe.trains_on_pairs, renderer, stops)
    plan.cases = [case for case in cases if len(case.prompt_ids) < (context_length(job.source.config()) or math.inf)]
    if metrics.reads_rows(settings.metrics):
        held_out_cases.add_rows(plan.cases, split, recipe.trains_on_pairs, found, renderer)
    syntax = call_syntax(renderer)
    metrics.rehearse(settings.metrics, plan.cases, syntax)
    plan.call_syntax = asdict(syntax) if syntax else None
    left_out += len(cases) - len(plan.cases)
    say(
        f"Metrics: {', '.join(map(metrics.name_of, settings.metrics))}, on {len(plan.cases):,} replies in "
        f"{len(positions):,} of {len(split):,} held-out examples"
        + f"; {left_out:,} more are too long, and left out"
        * bool(left_out)
    )
    return plan


def _evaluations(job: Job) -> int:
    """Count the evaluations after step 0."""
    schedule = Schedule.of(job.recipe, job.summary.examples)
    return -(-schedule.steps // (schedule.in_steps(job.recipe.output.eval_every) or schedule.steps))


def _require_figure(recipe: Recipe, sources: Sequence[str]) -> None:
    from trainer.objectives import objective_for

    own = list(objective_for(recipe.objective).metrics)
    known = ["eval_loss", *(f"eval_loss/{name}" for name in sources), *(f"eval_{name}" for name in own if own[1:])]
    if rewards := recipe.objective.scored_by:
        known = ["eval_reward", *(f"eval_reward/{reward.figure}" for reward in rewards), "eval_reply_tokens"]
    known += [*recipe.evaluation.figures, *["eval_cut_off"] * bool(recipe.evaluation.metrics or rewards)]
    if (criterion := Criterion.of(recipe)).figure not in known:
        raise UnfitError(unknown_figure(criterion, known))
