"""Measure the objective on the held-out examples: over all of them, and for each source."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from trainer.data.cases import by_source, first_of_each
from trainer.data.corpus import Split
from trainer.data.examples import Group, StepItem
from trainer.engine.batches import Work
from trainer.rollout.on_policy import OnPolicySource

if TYPE_CHECKING:
    from trainer.engine.loop import Loop


def held_out_means(loop: "Loop", run: Callable[[Work, dict[str, int]], dict[str, float]]) -> dict[str, float]:
    """Return `loss`, the objective's metrics, and `loss/SOURCE`. `run` makes one pass, and divides by given counts."""
    held_out, names, defined = loop.corpus.held_out, loop.job.evaluations.sources, loop.learner.metrics
    assert held_out is not None
    size = loop.schedule.batch_size
    if not loop.job.recipe.objective.entry.mismatches:  # or the loss depends on which examples meet
        size = max(size, 16 * loop.world.size)

    def parts(positions: Sequence[int]) -> Iterator[list[StepItem]]:
        return ([examples[at] for at in positions[start : start + size]] for start in range(0, len(positions), size))

    groups = by_source(held_out, names) if names else {"": list(range(len(held_out)))}
    examples: Split | dict[int, Group] = held_out
    if isinstance(loop.source, OnPolicySource):  # sampling is dear, so it takes evaluation.rows of the prompts
        taken = first_of_each(groups, loop.job.recipe.evaluation.rows)
        examples = dict(zip(taken, loop.source.held_out(held_out, taken), strict=True))
        groups = {name: own for name, positions in groups.items() if (own := sorted({*positions} & {*taken}))}
    counts: dict[str, Counter[str]] = {name: Counter() for name in groups}
    for name, positions in groups.items():
        for part in parts(positions):
            counts[name].update(loop.learner.objective.counts(part))
    whole: Counter[str] = Counter()
    for counted in counts.values():
        whole.update(counted)  # unlike +, this keeps a count of zero
    totals: Counter[str] = Counter()
    losses = {}
    for name, positions in groups.items():
        shares: Counter[str] = Counter()
        for part in parts(positions):
            shares.update(run(loop.batcher.work(part), whole))
        totals.update(shares)
        # Each term was divided by the count over all sources, and is now wanted over this one's.
        losses[f"loss/{name}"] = sum(
            (shares[key] * metric.weight if len(defined) > 1 else shares["loss"])
            * (whole[metric.per] / max(counts[name][metric.per], 1))
            for key, metric in defined.items()
            if metric.weight and metric.in_eval_loss
        )
    return dict(totals) | (losses if names else {})
