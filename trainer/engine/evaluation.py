"""What the `evaluation` section adds to a run, as callbacks: task metrics, the best checkpoint and early stopping."""

from trainer.console import say, warn
from trainer.engine.callbacks import Callback, LoopView
from trainer.errors import TrainerError
from trainer.evaluation.replies import KEY, ScoredReplies, metrics_named
from trainer.generation.replies import ReplyParser
from trainer.recipe.schema import Recipe
from trainer.rewards.judge import Judge, Verdict, sample_of
from trainer.run import checkpoints
from trainer.run.best import Criterion, best_saved, kept_step, lines_to_rank, unknown_metric
from trainer.run.metrics import SAMPLES, Line

_SAMPLES = 3


def with_evaluation(recipe: Recipe, others: list[Callback]) -> list[Callback]:
    """Put the metrics before the other callbacks and the ranking after them, so that each sees what it needs."""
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
        recipe, plan = loop.job.recipe, loop.job.evaluations
        parser, answers = ReplyParser(loop.policy.tokenizer, plan.reply_format), loop.source.evaluate(plan.cases)
        scored, fault = ScoredReplies(plan.cases, answers.replies, parser), None
        if loop.world.is_main:
            metrics, seconds = metrics_named(recipe.evaluation.metrics), recipe.execution.timeout_seconds
            try:
                with Judge(metrics, KEY, parser, seconds) as judge:
                    scored.add_metrics(judge)
            except TrainerError as error:
                fault = str(error)
        fault = loop.world.from_main(fault)
        if fault:
            loop.control.fail(fault)
        line |= {f"eval_{name}": value for name, value in (answers.metrics | scored.means()).items()}
        verdict = Verdict(answers.scores | {name: own for name, own in scored.scores.items() if name != "cut_off"})
        shown = range(0, len(plan.cases), max(1, len(plan.cases) // _SAMPLES))[:_SAMPLES]
        line[SAMPLES] = [sample_of(parser.tokenizer, scored.batch, verdict, at) for at in shown]


class KeepBest(Callback):
    """Saves a checkpoint at each best evaluation, and stops the run when patience is used up.

    It keeps no state. metrics.jsonl and the checkpoints on disk say what is best, and so a resume changes nothing.
    """

    every_rank = True

    def on_evaluation(self, loop: LoopView, line: Line) -> None:
        settings, criterion = loop.job.recipe.evaluation, Criterion.of(loop.job.recipe)
        verdict = None
        if loop.world.is_main:
            lines, saved = [*lines_to_rank(loop.run, criterion), line], best_saved(loop.run, criterion)
            if (
                not any(criterion.is_in(earlier) for earlier in lines) and criterion.metric not in settings.metric_keys
            ):  # which may judge no reply yet
                verdict = unknown_metric(criterion, [key for key in line if key.startswith("eval_")])
            elif settings.best and criterion.ranked([saved, line] if saved else [line])[:1] == [line]:
                verdict = "save"
            if settings.patience and criterion.since_best(lines) >= settings.patience:
                loop.stop(f"{criterion.metric} has not improved in {settings.patience} evaluation(s)")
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
            warn(f"no checkpoint has a value of {criterion.metric}, so final/ is the last step.")
            return
        if (best := criterion.ranked(lines_to_rank(loop.run, criterion))[0])["step"] != step:
            warn(f"step {best['step']} was the best, but its checkpoint is not in {loop.run}.")
        say(f"final/ is step {step}, the best by {criterion.metric} ({saved[criterion.metric]:.4f})")
