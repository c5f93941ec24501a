"""Partition a step's examples among ranks by cost, and lay each rank's into micro-batches under a token budget.

Every rank computes the same partition, so none needs to be told its share.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

from trainer.batching.forest import GATHERED_TOKEN_SHARE, common_start, computed_from, sorted_by_tokens
from trainer.batching.prefixes import Pack, Unit, pack_with_prefixes
from trainer.data.examples import Group, StepItem, Tokens

_WORTH_PARTING = 1.1  # a group's replies go to different ranks only if that makes the step this much faster
_WORTH_CACHING = 1.01  # and prefixes are cached only if that does
FORWARD_SHARE = 0.5  # of a pass in both directions, at the most: a cached prefix is run forward once more


def image_tokens(sequences: Iterable[Tokens]) -> int:
    """Count the tokens of the different images in `sequences`."""
    return sum({medium.digest: medium.length for sequence in sequences for medium in sequence.media}.values())


@dataclass(frozen=True)
class Partitioning:
    ranks: int
    budget: int  # tokens in a micro-batch; an example over it goes alone
    share: bool
    packs: bool  # False: each sequence is a forward pass of its own
    paired: bool  # an example's sequences must meet in one micro-batch
    crossover: float  # the context at which attention costs a token as much as the rest of the model does
    lockstep: bool = False  # ranks meet in every micro-batch, and so must all run the same number
    cache_tokens: int = 0  # that a rank's prefix cache holds
    fork_tokens: int = 0  # what the states of recurrent layers take of those, at each place where sequences leave it
    keeps_graphs: bool = False  # a backward pass may come after other micro-batches' passes
    image_token_cost: float = 0.0  # of the vision tower, for each of an image's tokens, once on each rank that has it

    def cost(self, length: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the cost of a sequence's first `length` tokens."""
        return length + length.astype(np.float64) ** 2 / (2 * self.crossover)

    def tower_cost(self, sequences: Iterable[Tokens]) -> float:
        return self.image_token_cost * image_tokens(sequences)

    def pairs(self, micro: "MicroBatch") -> float:
        """Count the pairs of a query and a key that it attends to."""
        return (micro.cost - micro.tokens) * self.crossover


@dataclass(frozen=True)
class MicroBatch(Pack):
    """A pack with its size. The sequences of pairs alternate: chosen, rejected, chosen, rejected, ..."""

    tokens: int  # after sharing
    cost: float
    is_prefixes: bool = False  # it fills the prefix cache. These come first among a rank's, in the order of passes
    keeps_graph: bool = False  # those prefixes hold their activations until their backward pass, and so run only once

    @property
    def passes(self) -> float:
        """Count its passes in both directions. One that only goes forward is a share of that."""
        return 1 + FORWARD_SHARE if self.is_prefixes and not self.keeps_graph else 1


class _Step:
    """A step's sequences in units that stay together, and how many first tokens any two have in common."""

    def __init__(self, units: Sequence[Unit], partitioning: Partitioning) -> None:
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
            MicroBatch([sequence for unit in units for sequence in step.units[unit]], [], int(n), cost)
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


def _partition_units(units: Sequence[Unit], partitioning: Partitioning) -> list[list[MicroBatch]]:
    step = _Step(units, partitioning)
    by_cost = np.argsort([-partitioning.cost(lengths).sum() for lengths in step.lengths], kind="stable").tolist()
    by_totals = _by_totals(step, by_cost, partitioning)
    by_images = []
    if partitioning.ranks > 1 and any(sequence.media for sequence in step.sequences):
        by_images.append(_by_images(step, by_cost, partitioning))
    candidates = [*by_images, by_totals]
    if partitioning.lockstep and partitioning.ranks > 1:
        candidates += [_by_rounds(step, by_cost, partitioning, reluctance) for reluctance in (1, 3)]
    best = min(candidates, key=lambda parts: duration(parts, partitioning))
    if not partitioning.cache_tokens:
        return best
    divisions = [by_totals] if partitioning.ranks == 1 else [by_totals, _by_subtrees(step, partitioning)]
    limit = duration(best, partitioning) / _WORTH_CACHING
    for division in by_images + divisions:
        cached = [_with_prefix_cache(micros, partitioning) for micros in division]
        if any(micro.is_prefixes for micros in cached for micro in micros) and duration(cached, partitioning) < limit:
            best, limit = cached, duration(cached, partitioning)
    return best


def _with_prefix_cache(micros: list[MicroBatch], partitioning: Partitioning) -> list[MicroBatch]:
    """Pack one rank's sequences again, so that the prefixes which several micro-batches share are computed once."""
    if len(micros) < 2:
        return micros
    sequences, width = [sequence for micro in micros for sequence in micro.sequences], 2 if partitioning.paired else 1
    units = [sequences[at : at + width] for at in range(0, len(sequences), width)]
    prefixes, branches = _around_prefixes(units, partitioning)
    if not prefixes:
        return micros

    # Prefixes that keep their graph take their room out of every micro-batch's budget, but never most of it.
    held = sum(micro.tokens for micro in prefixes)
    if partitioning.keeps_graphs and 2 * held <= partitioning.budget:
        kept, smaller = _around_prefixes(units, replace(partitioning, budget=partitioning.budget - held))
        if sum(micro.tokens for micro in kept) + max(micro.tokens for micro in smaller) <= partitioning.budget:
            return [replace(micro, keeps_graph=True) for micro in kept] + smaller
    return prefixes + branches


