"""Choose the prefixes that a rank computes once for a whole step, and pack what branches off them.

A rank's sequences form a tree. A subtree that fits a micro-batch stays whole. The tokens above those subtrees go into
the prefix cache, from which every micro-batch reads them.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from trainer.batching.forest import GATHERED_TOKEN_SHARE, Indexes, common_start, lay_out, sorted_by_tokens
from trainer.data.examples import Tokens

Unit = Sequence[Tokens]  # sequences that stay in one micro-batch


@dataclass(frozen=True)
class Pack:
    """The sequences of one micro-batch, and how many first tokens of each come from the cache."""

    sequences: list[Tokens]
    cached: list[int]


@dataclass(frozen=True)
class _Subtree:
    """Some neighbouring units, all of which read their first `cached` tokens from the cache."""

    units: range
    cached: int


class _Tree:
    """Units in the order of their stems. A stem is what a unit's sequences share, short of any one's last token."""

    def __init__(self, units: Sequence[Unit]) -> None:
        stems = [_stem(unit) for unit in units]
        order = sorted(range(len(units)), key=lambda index: stems[index].tobytes())
        self.units = [units[index] for index in order]
        self.shared = np.array([0, *(common_start(stems[a], stems[b]) for a, b in pairwise(order))])
        self._lengths = np.array([sum(map(len, unit)) for unit in self.units])
        inner = [sum(common_start(a.token_keys, b.token_keys) for a, b in pairwise(unit)) for unit in self.units]
        self._distinct = self._lengths - inner

    def room(self, subtree: _Subtree) -> float:
        """Count the tokens of a micro-batch's budget that it takes."""
        first, end = subtree.units.start, subtree.units.stop
        computed = self._distinct[first:end].sum() - subtree.cached - self.shared[first + 1 : end].sum()
        return float(computed + (self._lengths[first:end].sum() - computed) * GATHERED_TOKEN_SHARE)

    def fork(self, units: range) -> int:
        """Count the tokens that two or more units all share."""
        return int(self.shared[units.start + 1 : units.stop].min())

    def children(self, units: range) -> list[range]:
        fork = self.fork(units)
        starts = [at for at in units[1:] if self.shared[at] == fork]
        return [range(first, end) for first, end in pairwise([units.start, *starts, units.stop])]


def _stem(unit: Unit) -> Indexes:
    keys = unit[0].token_keys
    length = min(common_start(keys, sequence.token_keys[:-1]) for sequence in unit)
    for medium in unit[0].media:
        if medium.start < length < medium.start + medium.length:
            length = medium.start
    return keys[:length]


def pack_with_prefixes(
    units: Sequence[Unit], budget: int, cache_tokens: int, fork_tokens: int
) -> tuple[list[Pack], list[Pack]]:
    """Return the micro-batches that fill the cache, in their order, and those that read it.

    The cache holds `cache_tokens`, and each place where sequences leave it counts as `fork_tokens` more. Where it
    cannot hold every prefix, those of the most sequences come first.
    """
    tree = _Tree(units)
    prefixes: list[Tokens] = []
    whole: list[_Subtree] = []
    waiting = [(-len(units), 0, 0)]  # the largest subtree first: its negated size, its first unit, its cached tokens
    while waiting:
        negated_size, first, cached = heapq.heappop(waiting)
        subtree = _Subtree(range(first, first - negated_size), cached)
        if len(subtree.units) == 1 or tree.room(subtree) <= budget:
            whole.append(subtree)
            continue
        fork = tree.fork(subtree.units)
        if fork > cached:
            needed = fork - cached + fork_tokens
            if needed > cache_tokens:
                whole += _cut(tree, subtree, budget)
                continue
            cache_tokens -= needed
            prefixes.append(tree.units[first][0][:fork])
        for child in tree.children(subtree.units):
            heapq.heappush(waiting, (-len(child), child.start, fork))
    return _pack_prefixes(prefixes, budget), _pack_subtrees(tree, whole, budget)


def _cut(tree: _Tree, subtree: _Subtree, budget: int) -> list[_Subtree]:
    """Cut a subtree whose prefix is not cached into pieces that fit, each of which computes that prefix."""
    pieces = [replace(subtree, units=subtree.units[:1])]
    for unit in subtree.units[1:]:
        longer = replace(subtree, units=range(pieces[-1].units.start, unit + 1))
        if tree.room(longer) <= budget:
            pieces[-1] = longer
        else:
            pieces.append(replace(subtree, units=range(unit, unit + 1)))
    return pieces


def _pack_subtrees(tree: _Tree, subtrees: list[_Subtree], budget: int) -> list[Pack]:
    """Put each subtree, the largest first, into the first micro-batch that has room for it."""
    packs: list[Pack] = []
    free: list[float] = []
    for subtree in sorted(subtrees, key=tree.room, reverse=True):
        room = tree.room(subtree)
        at = next((at for at, left in enumerate(free) if room <= left), len(packs))
        if at == len(packs):
            packs.append(Pack([], []))
            free.append(budget)
        free[at] -= room
        for unit in subtree.units:
            packs[at].sequences.extend(tree.units[unit])
            packs[at].cached.extend(subtree.cached for _ in tree.units[unit])
    return packs


def _pack_prefixes(prefixes: list[Tokens], budget: int) -> list[Pack]:
    """Lay the prefixes into micro-batches in the order of their tokens, so that each goes on from those before it."""
    ordered = [prefixes[index] for index in sorted_by_tokens(prefixes)]
    packs: list[Pack] = []
    previous = np.empty(0, np.int64)
    free, cached = 0.0, 0
    for prefix, following in pairwise([*ordered, None]):
        assert prefix is not None
        if following is not None and common_start(prefix.token_keys, following.token_keys) == len(prefix):
            continue  # the next one holds it
        shared = common_start(previous, prefix.token_keys)
        room = len(prefix) - shared * (1 - GATHERED_TOKEN_SHARE)
        if room > free:
            packs.append(Pack([], []))
            free, cached = budget, shared
        free, cached, previous = free - room, min(cached, shared), prefix.token_keys
        packs[-1].sequences.append(replace(prefix, trained=np.zeros(len(prefix), bool)))
        packs[-1].cached.append(cached)
    return packs


class PrefixIndex:
    """Finds tokens in the cache, which holds them in the order in which its micro-batches compute them."""

    def __init__(self, prefixes: Sequence[Tokens]) -> None:
        """`prefixes` are the sequences of those micro-batches, in order."""
        forest = lay_out(prefixes, share=True)
        self.tokens, self._paths = len(forest.ids), forest.paths
        self._keys = [prefix.token_keys.tobytes() for prefix in prefixes]

    def places(self, sequence: Tokens, length: int) -> Indexes:
        """Return the places of a sequence's first `length` tokens."""
        return self._paths[bisect_left(self._keys, sequence.token_keys[:length].tobytes())][:length]
