"""What the `evaluation` section adds to a run, as callbacks: task metrics, the best checkpoint and early stopping."""

from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, cast

from trainer.console import say, warn
from trainer.engine.callbacks import Callback
from trainer.errors import TrainerError
from trainer.export.saving import generation_config
from trainer.generation.generate import Decoding, Request
from trainer.generation.replies import CallSyntax
from trainer.recipe.schema import Recipe
from trainer.rewards import judge as task_metrics
from trainer.rollout.on_policy import OnPolicySource, RewardedSource
from trainer.rollout.sampling import sample
from trainer.run import checkpoints
from trainer.run.best import Criterion, best_saved, kept_step, unknown_figure
from trainer.run.metrics import SAMPLES, Line, read_metrics

if TYPE_CHECKING:
    from trainer.engine.loop import Loop

_SAMPLES = 3


def with_evaluation(recipe: Recipe, others: list[Callback]) -> list[Callback]:
    """Put the metrics before the other callbacks and the ranking after them, so that each sees the figures it needs."""
    settings = recipe.evaluation
    ranks = settings.best is not None or settings.patience is not None
    return [*[TaskMetrics()] * bool(settings.metrics or recipe.objective.scored_by), *others, *[KeepBest()] * ranks]


class TaskMetrics(Callback):
    """Generates greedy replies to held-out prompts, and adds their rewards, metrics and a few samples to the line."""

    every_rank = True

    def on_start(self, loop: "Loop") -> None:
        self._tokenizer = loop.job.source.tokenizer()
        self._decoding = Decoding(
            generation_config(loop.job.source, self._tokenizer, loop.job.stop_tokens).eos_token_id
        )

    def on_evaluation(self, loop: "Loop", line: Line) -> None:
        recipe, cases = loop.job.recipe, loop.job.evaluations.cases
        requests = [Request(case.prompt_ids, recipe.reply_limit or case.default_limit) for case in cases]
        sampler = loop.source.sampler if isinstance(loop.source, OnPolicySource) else partial(sample, loop)
        replies = sampler(requests, self._decoding)
        completions = [task_metrics.Completion.of(self._tokenizer, reply) for reply in replies]
        figures: Line = {}
        scores, fault = {}, None
        if recipe.objective.scored_by:
            rewards = cast(RewardedSource, loop.source).rewards
            _, verdicts = rewards.judge(cases, [[reply] for reply in replies])
            scores = task_metrics.joined(verdicts)
            figures = rewards.figures(verdicts) | {"reply_tokens": fmean(len(reply.ids) for reply in replies)}
        if loop.world.is_main:
            try:
                own = self._metrics(loop, completions)
                scores, figures = scores | own, figures | task_metrics.means(own)
            except TrainerError as error:
                fault = str(error)
        if fault := loop.world.from_main(fault):
            loop.fail(fault)
        figures["cut_off"] = fmean(not reply.stopped for reply in replies)
        batch, verdict = list(zip(cases, completions, strict=True)), task_metrics.Verdict(scores)
        shown = range(0, len(cases), max(1, len(cases) // _SAMPLES))[:_SAMPLES]
        line |= {f"eval_{name}": value for name, value in figures.items()}
        line[SAMPLES] = [task_metrics.sample_of(self._tokenizer, batch, verdict, at) for at in shown]

    def _metrics(self, loop: "Loop", completions: list[task_metrics.Completion]) -> task_metrics.Scores:
        recipe, plan = loop.job.recipe, loop.job.evaluations
        syntax = CallSyntax(**plan.call_syntax) if plan.call_syntax else None
        seconds = recipe.execution.timeout_seconds
        return task_metrics.score(recipe.evaluation.metrics, plan.cases, completions, syntax, seconds)


class KeepBest(Callback):
    """Saves a checkpoint at each best evaluation, and stops the run when patience is used up.

    It keeps no state. metrics.jsonl and the checkpoints on disk say what is best, and so a resume changes nothing.
    """

    every_rank = True

    def on_evaluation(self, loop: "Loop", line: Line) -> None:
        settings, criterion = loop.job.recipe.evaluation, Criterion.of(loop.job.recipe)
        verdict = None
        if loop.world.is_main:
            lines, saved = [*read_metrics(loop.run), line], best_saved(loop.run, criterion)
            if (
                not any(criterion.is_in(earlier) for earlier in lines) and criterion.figure not in settings.figures
            ):  # which may judge no reply yet
                verdict = unknown_figure(criterion, [key for key in line if key.startswith("eval_")])
            elif settings.best and criterion.ranked([saved, line] if saved else [line])[:1] == [line]:
                verdict = "save"
            if settings.patience and criterion.since_best(lines) >= settings.patience:
                loop.stop(f"{criterion.figure} has not improved in {settings.patience} evaluation(s)")
        verdict = loop.world.from_main(verdict)
        if verdict == "save":
            loop.save()
        elif verdict:
            loop.fail(verdict)

    def on_finish(self, loop: "Loop") -> None:
        recipe = loop.job.recipe
        if not loop.world.is_main or not recipe.evaluation.best:
            return
        criterion = Criterion.of(recipe)
        while (step := kept_step(loop.run)) and (cause := checkpoints.damage(loop.run, step)):
            checkpoints.set_aside(loop.run, step, cause)
        checkpoints.prune(loop.run, recipe.output.keep, spared=step)
        if (saved := best_saved(loop.run, criterion)) is None:
            warn(f"no checkpoint has a value of {criterion.figure}, so final/ is the last step.")
            return
        if (best := criterion.ranked(read_metrics(loop.run))[0])["step"] != step:
            warn(f"step {best['step']} was the best, but its checkpoint is not in {loop.run}.")
        say(f"final/ is step {step}, the best by {criterion.figure} ({saved[criterion.figure]:.4f})")