def _around_prefixes(units: Sequence[Unit], partitioning: Partitioning) -> tuple[list[MicroBatch], list[MicroBatch]]:
    """Return the micro-batches that fill the prefix cache, and those that read it, the costliest first."""
    prefixes, branches = pack_with_prefixes(
        units, partitioning.budget, partitioning.cache_tokens, partitioning.fork_tokens
    )

    def micro_batch(pack: Pack, is_prefixes: bool) -> MicroBatch:
        return MicroBatch(pack.sequences, pack.cached, *_tokens_and_cost(pack, partitioning), is_prefixes)

    reading = sorted((micro_batch(pack, False) for pack in branches), key=lambda micro: -micro.cost)
    return [micro_batch(pack, True) for pack in prefixes], reading


def _tokens_and_cost(pack: Pack, partitioning: Partitioning) -> tuple[int, float]:
    """Count what a pack computes: its sequences, less what they read from the cache and what they share."""
    indexes, firsts = np.array(list(computed_from(pack.sequences, pack.cached))).T
    lengths = np.array([len(pack.sequences[index]) for index in indexes])
    firsts = firsts if partitioning.share else np.zeros_like(firsts)
    return int((lengths - firsts).sum()), float((partitioning.cost(lengths) - partitioning.cost(firsts)).sum())


def cache_needed(micros: Sequence[MicroBatch], partitioning: Partitioning) -> int:
    """Count the tokens of the prefix cache that one rank's micro-batches use."""
    tokens = sum(micro.tokens for micro in micros if micro.is_prefixes)
    prefixes = sum(len(micro.sequences) for micro in micros if micro.is_prefixes)
    return tokens + max(0, 2 * prefixes - 1) * partitioning.fork_tokens  # a tree has no more forks than that


def duration(parts: list[list[MicroBatch]], partitioning: Partitioning) -> float:
    """Estimate a step's time: that of the slowest rank, or in lockstep that of the slowest in each round."""
    prefixes = [[micro.cost * micro.passes for micro in rank if micro.is_prefixes] for rank in parts]
    branches = [[micro.cost for micro in rank if not micro.is_prefixes] for rank in parts]
    towers = [[partitioning.tower_cost(each for micro in rank for each in micro.sequences)] for rank in parts]
    stages = (prefixes, branches, towers)
    if partitioning.lockstep:
        return sum(max(costs) for stage in stages for costs in zip_longest(*stage, fillvalue=0.0))
    return max(sum(map(sum, own)) for own in zip(*stages, strict=True))


def _by_totals(step: _Step, by_cost: list[int], partitioning: Partitioning) -> list[list[MicroBatch]]:
    """Give each unit to the rank that then has the least work, and pack each rank's units with their like."""
    ranks = _Bins(step, partitioning, partitioning.ranks)
    for unit in by_cost:
        ranks.add(unit, int(np.lexsort((ranks.cost, ranks.cost + ranks.added(unit)[0]))[0]))
    return [_packed(step, units, partitioning) for units in ranks.units]


def _by_images(step: _Step, by_cost: list[int], partitioning: Partitioning) -> list[list[MicroBatch]]:
    """Give all units that begin with one image to one rank, the one with the least work, so that one tower runs it."""
    groups: dict[tuple[bool, int], list[int]] = {}
    for unit in by_cost:
        media = step.units[unit][0].media
        groups.setdefault((True, media[0].digest) if media else (False, unit), []).append(unit)

    def cost(units: list[int]) -> float:
        sequences = [sequence for unit in units for sequence in step.units[unit]]
        _, own = _tokens_and_cost(Pack(sequences, [0] * len(sequences)), partitioning)
        return own + partitioning.tower_cost(sequences)

    ranks: list[list[int]] = [[] for _ in range(partitioning.ranks)]
    work = np.zeros(partitioning.ranks)
    for added, units in sorted(((cost(units), units) for units in groups.values()), reverse=True):
        rank = int(work.argmin())
        ranks[rank] += units
        work[rank] += added
    return [_packed(step, units, partitioning) for units in ranks]


def _by_subtrees(step: _Step, partitioning: Partitioning) -> list[list[MicroBatch]]:
    """Give each rank a run of neighbours in the order by tokens, which parts the fewest subtrees."""
    order = sorted(range(len(step.units)), key=lambda unit: step.place[step.starts[unit]])
    alone = [(partitioning.cost(step.lengths[unit]) - partitioning.cost(step.inner[unit])).sum() for unit in order]
    shared = [0, *(common_start(step.units[a][0].token_keys, step.units[b][0].token_keys) for a, b in pairwise(order))]
    added = alone - partitioning.cost(np.array(shared))

    def runs(most: float) -> list[list[int]]:
        made: list[list[int]] = []
        cost = np.inf
        for unit, own, more in zip(order, alone, added, strict=True):
            cost += more
            if cost > most:
                made.append([])
                cost = own
            made[-1].append(unit)
        return made

    least = bisect_left(range(int(sum(alone)) + 2), True, key=lambda most: len(runs(most)) <= partitioning.ranks)
    parts = [_packed(step, units, partitioning) for units in runs(least)]
    return parts + [[] for _ in range(partitioning.ranks - len(parts))]


def _packed(step: _Step, units: list[int], partitioning: Partitioning) -> list[MicroBatch]:
    """Pack one rank's units with their like."""
    bins = _Bins(step, partitioning, 1)
    for unit in sorted(units, key=lambda unit: step.place[step.starts[unit]]):
        bins.add(unit, int(np.where(bins.taking(unit), bins.added(unit)[0], np.inf).argmin()))
        if bins.units[-1]:
            bins.open(1)
    return bins.micro_batches(slice(None))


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
