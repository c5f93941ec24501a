"""Deal a step's examples to ranks by cost, and lay each rank's into micro-batches under a token budget.

Every rank computes the same deal, so none needs to be told its share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trainer.data.examples import Example, Tokens
from trainer.data.layout import common_start, sorted_by_tokens

# A shared token is not computed again, but its keys and values are gathered for each branch, which takes memory.
_GATHERED_TOKEN_SHARE = 1 / 16


@dataclass(frozen=True)
class Dealing:
    ranks: int
    budget: int  # tokens in a micro-batch; an example over it goes alone
    share: bool
    packs: bool  # False: each sequence is a forward pass of its own
    paired: bool  # an example's sequences must meet in one micro-batch
    crossover: float  # the context at which attention costs a token as much as the rest of the model does

    def cost(self, length: NDArray[np.int64]) -> NDArray[np.float64]:
        """Of a sequence's first `length` tokens."""
        return length + length.astype(np.float64) ** 2 / (2 * self.crossover)


@dataclass(frozen=True)
class MicroBatch:
    sequences: list[Tokens]  # for pairs: chosen, rejected, chosen, rejected, ...
    tokens: int  # after sharing
    cost: float


class _Step:
    """A step's sequences in units that stay together, and how many first tokens any two have in common."""

    def __init__(self, examples: Sequence[Example], dealing: Dealing) -> None:
        self.sequences = [sequence for example in examples for sequence in example]
        self.width = 2 if dealing.paired else 1
        self.units = len(self.sequences) // self.width
        self.lengths = np.array([len(sequence) for sequence in self.sequences]).reshape(self.units, self.width)
        order = sorted_by_tokens(self.sequences)
        self.place = np.argsort(order)
        neighbours = [(self.sequences[a].ids, self.sequences[b].ids) for a, b in pairwise(order)]
        self._adjacent = np.array([common_start(*two) if dealing.share else 0 for two in neighbours], dtype=np.int64)
        # What each sequence shares within its own unit: a rejected answer has the chosen one's prompt.
        self.inner = np.zeros_like(self.lengths)
        if dealing.paired and dealing.share:
            self.inner[:, 1] = [common_start(chosen.ids, rejected.ids) for chosen, rejected in examples]

    def shared_with(self, unit: int) -> NDArray[np.int64]:
        """[units, width]: the longest start that each sequence has in common with one of this unit's."""
        best = np.zeros(len(self.sequences), dtype=np.int64)
        for place in self.place[unit * self.width : (unit + 1) * self.width]:
            best[place + 1 :] = np.maximum(best[place + 1 :], np.minimum.accumulate(self._adjacent[place:]))
            best[:place] = np.maximum(best[:place], np.minimum.accumulate(self._adjacent[:place][::-1])[::-1])
        return best[self.place].reshape(self.units, self.width)


class _Bin:
    """Units that are computed together. `shared` is how much of any sequence it already holds."""

    def __init__(self, step: _Step, dealing: Dealing) -> None:
        self._step, self._dealing, self.shared = step, dealing, step.inner.copy()
        self.units: list[int] = []
        self.tokens, self.room_taken, self.cost = 0, 0.0, 0.0

    def added_cost(self, unit: int) -> float:
        return float((self._dealing.cost(self._step.lengths[unit]) - self._dealing.cost(self.shared[unit])).sum())

    def added_room(self, unit: int) -> float:
        return float((self._step.lengths[unit] - self.shared[unit] * (1 - _GATHERED_TOKEN_SHARE)).sum())

    def add(self, unit: int) -> None:
        self.units.append(unit)
        self.cost += self.added_cost(unit)
        self.room_taken += self.added_room(unit)
        self.tokens += int((self._step.lengths[unit] - self.shared[unit]).sum())
        self.shared = np.maximum(self.shared, self._step.shared_with(unit))


def deal(examples: Sequence[Example], dealing: Dealing) -> list[list[MicroBatch]]:
    """Each rank's micro-batches, the costliest first, so that ranks which meet in every round wait least."""
    step = _Step(examples, dealing)
    ranks = [_Bin(step, dealing) for _ in range(dealing.ranks)]
    for unit in np.argsort(-dealing.cost(step.lengths).sum(axis=1), kind="stable").tolist():
        min(ranks, key=lambda rank: (rank.cost + rank.added_cost(unit), rank.cost)).add(unit)
    return [_micro_batches(step, rank.units, dealing) for rank in ranks]


def _micro_batches(step: _Step, units: list[int], dealing: Dealing) -> list[MicroBatch]:
    bins: list[_Bin] = []
    for unit in sorted(units, key=lambda unit: step.place[unit * step.width]):
        fitting = [b for b in bins if dealing.packs and b.room_taken + b.added_room(unit) <= dealing.budget]
        # A full micro-batch still takes a sequence that it already holds whole.
        fitting = fitting or [b for b in bins[-1:] if dealing.packs and b.added_cost(unit) == 0]
        if not fitting:
            bins.append(_Bin(step, dealing))
        min(fitting or bins[-1:], key=lambda b: b.added_cost(unit)).add(unit)
    return [
        MicroBatch(
            [step.sequences[unit * step.width + at] for unit in b.units for at in range(step.width)], b.tokens, b.cost
        )
        for b in sorted(bins, key=lambda b: -b.cost)
    ]
