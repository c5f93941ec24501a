"""Measure the objective on the held-out examples: over all of them, and for each source."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trainer.data.cases import by_source
from trainer.data.corpus import Split
from trainer.data.examples import StepItem
from trainer.engine.executor import StepExecutor
from trainer.rollout.source import ExampleSource

_EXAMPLES_FOR_EACH_RANK = 16  # at least, in one pass


def held_out_means(
    executor: StepExecutor, source: ExampleSource, held_out: Split, names: list[str]
) -> dict[str, float]:
    """Return `loss` and the objective's metrics, and `loss/NAME` for the data sources that have `names`."""
    objective, defined = executor.learner.objective, executor.learner.metrics
    size = source.schedule.batch_size
    if not objective.examples_interact:
        size = max(size, _EXAMPLES_FOR_EACH_RANK * source.control.world.size)
    everything = by_source(held_out, names) if names else {"": list(range(len(held_out)))}
    examples, groups = source.held_out(held_out, everything)

    def parts(positions: Sequence[int]) -> Iterator[list[StepItem]]:
        return ([examples[at] for at in positions[start : start + size]] for start in range(0, len(positions), size))

    counts: dict[str, Counter[str]] = {name: Counter() for name in groups}
    for name, positions in groups.items():
        for part in parts(positions):
            counts[name].update(objective.counts(part))
    whole: Counter[str] = Counter()
    for counted in counts.values():
        whole.update(counted)  # unlike +, this keeps a count of zero
    totals: Counter[str] = Counter()
    losses = {}
    for name, positions in groups.items():
        shares: Counter[str] = Counter()
        for part in parts(positions):
            shares.update(executor.run(executor.batcher.work(part), whole))
        totals.update(shares)
        # Each term was divided by the count over all sources, and must be divided by this one's instead.
        losses[f"loss/{name}"] = sum(
            (shares[key] * metric.weight if len(defined) > 1 else shares["loss"])
            * (whole[metric.per] / max(counts[name][metric.per], 1))
            for key, metric in defined.items()
            if metric.weight and metric.in_eval_loss
        )
    return dict(totals) | (losses if names else {})
