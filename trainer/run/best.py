"""Rank a run's evaluations by one metric, for the best checkpoint, early stopping and sweeps."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.console import nearest
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints
from trainer.run.manifest import Manifest, require_manifest
from trainer.run.metrics import Line, evaluations, read_metrics

_LOWER_IS_BETTER = {"kl", "entropy", "reward_rejected", "cut_off", "reply_tokens"}
# Keys under `objective` that leave the meaning of its loss and its reward as it is.
_NOT_IN_DEFINITION = {"sampler", "samples", "max_new_tokens", "rewards"}


def _stem(metric: str) -> str:
    return metric.removeprefix("eval_").partition("/")[0]


def is_loss(metric: str) -> bool:
    return "loss" in _stem(metric).split("_") or _stem(metric) in ("divergence", "perplexity")


def is_higher_better(metric: str) -> bool:
    """Give the direction of a metric of an evaluation. One that is unknown, such as a user's own, is a score."""
    return not is_loss(metric) and _stem(metric) not in _LOWER_IS_BETTER


def main_metric(recipe: Recipe) -> str:
    """Name what tells how a run goes. Where there are rewards, the loss is near zero whatever happens."""
    return "reward" if recipe.objective.scored_by else "loss"


def definition(recipe: Recipe, metric: str) -> str:
    """Describe what a metric measures in this recipe. Two runs' values can be compared only if this is the same."""
    name, objective = _stem(metric), recipe.objective
    if name in recipe.evaluation.metrics or any(own.endswith(f":{name}") for own in recipe.evaluation.metrics):
        return name
    if name in ("cut_off", "reply_tokens"):
        return name
    if name == "reward_accuracy":
        return objective.type
    if name == "reward" and objective.scored_by:
        rewards = [(reward.name.rpartition(":")[2], reward.weight, reward.options) for reward in objective.scored_by]
        return json.dumps(sorted(rewards, key=str), sort_keys=True)
    settings = objective.model_dump(mode="json", exclude=_NOT_IN_DEFINITION)
    return json.dumps([settings, recipe.data.train_on], sort_keys=True)


@dataclass(frozen=True)
class Criterion:
    metric: str  # a key of an evaluation's line
    higher_is_better: bool

    @classmethod
    def of(cls, recipe: Recipe) -> "Criterion":
        """Return the recipe's criterion, which without `evaluation.best` is the held-out reward or loss."""
        settings = recipe.evaluation
        metric = "eval_" + (settings.best or main_metric(recipe)).removeprefix("eval_")
        return cls(metric, is_higher_better(metric) if settings.higher_is_better is None else settings.higher_is_better)

    def ranked(self, lines: list[Line]) -> list[Line]:
        """Return the evaluations after step 0 that have the metric, the best first. Of equals, the earlier wins."""
        found = [line for line in evaluations(lines) if line["step"] and self.is_in(line)]
        return sorted(found, key=lambda line: line[self.metric], reverse=self.higher_is_better)

    def is_in(self, line: Line) -> bool:
        value = line.get(self.metric)
        return isinstance(value, int | float) and not math.isnan(value)

    def is_worse(self, line: Line, than: Line) -> bool:
        gain = line[self.metric] - than[self.metric]
        return bool(gain < 0 if self.higher_is_better else gain > 0)

    def since_best(self, lines: list[Line]) -> int:
        """Count the evaluations that have come after the best one."""
        best = self.ranked(lines)[:1]
        return sum(line["step"] > best[0]["step"] for line in evaluations(lines)) if best else 0


def _since_last_change(manifest: Manifest, lines: list[Line], metric: str) -> list[Line]:
    """Leave out the lines of earlier runs in the lineage for which `metric` measured another thing."""

    def measured(run: Manifest) -> tuple[str, str | None]:
        held_out = run.data.get("eval") if metric.startswith("eval_") else None
        return definition(run.recipe, metric), held_out.hash if held_out else None

    unlike = [ancestor.step for ancestor in manifest.lineage if measured(ancestor.manifest) != measured(manifest)]
    return [line for line in lines if line["step"] > max(unlike, default=-1)]


def comparable_lines(manifest: Manifest, lines: list[Line], metric: str) -> list[Line]:
    """Return the lines that have `metric`, without those of earlier runs in the lineage that measured another thing."""
    return [line for line in _since_last_change(manifest, lines, metric) if isinstance(line.get(metric), int | float)]


def lines_to_rank(run: Path, criterion: Criterion) -> list[Line]:
    """Read the lines of a run that `criterion` can set against each other."""
    return _since_last_change(require_manifest(run), read_metrics(run), criterion.metric)


def worse_than_start(manifest: Manifest, lines: list[Line], step: int) -> str | None:
    """Say so if the weights of `step` do worse on held-out data than those before the first step."""
    criterion = Criterion.of(manifest.recipe)
    by_step = {line["step"]: line for line in comparable_lines(manifest, lines, criterion.metric)}
    if 0 not in by_step or step not in by_step or not criterion.is_worse(by_step[step], than=by_step[0]):
        return None
    start = "the adapter that it started from" if manifest.recipe.adapter.start_from else "the base model"
    return (
        f"The result is worse than {start}: its held-out {criterion.metric.removeprefix('eval_')} is "
        f"{by_step[step][criterion.metric]:.4f}, against {by_step[0][criterion.metric]:.4f}. "
        "Try a lower training.learning_rate, fewer epochs, or more data."
    )


def best_saved(run: Path, criterion: Criterion, steps: Sequence[int] | None = None) -> Line | None:
    """Return the best evaluation of those whose step has a checkpoint: on this disk, or else among `steps`."""
    saved = checkpoints.steps(run) if steps is None else steps
    return next((line for line in criterion.ranked(lines_to_rank(run, criterion)) if line["step"] in saved), None)


def kept_step(run: Path, steps: Sequence[int] | None = None) -> int | None:
    """Return the step of the checkpoint that `evaluation.best` keeps."""
    recipe = require_manifest(run).recipe
    line = best_saved(run, Criterion.of(recipe), steps) if recipe.evaluation.best else None
    return line["step"] if line else None


def unknown_metric(criterion: Criterion, known: list[str]) -> str:
    guess = nearest(criterion.metric, known)
    question = f' Did you mean "{guess}"?' if guess else ""
    return (
        f'evaluation.best: an evaluation has no metric "{criterion.metric}".{question}\n'
        f"It has {', '.join(known)}; evaluation.metrics adds others."
    )
