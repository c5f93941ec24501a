"""Partition a step's examples among ranks by cost, and lay each rank's into micro-batches under a token budget.

Every rank computes the same partition, so none needs to be told its share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

from trainer.batching.forest import common_start, sorted_by_tokens
from trainer.data.examples import Group, StepItem, Tokens

# A shared token is not computed again, but its keys and values are gathered for each branch, which takes memory.
GATHERED_TOKEN_SHARE = 1 / 16
_WORTH_PARTING = 1.1  # a group's replies go to different ranks only if that makes the step this much faster

_Unit = Sequence[Tokens]  # sequences that stay in one micro-batch


@dataclass(frozen=True)
class Partitioning:
    ranks: int
    budget: int  # tokens in a micro-batch; an example over it goes alone
    share: bool
    packs: bool  # False: each sequence is a forward pass of its own
    paired: bool  # an example's sequences must meet in one micro-batch
    crossover: float  # the context at which attention costs a token as much as the rest of the model does
    lockstep: bool = False  # ranks meet in every micro-batch, and so must all run the same number

    def cost(self, length: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the cost of a sequence's first `length` tokens."""
        return length + length.astype(np.float64) ** 2 / (2 * self.crossover)

    def pairs(self, micro: "MicroBatch") -> float:
        """Count the pairs of a query and a key that it attends to."""
        return (micro.cost - micro.tokens) * self.crossover


@dataclass(frozen=True)
class MicroBatch:
    sequences: list[Tokens]  # for pairs: chosen, rejected, chosen, rejected, ...
    tokens: int  # after sharing
    cost: float


class _Step:
    """A step's sequences in units that stay together, and how many first tokens any two have in common."""

    def __init__(self, units: Sequence[_Unit], partitioning: Partitioning) -> None:
        self.units, self.sequences = units, [sequence for unit in units for sequence in unit]
        self.starts = np.cumsum([0, *map(len, units)])
        self.lengths = [np.array([len(sequence) for sequence in unit]) for unit in units]
        order = sorted_by_tokens(self.sequences)
        self.place = np.argsort(order)

        def shared(first: Tokens, second: Tokens) -> int:
            return common_start(first.token_keys, second.token_keys) if partitioning.share else 0

        self._adjacent = np.array([shared(self.sequences[a], self.sequences[b]) for a, b in pairwise(order)], np.int64)
        # What each sequence shares within its own unit: a rejected answer has the chosen one's prompt.
        self.inner = [np.array([0, *(shared(a, b) for a, b in pairwise(unit))]) for unit in units]

    def places(self, unit: int) -> NDArray[np.int64]:
        """Give the places of a unit's sequences in the order by tokens."""
        return self.place[self.starts[unit] : self.starts[unit + 1]]

    def shared_with(self, place: int) -> NDArray[np.int64]:
        """Count the first tokens that the sequence at this place has in common with that at each other place."""
        before = np.minimum.accumulate(self._adjacent[:place][::-1])[::-1]
        return np.concatenate([before, [0], np.minimum.accumulate(self._adjacent[place:])])


