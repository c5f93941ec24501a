"""What the `evaluation` section adds to a run, as callbacks: task metrics, the best checkpoint and early stopping."""

from statistics import fmean

from trainer.console import say, warn
from trainer.engine.callbacks import Callback, LoopView
from trainer.errors import TrainerError
from trainer.generation.replies import CallSyntax
from trainer.recipe.schema import Recipe
from trainer.rewards import judge as task_metrics
from trainer.run import checkpoints
from trainer.run.best import Criterion, best_saved, kept_step, unknown_figure
from trainer.run.metrics import SAMPLES, Line, read_metrics

_SAMPLES = 3


def with_evaluation(recipe: Recipe, others: list[Callback]) -> list[Callback]:
    """Put the metrics before the other callbacks and the ranking after them, so that each sees the figures it needs."""
    settings = recipe.evaluation
    callbacks = list(others)
    if settings.metrics or recipe.objective.scored_by:
        callbacks.insert(0, TaskMetrics())
    if settings.best is not None or settings.patience is not None:
        callbacks.append(KeepBest())
    return callbacks


class TaskMetrics(Callback):
    """Generates greedy replies to held-out prompts, and adds their rewards, metrics and a few samples to the line."""

    every_rank = True

    def on_evaluation(self, loop: LoopView, line: Line) -> None:
        cases, tokenizer = loop.job.evaluations.cases, loop.policy.tokenizer
        answers = loop.source.evaluate(cases)
        replies, scores, figures, fault = answers.replies, answers.scores, dict(answers.metrics), None
        completions = [task_metrics.Completion.of(tokenizer, reply) for reply in replies]
        if loop.world.is_main:
            try:
                own = self._metrics(loop, completions)
                scores, figures = scores | own, figures | task_metrics.means(own)
            except TrainerError as error:
                fault = str(error)
        if fault := loop.world.from_main(fault):
            loop.control.fail(fault)
        figures["cut_off"] = fmean(not reply.stopped for reply in replies)
        batch, verdict = list(zip(cases, completions, strict=True)), task_metrics.Verdict(scores)
        shown = range(0, len(cases), max(1, len(cases) // _SAMPLES))[:_SAMPLES]
        line |= {f"eval_{name}": value for name, value in figures.items()}
        line[SAMPLES] = [task_metrics.sample_of(tokenizer, batch, verdict, at) for at in shown]

    def _metrics(self, loop: LoopView, completions: list[task_metrics.Completion]) -> task_metrics.Scores:
        recipe, plan = loop.job.recipe, loop.job.evaluations
        syntax = CallSyntax(**plan.call_syntax) if plan.call_syntax else None
        seconds = recipe.execution.timeout_seconds
        return task_metrics.score(recipe.evaluation.metrics, plan.cases, completions, syntax, seconds)


class KeepBest(Callback):
    """Saves a checkpoint at each best evaluation, and stops the run when patience is used up.

    It keeps no state. metrics.jsonl and the checkpoints on disk say what is best, and so a resume changes nothing.
    """

    every_rank = True

    def on_evaluation(self, loop: LoopView, line: Line) -> None:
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
            loop.control.fail(verdict)

    def on_finish(self, loop: LoopView) -> None:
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
