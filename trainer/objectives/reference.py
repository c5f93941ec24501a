"""Passes without a gradient that come before an objective's own: for DPO's cache, and for KTO's baseline."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trainer.console import Activity, say
from trainer.data.corpus import Split
from trainer.data.examples import Example
from trainer.data.store import hash_of
from trainer.engine.batches import Work
from trainer.engine.learner import Measure
from trainer.model.scorer import Batch, Scorer
from trainer.objectives.base import log_ratios, per_sequence
from trainer.run import checkpoints
from trainer.run.manifest import require_manifest
from trainer.run.reference import NAME, ReferenceCache

if TYPE_CHECKING:
    from trainer.engine.loop import Loop

_PAIRS_FOR_EACH_RANK = 64  # at a time
_SECONDS_BETWEEN_WRITES = 300


@torch.no_grad()
def measured(loop: "Loop", work: Work, measure: Measure) -> list[Tensor]:
    """Return `measure` of each of this rank's micro-batches. Every rank must call it, and a signal ends the run."""
    module, was_training = loop.strategy.module, loop.learner.training
    module.eval()
    values = [module(batch or loop.batcher.idle(), {}, measure) for batch, _ in loop.rounds(work)]
    module.train(was_training)
    return values[: len(work.batches)]


def set_baseline(loop: "Loop", work: Work) -> None:
    """Give the micro-batches the mean log-ratio of their step's mismatched answers, over all ranks."""
    if work.mismatched is not None:
        own = measured(loop, work.mismatched, lambda *given: log_ratios(*given)[0].double().sum())
        (total,) = loop.world.total([float(sum(own))])
        for batch in work.batches:
            batch.baseline = total / work.mismatched.counts["examples"]


class CachedReference:
    """The reference's log-probabilities of all pairs that a run meets, which are computed before its first step.

    They are kept in the run's directory and in each checkpoint, so that a checkpoint resumes wherever it is taken.
    """

    def __init__(self, loop: "Loop", writing: Callable[[], AbstractContextManager[None]]) -> None:
        self._loop, self._writing, found = loop, writing, None
        if loop.world.is_main:
            hashes = np.concatenate([split.column("hash")[positions] for split, positions in self._pairs()])
            folders = [checkpoints.folder(loop.run, loop.step), loop.run]
            found = ReferenceCache.read(require_manifest(loop.run).id, hashes, folders)
        cache = loop.world.from_main(found)
        assert cache is not None
        self.cache = cache

    @property
    def needs_copy(self) -> bool:
        """Whether values are missing though the weights have changed, so that the first ones must be loaded too."""
        return self._loop.step > 0 and not self.cache.is_whole

    def _pairs(self) -> Iterator[tuple[Split, list[int]]]:
        corpus, schedule = self._loop.corpus, self._loop.schedule
        steps = range(1, min(schedule.steps, schedule.steps_per_epoch) + 1)
        yield corpus.train, sorted(position for step in steps for position in schedule.positions(step))
        if corpus.held_out is not None:
            yield corpus.held_out, list(range(len(corpus.held_out)))

    def complete(self) -> None:
        """Compute what is missing. What is done survives a signal, and most of it a kill."""
        loop, cache = self._loop, self.cache
        if cache.is_whole:
            return
        missing = {
            int(digest): (split, position)
            for split, positions in self._pairs()
            for hashes in [split.column("hash")[positions]]
            for position, digest, value in zip(positions, hashes, cache[hashes][:, 0], strict=True)
            if np.isnan(value)
        }
        how = ", with a frozen copy of the first weights" * self.needs_copy
        say(f"Reference: computing the log-probabilities of {len(missing):,} pairs{how}, for {loop.run / NAME}")
        places, size, written = list(missing.values()), _PAIRS_FOR_EACH_RANK * loop.world.size, time.monotonic()
        try:
            with Activity("Reference") as activity:
                for start in range(0, len(places), size):
                    self._compute(loop.batcher.laid_out([split[at] for split, at in places[start : start + size]]))
                    if loop.world.is_main:
                        activity.show(f"{min(start + size, len(places)):,} of {len(places):,} pairs")
                    if time.monotonic() - written > _SECONDS_BETWEEN_WRITES:
                        self._write()
                        written = time.monotonic()
        finally:
            self._write()

    def _write(self) -> None:
        if self._loop.world.is_main:
            with self._writing():
                self.cache.write(self._loop.run)

    def _compute(self, work: Work) -> None:
        totals = measured(self._loop, work, _answer_totals)
        own = [(_hashes(batch), sums.view(-1, 2).tolist()) for batch, sums in zip(work.batches, totals, strict=True)]
        for hashes, values in (part for rank in self._loop.world.from_all(own) for part in rank):
            self.cache[hashes] = values

    def give(self, batch: Batch, made_up: bool) -> None:
        """Put the values in a micro-batch. One that is `made_up`, to rehearse or to keep step, gets zeros."""
        batch.reference = np.zeros(batch.sequences) if made_up else self.cache[_hashes(batch)].ravel()


def _hashes(batch: Batch) -> list[int]:
    return [hash_of(Example(pair)) for pair in zip(batch.given[0::2], batch.given[1::2], strict=True)]


def _answer_totals(scorer: Scorer, batch: Batch, device: torch.device) -> Tensor:
    return per_sequence((scorer.frozen or scorer)(batch, device)[0].double(), batch)