class _Bins:
    """Sets of units that are computed together."""

    def __init__(self, step: _Step, partitioning: Partitioning, count: int) -> None:
        self._step, self._partitioning = step, partitioning
        self.units: list[list[int]] = []
        self._holder = np.full(len(step.sequences), -1)  # the bin of the sequence at each place
        self._asked = -1, step.starts[:0]  # the last answer of `_shared`, and its unit
        self.tokens, self.room_taken, self.cost = np.zeros((3, 0))
        self.open(count)

    def open(self, count: int) -> None:
        self.units += [[] for _ in range(count)]
        self.tokens, self.room_taken, self.cost = np.pad(
            [self.tokens, self.room_taken, self.cost], ((0, 0), (0, count))
        )

    def _shared(self, unit: int) -> NDArray[np.int64]:
        """Find how much of each of this unit's sequences each bin already holds, as [bins, width]."""
        if self._asked[0] != unit:
            step, held = self._step, np.flatnonzero(self._holder >= 0)
            shared = np.tile(step.inner[unit][:, None], len(self.units))
            for own, place in zip(shared, step.places(unit), strict=True):
                np.maximum.at(own, self._holder[held], step.shared_with(place)[held])
            self._asked = unit, shared.T
        return self._asked[1]

    def added(self, unit: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Find the cost and the room that `unit` would add to each."""
        lengths, shared = self._step.lengths[unit], self._shared(unit)
        cost = (self._partitioning.cost(lengths) - self._partitioning.cost(shared)).sum(axis=1)
        return cost, (lengths - shared * (1 - GATHERED_TOKEN_SHARE)).sum(axis=1)

    def taking(self, unit: int) -> NDArray[np.bool_]:
        """Mark the bins with room for `unit`. An empty one takes anything, and a full one what it already holds."""
        cost, room = self.added(unit)
        fits = (self.room_taken + room <= self._partitioning.budget) | (cost == 0)
        return (self.tokens == 0) | (fits & self._partitioning.packs)

    def add(self, unit: int, to: int) -> None:
        cost, room = self.added(unit)
        self.units[to].append(unit)
        self.cost[to] += cost[to]
        self.room_taken[to] += room[to]
        self.tokens[to] += (self._step.lengths[unit] - self._shared(unit)[to]).sum()
        self._holder[self._step.places(unit)] = to

    def micro_batches(self, which: slice) -> list[MicroBatch]:
        """Return the bins as micro-batches, the costliest first, so that ranks in lockstep wait least."""
        step = self._step
        made = [
            MicroBatch([sequence for unit in units for sequence in step.units[unit]], int(n), cost)
            for units, n, cost in zip(self.units[which], self.tokens[which], self.cost[which].tolist(), strict=True)
            if units
        ]
        return sorted(made, key=lambda micro: -micro.cost)


def partition(examples: Sequence[StepItem], partitioning: Partitioning) -> list[list[MicroBatch]]:
    """Split a step's examples into each rank's micro-batches. A group's sequences stay together where they can."""
    if not examples:
        return [[] for _ in range(partitioning.ranks)]
    if partitioning.paired:
        return _partition_units([tuple(pair) for pair in examples], partitioning)
    singles = [(sequence,) for example in examples for sequence in example]
    if not (isinstance(examples[0], Group) and partitioning.share):
        return _partition_units(singles, partitioning)
    pieces = [piece for group in examples for piece in _pieces(list(group), partitioning)]
    whole = _partition_units(pieces, partitioning)
    if partitioning.ranks == 1:
        return whole
    parted = _partition_units(singles, partitioning)
    return parted if _WORTH_PARTING * duration(parted, partitioning) < duration(whole, partitioning) else whole


def _pieces(group: list[Tokens], partitioning: Partitioning) -> list[list[Tokens]]:
    """Cut a group of replies into as few pieces as the budget allows, since each computes the prompt."""
    pieces: list[list[Tokens]] = []
    room = 0.0
    for sequence in (group[index] for index in sorted_by_tokens(group)):
        shared = common_start(pieces[-1][-1].token_keys, sequence.token_keys) if pieces else 0
        room -= len(sequence) - shared * (1 - GATHERED_TOKEN_SHARE)
        if room < 0:
            pieces.append([])
            room = partitioning.budget - len(sequence)
        pieces[-1].append(sequence)
    return pieces


def _partition_units(units: Sequence[_Unit], partitioning: Partitioning) -> list[list[MicroBatch]]:
    step = _Step(units, partitioning)
    by_cost = np.argsort([-partitioning.cost(lengths).sum() for lengths in step.lengths], kind="stable").tolist()
    candidates = [_by_totals(step, by_cost, partitioning)]
    if partitioning.lockstep and partitioning.ranks > 1:
        candidates += [_by_rounds(step, by_cost, partitioning, reluctance) for reluctance in (1, 3)]
    return min(candidates, key=lambda parts: duration(parts, partitioning))


def duration(parts: list[list[MicroBatch]], partitioning: Partitioning) -> float:
    """Estimate a step's time: that of the slowest rank, or in lockstep that of the slowest in each round."""
    costs = [[micro.cost for micro in rank] for rank in parts]
    return sum(map(max, zip_longest(*costs, fillvalue=0.0))) if partitioning.lockstep else max(map(sum, costs))


def _by_totals(step: _Step, by_cost: list[int], partitioning: Partitioning) -> list[list[MicroBatch]]:
    """Give each unit to the rank that then has the least work, and pack each rank's units with their like."""
    ranks = _Bins(step, partitioning, partitioning.ranks)
    for unit in by_cost:
        ranks.add(unit, int(np.lexsort((ranks.cost, ranks.cost + ranks.added(unit)[0]))[0]))
    parts = []
    for units in ranks.units:
        bins = _Bins(step, partitioning, 1)
        for unit in sorted(units, key=lambda unit: step.place[step.starts[unit]]):
            bins.add(unit, int(np.where(bins.taking(unit), bins.added(unit)[0], np.inf).argmin()))
            if bins.units[-1]:
                bins.open(1)
        parts.append(bins.micro_batches(slice(None)))
    return parts


def _by_rounds(
    step: _Step, by_cost: list[int], partitioning: Partitioning, reluctance: float
) -> list[list[MicroBatch]]:
    """Put each unit where it lengthens its round least; a micro-batch that is begun counts `reluctance` times that.

    Of equal places it takes the one that adds the least work, then that with the most time to spare for each token of
    room, since small units can fill room but not time.
    """
    ranks = partitioning.ranks
    bins = _Bins(step, partitioning, ranks)
    for unit in by_cost:
        cost, room = bins.added(unit)
        spare = bins.cost.reshape(-1, ranks).max(axis=1).repeat(ranks) - bins.cost - cost
        delay = np.maximum(-spare, 0) * np.where(bins.tokens > 0, reluctance, 1)
        room_left = np.maximum(partitioning.budget - bins.room_taken - room, 1)
        bins.add(unit, int(np.lexsort((-spare / room_left, cost, np.where(bins.taking(unit), delay, np.inf)))[0]))
        if any(bins.units[-ranks:]):
            bins.open(ranks)
    return [bins.micro_batches(slice(rank, None, ranks)) for rank in range(ranks)]
