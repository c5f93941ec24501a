"""This rank's part of a step, laid out and ready for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer.batching.mismatch import mismatched
from trainer.batching.partition import Partitioning, partition
from trainer.data.examples import StepItem, Tokens
from trainer.model.scorer import Batch
from trainer.objectives.base import Objective

_BRANCHES = 16  # enough to reach attention's bound on gathered keys, with eight query heads for each key head
_ANY_VOCABULARY = 256  # ids below this exist in every model


@dataclass(frozen=True)
class Work:
    batches: list[Batch]
    rounds: int  # the most micro-batches that any rank has
    counts: dict[str, int]  # over all ranks, as are those below
    tokens: int
    computed_tokens: int
    attended_pairs: float
    mismatched: "Work | None" = None  # the same prompts with each other's answers, where the objective measures those


@dataclass(frozen=True)
class Batcher:
    partitioning: Partitioning
    objective: Objective
    rank: int
    seed: int = 0
    mismatch_length: int | None = None  # the most tokens of a mismatched sequence; None makes none

    def _batch(self, sequences: Sequence[Tokens], step: int = 0) -> Batch:
        score_all = self.objective.score_all(sequences)
        return Batch(sequences, self.partitioning.packs, self.partitioning.share, score_all, seed=(self.seed, step))

    def work(self, examples: Sequence[StepItem], step: int = 0) -> Work:
        work = self.laid_out(examples, step)
        if self.mismatch_length is None:
            return work
        return replace(work, mismatched=self.laid_out(mismatched(examples, self.mismatch_length), step))

    def laid_out(self, examples: Sequence[StepItem], step: int = 0) -> Work:
        parts = partition(self.objective.computed(examples), self.partitioning)
        return Work(
            batches=[self._batch(micro.sequences, step) for micro in parts[self.rank]],
            rounds=max(1, *map(len, parts)),
            counts=self.objective.counts(examples),
            tokens=sum(len(sequence) for example in examples for sequence in example),
            computed_tokens=sum(micro.tokens for micros in parts for micro in micros),
            attended_pairs=sum(self.partitioning.pairs(micro) for micros in parts for micro in micros),
        )

    def largest(self, longest_examples: Sequence[StepItem]) -> Batch:
        """Make the worst micro-batch that a step of these could have, were all given to one rank.

        Its examples share nothing, so that it has the most tokens. Short branches off the end of the longest one then
        make attention gather as many keys as it ever does at a time.
        """
        (micros,) = partition(longest_examples, replace(self.partitioning, ranks=1, share=False))
        sequences = max(micros, key=lambda micro: micro.tokens).sequences
        if self.partitioning.share:
            sequences = [_with_token(sequence, 0, index) for index, sequence in enumerate(sequences)]
            longest, spare = max(sequences, key=len), sum(1 for example in longest_examples for _ in example) - 1
            stem = replace(longest, trained=np.arange(len(longest)) == len(longest) - 1)
            sequences += [_with_token(stem, -1, index) for index in range(min(_BRANCHES, spare + spare % 2))]
        return self._batch(sequences)

    def idle(self) -> Batch:
        """The least that passes through every layer, for a rank that must keep step with the others. It weighs zero."""
        sequence = Tokens(np.arange(1, 9), np.arange(8) > 0)
        return self._batch([sequence] * (2 if self.partitioning.paired else 1))


def _with_token(sequence: Tokens, position: int, token: int) -> Tokens:
    ids = sequence.ids.copy()
    ids[position] = token % _ANY_VOCABULARY
    return replace(sequence, ids=ids)
