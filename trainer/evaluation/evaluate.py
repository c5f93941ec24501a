"""Measure the base and the tuned model on the same held-out examples, for `trainer eval`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.console import Activity, say
from trainer.data.cases import Case, add_rows, cases_of
from trainer.data.examples import Example, Tokens
from trainer.errors import UnfitError
from trainer.evaluation import replies as metrics
from trainer.evaluation.held_out import HeldOut
from trainer.evaluation.losses import Losses
from trainer.evaluation.replies import ScoredReplies
from trainer.evaluation.teacher import add_divergence
from trainer.generation.generate import Decoding, Reply, Request
from trainer.generation.replies import ReplyParser
from trainer.generation.reply_format import format_of
from trainer.inference.models import SIDES, Models, Side
from trainer.inference.result import Result
from trainer.inference.thinking import thinks
from trainer.recipe import rewards
from trainer.rewards.judge import Judge, references_of, require_importable
from trainer.run.evaluation import Evaluation


@dataclass(frozen=True)
class Settings:
    rows: int | None = None  # examples to generate for
    batch_size: int | None = None
    max_new_tokens: int | None = None
    every_reply: bool = False  # also those that nothing grades


@dataclass(frozen=True)
class _Plan:
    """The replies to generate, the metrics that suit each though nobody asked for them, and notes on the choice."""

    cases: list[Case]
    default_metrics: list[list[str]]
    notes: list[str]


def evaluate(result: Result, held_out: HeldOut, settings: Settings) -> tuple[Evaluation, list[dict[str, Any]]]:
    """Return the means, and a record of each generated reply. A run that samples has replies alone, and no loss."""
    split, parser = held_out.split, ReplyParser(result.tokenizer, format_of(held_out.renderer))
    losses = None if split.sampling else Losses(result, held_out)
    plan = _plan(result, held_out, parser, settings)
    _require_functions(result, held_out, plan.cases, parser)
    models, replies, scored = Models(result), {}, {}
    for side in SIDES:
        examples = f"{len(split):,} examples, " if losses else ""
        say(f"Evaluating the {side} model: {examples}{len(plan.cases):,} replies to generate")
        if losses:
            losses.measure(models, side)
        replies[side] = _generate(models, side, result, plan.cases, settings)
        scored[side] = _score(result, plan, replies[side], parser, samples=losses is None)

    evaluation = Evaluation(
        run=result.manifest.id,
        step=result.step,
        data=split.store.files,
        examples=len(split) if losses else len(plan.cases),
        base=scored["base"].means(),
        tuned=scored["tuned"].means(),
        counts=scored["tuned"].counts(),
        notes=held_out.notes + plan.notes,
        judged="answers" if held_out.kind.has_label else "pairs",
    )
    if losses:
        losses.add_to(evaluation)
    if thinks(result):
        evaluation.notes.append("The tuned model thinks before every token; the base does not.")
    if evaluation.base.get("cut_off") or evaluation.tuned.get("cut_off"):
        evaluation.notes.append("A reply that was cut off is graded as it stands; --max-new-tokens gives it more room.")
    if losses is None:
        add_divergence(evaluation, models, result, {side: _examples(plan.cases, replies[side]) for side in SIDES})
    elif not held_out.kind.is_paired:
        add_divergence(evaluation, models, result, dict.fromkeys(SIDES, split))
    records = [
        {"source": case.source, "prompt": result.decode(case.prompt_ids), "wanted": case.wanted}
        | {side: scored[side].record(at) for side in SIDES}
        for at, case in enumerate(plan.cases)
    ]
    return evaluation, records


def _plan(result: Result, held_out: HeldOut, parser: ReplyParser, settings: Settings) -> _Plan:
    split, rows, recipe = held_out.conversations, settings.rows, result.recipe
    every, truncated = cases_of(split, range(len(split))[:rows], held_out.paired, held_out.renderer, result.stops)
    suited = metrics.default_metrics([next(iter(references_of(case, parser)), None) for case in every])
    if recipe.objective.scored_by:
        suited = [[] for _ in every]
    takes_all = split.sampling or recipe.evaluation.metrics or settings.every_reply
    chosen = [at for at, names in enumerate(suited) if names or takes_all]
    if split.sampling and not chosen:
        raise UnfitError("--rows is 0, and this run is measured by its replies alone. Give it a number of prompts.")
    if settings.every_reply and not chosen:
        cause = "--rows is 0" if rows == 0 else "the data has no whole reply, only plain or truncated text"
        raise UnfitError(f"--replies: there is nothing to generate, since {cause}.")
    notes = []
    if truncated:
        notes.append(f"{truncated:,} replies are truncated in the data, and not generated.")
    if parser.format.calls is None and held_out.split.store.contents.counts.get("with_tools"):
        notes.append("Tool calls are not graded: no known parser reads the calls of this chat template.")
    if chosen and rows is not None and rows < len(split):
        unit = "prompts" if split.sampling else "examples"
        notes.append(f"Replies are generated for the first {rows:,} of {len(split):,} {unit}.")
    if every and not chosen:
        notes.append("Free text is not graded. Add evaluation.metrics=[rouge_l], or read it with --replies FILE.")
    return _Plan([every[at] for at in chosen], [suited[at] for at in chosen], notes)


def _require_functions(result: Result, held_out: HeldOut, cases: list[Case], parser: ReplyParser) -> None:
    """Try the user's functions before a model is loaded, and give the cases the columns that they read."""
    try:
        require_importable(result.recipe.objective.scored_by, rewards.KEY)
    except UnfitError as error:
        advice = f"To name other rewards, or a file that has moved, add {rewards.KEY}=[...]."
        raise UnfitError(f"{error}\n{advice}") from error
    try:
        own = [metric for metric in metrics.metrics_named(result.recipe.evaluation.metrics) if not metric.is_built_in]
        if own and cases:
            require_importable(own, metrics.KEY)
            add_rows(cases, held_out.conversations, held_out.paired, held_out.found, held_out.renderer)
            metrics.rehearse(own, cases, parser)
    except UnfitError as error:
        raise UnfitError(f"{error}\nTo go without the run's metrics, add evaluation.metrics=[].") from error


