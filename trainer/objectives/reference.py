"""DPO's cache of the reference model's log-probabilities, for a full fine-tune, which overwrites that model."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from trainer.console import Activity, say
from trainer.data.corpus import Split
from trainer.data.examples import Example
from trainer.data.store import hash_of
from trainer.launch.control import RunControl
from trainer.model.scorer import Batch, Scorer, to_device
from trainer.objectives.base import MeasureAll, per_sequence
from trainer.run import checkpoints
from trainer.run.manifest import require_manifest
from trainer.run.reference import NAME, ReferenceCache

_PAIRS_FOR_EACH_RANK = 64  # at a time
_SECONDS_BETWEEN_WRITES = 300


class CachedReference:
    """The reference's log-probabilities of all pairs that a run meets, which are computed before its first step.

    They are kept in the run's directory and in each checkpoint, so that a checkpoint resumes wherever it is taken.
    """

    def __init__(self, control: RunControl) -> None:
        self._control, found = control, None
        if control.world.is_main:
            hashes = np.concatenate([split.column("hash")[positions] for split, positions in self._pairs()])
            folders = [checkpoints.folder(control.run, control.step), control.run]
            found = ReferenceCache.read(require_manifest(control.run).first.id, hashes, folders)
        cache = control.world.from_main(found)
        assert cache is not None
        self.cache = cache

    @property
    def needs_copy(self) -> bool:
        """Whether values are missing though the weights have changed, so that the first ones must be loaded too."""
        return self._control.step > 0 and not self.cache.is_whole

    def _pairs(self) -> Iterator[tuple[Split, list[int]]]:
        corpus = self._control.corpus
        yield corpus.train, self._control.schedule.all_positions()
        if corpus.held_out is not None:
            yield corpus.held_out, list(range(len(corpus.held_out)))

    def complete(self, measure: MeasureAll) -> None:
        """Compute what is missing. What is done survives a signal, and most of it a kill."""
        control, cache = self._control, self.cache
        if cache.is_whole:
            return
        missing = {
            int(digest): (split, position)
            for split, positions in self._pairs()
            for hashes in [split.column("hash")[positions]]
            for position, digest, value in zip(positions, hashes, cache[hashes][:, 0], strict=True)
            if np.isnan(value)
        }
        how = ", with a frozen copy of the first weights" if self.needs_copy else ""
        say(f"Reference: computing the log-probabilities of {len(missing):,} pairs{how}, for {control.run / NAME}")
        places, size, written = list(missing.values()), _PAIRS_FOR_EACH_RANK * control.world.size, time.monotonic()
        try:
            with Activity("Reference") as activity:
                for start in range(0, len(places), size):
                    self._compute([split[at] for split, at in places[start : start + size]], measure)
                    if control.world.is_main:
                        activity.show(f"{min(start + size, len(places)):,} of {len(places):,} pairs")
                    if time.monotonic() - written > _SECONDS_BETWEEN_WRITES:
                        self._write()
                        written = time.monotonic()
        finally:
            self._write()

    def _write(self) -> None:
        if self._control.world.is_main:
            with self._control.writing():
                self.cache.write(self._control.run)

    def _compute(self, pairs: list[Example], measure: MeasureAll) -> None:
        own = [(_hashes(batch), sums.view(-1, 2).tolist()) for batch, sums in measure(pairs, _answer_totals)]
        for hashes, values in (part for rank in self._control.world.from_all(own) for part in rank):
            self.cache[hashes] = values

    def log_ratios(self, scorer: Scorer, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Return each answer's log-probability less the cached one, [sequences], and the scorer's balancing loss."""
        reference = np.zeros(batch.sequences) if batch.made_up else self.cache[_hashes(batch)].ravel()
        policy, balancing = scorer(batch, device)
        # In fp64, since these are two large sums whose difference is small.
        return (per_sequence(policy.double(), batch) - to_device(reference, device)).float(), balancing


def _hashes(batch: Batch) -> list[int]:
    return [hash_of(Example(pair)) for pair in zip(batch.given[0::2], batch.given[1::2], strict=True)]


def _answer_totals(scorer: Scorer, batch: Batch, device: torch.device) -> Tensor:
    return per_sequence((scorer.frozen or scorer)(batch, device)[0].double(), batch)
