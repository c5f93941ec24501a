"""This rank's part of a step, laid out and ready for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.deal import Dealing, deal
from trainer.data.examples import Example, Tokens
from trainer.model.scorer import Batch
from trainer.objectives.base import Objective


@dataclass(frozen=True)
class Work:
    batches: list[Batch]
    rounds: int  # the most micro-batches that any rank has
    counts: dict[str, int]  # over all ranks, as are those below
    tokens: int
    computed_tokens: int
    attended_pairs: float


@dataclass(frozen=True)
class Batcher:
    dealing: Dealing
    objective: Objective
    rank: int
    seed: int = 0

    def _batch(self, sequences: Sequence[Tokens], step: int = 0) -> Batch:
        score_all = self.objective.score_all(sequences)
        return Batch(sequences, self.dealing.packs, self.dealing.share, score_all, seed=(self.seed, step))

    def work(self, examples: Sequence[Example], step: int = 0) -> Work:
        dealt = deal(examples, self.dealing)
        return Work(
            batches=[self._batch(micro.sequences, step) for micro in dealt[self.rank]],
            rounds=max(map(len, dealt)),
            counts=self.objective.counts(examples),
            tokens=sum(len(sequence) for example in examples for sequence in example),
            computed_tokens=sum(micro.tokens for micros in dealt for micro in micros),
            attended_pairs=sum(self.dealing.pairs(micro) for micros in dealt for micro in micros),
        )

    def largest(self, longest_examples: Sequence[Example]) -> Batch:
        """The fullest micro-batch of a step made of these, were nothing shared and all dealt to one rank."""
        (micros,) = deal(longest_examples, replace(self.dealing, ranks=1, share=False))
        sequences = max(micros, key=lambda micro: micro.tokens).sequences
        return Batch(sequences, self.dealing.packs, False, self.objective.score_all(sequences), seed=(self.seed, 0))

    def idle(self) -> Batch:
        """The least that passes through every layer, for a rank that must keep step with the others. It weighs zero."""
        sequence = Tokens(np.arange(1, 9), np.arange(8) > 0)
        return self._batch([sequence] * (2 if self.dealing.paired else 1))