def _generate(models: Models, side: Side, result: Result, cases: list[Case], settings: Settings) -> list[Reply]:
    limit = settings.max_new_tokens or result.recipe.reply_limit
    requests, done = [Request(case.prompt_ids, limit or case.default_limit) for case in cases], itertools.count(1)
    with Activity("Generating") as activity:

        def show_progress(*_: object) -> None:
            activity.show(f"{next(done):,} of {len(cases):,} replies")

        return models.generate(side, requests, Decoding(result.stops), settings.batch_size, show_progress)


def _score(result: Result, plan: _Plan, replies: list[Reply], parser: ReplyParser, samples: bool) -> ScoredReplies:
    """Score by the default metrics, the run's rewards and `evaluation.metrics`, which win where a name is shared."""
    recipe, scored = result.recipe, ScoredReplies(plan.cases, replies, parser)
    seconds, defaults = recipe.execution.timeout_seconds, dict.fromkeys(itertools.chain(*plan.default_metrics))
    with Judge(metrics.metrics_named(list(defaults)), metrics.KEY, parser) as judge:
        scored.add_default_metrics(judge, plan.default_metrics)
    if recipe.objective.scored_by:
        with Judge(recipe.objective.scored_by, rewards.KEY, parser, seconds) as judge:
            scored.add_rewards(judge, result.step)
    with Judge(metrics.metrics_named(recipe.evaluation.metrics), metrics.KEY, parser, seconds) as judge:
        scored.add_metrics(judge)
    if samples:
        scored.scores["reply_tokens"] = [len(reply.ids) for reply in replies]
    return scored


def _examples(cases: Sequence[Case], replies: Sequence[Reply]) -> list[Example]:
    """Put each reply after its prompt, as its targets."""
    examples = []
    for case, reply in zip(cases, replies, strict=True):
        ids = np.array([*case.prompt_ids, *reply.tokens], dtype=np.int64)
        examples.append(Example.of(Tokens(ids, np.arange(len(ids)) >= len(case.prompt_ids))))
    return examples
