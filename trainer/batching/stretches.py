"""Divide attention over a forest, so that keys which many tokens see are read once and not gathered for each branch."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trainer.batching.forest import Forest, Indexes
from trainer.batching.tree import levels, segment_paths, tokens_before

_SHORTEST_STRETCH = 32  # fewer keys cost less to gather for each branch than to attend to by themselves
_LONGEST_MASKED = 512  # a longer branch gathers nothing, since it gains by a causal kernel


@dataclass(frozen=True)
class Stretch:
    """Consecutive keys with no branch point inside, and consecutive queries that attend to them."""

    keys: slice
    queries: slice
    is_cached: bool = False  # otherwise the queries begin with the keys' own tokens


@dataclass(frozen=True)
class Branch:
    """The tokens of a segment that are in no stretch, and those before them on their path that are in none either."""

    tokens: slice
    before: Indexes


def divide(forest: Forest) -> tuple[list[Stretch], list[Branch]]:
    """Return stretches and branches that have each pair of a query and a key that it sees exactly once."""
    shared = [stretch for stretch in _stretches(forest) if stretch.queries != stretch.keys]
    in_trunk = _trunk(forest, shared)
    branches = []
    for path, own in zip(segment_paths(forest), forest.query_lengths, strict=True):
        rest = path[~in_trunk[path]]
        if len(rest):
            tokens = rest[-own:]
            branches.append(Branch(slice(int(tokens[0]), int(tokens[-1]) + 1), rest[:-own]))
    return [stretch for stretch in shared if in_trunk[stretch.keys.start]], branches


def _trunk(forest: Forest, shared: list[Stretch]) -> NDArray[np.bool_]:
    """Mark the tokens of long stretches, and those that come before one or before a long segment."""
    in_trunk = np.zeros(len(forest.ids) + len(forest.cached), bool)
    for stretch in shared:
        in_trunk[stretch.keys] = stretch.keys.stop - stretch.keys.start >= _SHORTEST_STRETCH
    for path, own in zip(segment_paths(forest), forest.query_lengths, strict=True):
        if own > _LONGEST_MASKED:
            in_trunk[path[:-own]] = True
        in_trunk[path[: np.flatnonzero(in_trunk[path]).max(initial=0)]] = True
    return in_trunk


def _stretches(forest: Forest) -> list[Stretch]:
    """Return each stretch of keys with the tokens that descend from it. Unless it is cached, those follow it."""
    firsts = np.cumsum([0, *forest.query_lengths])
    depths = np.append(forest.positions[firsts[:-1]], 0)
    depths[:-1][np.array(list(tokens_before(forest).values())) >= len(forest.ids)] = 0  # the roots of new trees
    spans = sorted((int(s), int(s + n)) for v in levels(forest) for s, n in zip(v.starts, v.lengths, strict=True))
    found = []
    for start, end in spans:
        last = int(firsts[(firsts >= end) & (depths <= forest.positions[end - 1])][0])
        found.append(Stretch(slice(start, end), slice(start, last)))
    return found + _cached_stretches(forest, firsts.tolist())


def _cached_stretches(forest: Forest, firsts: list[int]) -> list[Stretch]:
    """`firsts` has each segment's first token, and then the number of tokens."""
    if not len(forest.cached):
        return []
    tokens, found = len(forest.ids), []
    sees = np.zeros((len(forest.query_lengths), len(forest.cached)), bool)
    for segment, path in enumerate(segment_paths(forest)):
        sees[segment, path[path >= tokens] - tokens] = True
    cuts = 1 + np.flatnonzero((sees[:, 1:] != sees[:, :-1]).any(axis=0))
    for start, end in pairwise([0, *cuts.tolist(), len(forest.cached)]):
        runs = np.flatnonzero(np.diff(sees[:, start], prepend=False, append=False)).reshape(-1, 2)
        keys = slice(tokens + start, tokens + end)
        found += [Stretch(keys, slice(firsts[first], firsts[last]), is_cached=True) for first, last in runs]
    return found
