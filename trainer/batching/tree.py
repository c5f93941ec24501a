"""Other views of a forest, for layers that attend within chunks or carry state from a token to the next."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from trainer.batching.forest import Forest, Indexes


def segment_paths(forest: Forest) -> list[Indexes]:
    """Return each segment's path: the tokens before it, then its own."""
    keys = np.arange(len(forest.ids)) if forest.keys is None else forest.keys
    return np.split(keys, np.cumsum(forest.key_lengths)[:-1])


def in_chunks(forest: Forest, chunk: int) -> tuple[list[int], list[int], Indexes]:
    """Return the query lengths, key lengths and keys with which a token sees only its own `chunk` positions."""
    query_lengths, keys = [], []
    for path, own in zip(segment_paths(forest), forest.query_lengths, strict=True):
        first = len(path) - own
        for start in range(first - first % chunk, len(path), chunk):
            keys.append(path[start : start + chunk])
            query_lengths.append(len(keys[-1]) - max(0, first - start))
    return query_lengths, [len(part) for part in keys], np.concatenate(keys)


def entries(forest: Forest) -> Indexes:
    """Return the cached tokens that one of the forest's own follows directly."""
    before = np.array(list(tokens_before(forest).values()))
    return np.unique(before[before >= len(forest.ids)])


def tokens_before(forest: Forest) -> dict[int, int]:
    """Map each segment's first token to the token that it follows, or to -1."""
    segments = zip(segment_paths(forest), forest.query_lengths, strict=True)
    return {int(path[-own]): int(path[-own - 1]) if own < len(path) else -1 for path, own in segments}


def _initial_states(forest: Forest) -> dict[int, int]:
    """Number what a path's own tokens can go on from: nothing, which is -1, and then each of the entries."""
    return {token: number for number, token in enumerate([-1, *entries(forest).tolist()])}


def with_history(forest: Forest, history: int) -> tuple[Indexes, Indexes]:
    """Lay each segment out after the `history` tokens before it, for a convolution without padding.

    Return the tokens in that order, and each token's place in the result. After the forest's own tokens come `history`
    numbers for a path that has no earlier tokens, and as many for the last cached ones up to each of its entries.
    """
    tokens, initial, parts = len(forest.ids), _initial_states(forest), []
    for path, own in zip(segment_paths(forest), forest.query_lengths, strict=True):
        cached = np.count_nonzero(path >= tokens)
        first = tokens + history * initial[int(path[cached - 1]) if cached else -1]
        parts.append(np.concatenate([np.arange(first, first + history), path[cached:]])[-own - history :])
    order = np.concatenate(parts)
    gaps = history * np.repeat(np.arange(len(forest.query_lengths)), forest.query_lengths)
    return order, np.arange(len(forest.ids)) + gaps


@dataclass(frozen=True)
class Level:
    """Stretches of consecutive tokens with no branch point inside, each of which goes on from one of the last level."""

    starts: Indexes  # [stretches] into the tokens
    lengths: Indexes  # [stretches]
    parents: Indexes  # [stretches] into the last level; in the first, 0 or 1 + the number of an entry
    forks: Indexes  # [forks] the stretches that end in one of the forest's forks

    @property
    def tokens(self) -> Indexes:
        return np.concatenate([start + np.arange(n) for start, n in zip(self.starts, self.lengths, strict=True)])


def levels(forest: Forest, longest: int | None = None) -> list[Level]:
    """Cut the forest at every branch point, and after `longest` tokens, and group the stretches by their depth."""
    before, tokens = tokens_before(forest), len(forest.ids)
    branch_points = [token for token in (*before.values(), *forest.forks.tolist()) if token < tokens]
    cuts = sorted({*before, *(token + 1 for token in branch_points), tokens})
    found: list[list[tuple[int, int, int]]] = []
    # A stretch's level and its place there, by its last token:
    ending_at = {token: (-1, number) for token, number in _initial_states(forest).items()}
    for first, end in pairwise(cuts):
        for start in range(first, end, longest or end):
            length = min(longest or end, end - start)
            depth, parent = ending_at[before.get(start, start - 1)]
            if depth + 1 == len(found):
                found.append([])
            ending_at[start + length - 1] = depth + 1, len(found[depth + 1])
            found[depth + 1].append((start, length, parent))
    made = []
    for level in found:
        starts, lengths, parents = np.array(level).T.copy()
        made.append(Level(starts, lengths, parents, np.flatnonzero(np.isin(starts + lengths - 1, forest.forks))))
    return made


def fork_order(found: list[Level]) -> Indexes:
    """Return the order that takes the forks of one level after another to that of their tokens."""
    return np.concatenate([level.starts[level.forks] for level in found]).argsort()
