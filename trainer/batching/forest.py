"""Lay sequences out as a forest: no padding, and tokens that sequences start with alike are there once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainer.data.examples import Tokens

Indexes = NDArray[np.int64]

# What a shared token takes of a micro-batch's budget for each further branch. It is little, since attention gathers the
# keys of only a few branches at a time, and saves none of them.
GATHERED_TOKEN_SHARE = 1 / 64


def _none() -> Indexes:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class Forest:
    """The input of one forward pass.

    Its tokens form segments, one after another. A segment's keys are its whole path: the tokens that it shares with
    earlier segments, then its own. Its queries are the last of those, so causal masks align at the bottom right.

    A path may begin with tokens from the step's prefix cache. Those are numbered after the forest's own.
    """

    ids: Indexes  # [tokens]
    positions: Indexes  # [tokens]
    query_lengths: list[int]  # [segments]
    key_lengths: list[int]  # [segments]
    keys: Indexes | None  # [sum(key_lengths)] into the tokens; None where nothing is shared
    # Each distinct (position, next token) whose log-probability is needed:
    score_at: Indexes  # [scores]
    score_token: Indexes  # [scores]
    # Each scored token of each sequence:
    target_score: Indexes  # [targets] into the scores
    target_sequence: Indexes  # [targets] into the sequences as they were given
    target_trained: NDArray[np.bool_]  # [targets] False for a prompt's token, scored on request
    paths: list[Indexes] = field(default_factory=list)  # each sequence's tokens, in the order given
    sequences: Sequence[Tokens] = ()  # as they were given
    cached: Indexes = field(default_factory=_none)  # [cached tokens] their places in the cache, in rising order
    # In a forest of prefixes, whose own tokens go into the cache:
    cached_at: int | None = None  # the place of the first
    forks: Indexes = field(default_factory=_none)  # the tokens from which other forests go on
    scored_elsewhere: Indexes = field(default_factory=_none)  # the tokens whose final states other forests use

    def in_cache(self, tokens: Indexes) -> Indexes:
        """Return the places in the prefix cache of those `tokens` that come from it."""
        return self.cached[tokens[tokens >= len(self.ids)] - len(self.ids)]


def common_start(first: Indexes, second: Indexes) -> int:
    """Count the first tokens that two sequences have in common, given their `token_keys`."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def text_positions(sequence: Tokens) -> Indexes:
    """Return the positions of all tokens that can be scored, which the first and those of images cannot."""
    return 1 + np.flatnonzero(sequence.token_keys[1:] >= 0)


def sorted_by_tokens(sequences: Sequence[Tokens]) -> list[int]:
    """Order the sequences so that each shares most with its neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].token_keys.tobytes())


def computed_from(sequences: Sequence[Tokens], cached: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield each sequence's index, in the order of a forest, and the position of its first token of its own.

    `cached` counts the tokens that each reads from the prefix cache.
    """
    previous, previous_cached = _none(), 0
    for index in sorted_by_tokens(sequences):
        token_keys = sequences[index].token_keys
        shared = common_start(previous, token_keys) if cached[index] == previous_cached else 0
        yield index, max(shared, cached[index])
        previous, previous_cached = token_keys, cached[index]


def lay_out(
    sequences: Sequence[Tokens], share: bool, score_all: Sequence[bool] | None = None, cached: Sequence[Indexes] = ()
) -> Forest:
    """Lay sequences out as one forest.

    `score_all` marks those whose untrained tokens are scored too. `cached` has, for each, the places in the prefix
    cache of its first tokens.
    """
    cached = cached or [_none()] * len(sequences)
    if share:
        order = list(computed_from(sequences, [len(places) for places in cached]))
    else:
        order = [(index, 0) for index in range(len(sequences))]
    all_cached = np.unique(np.concatenate(cached))
    all_own = sum(len(sequences[index]) - shared for index, shared in order)
    ids, positions, paths, query_lengths = [], [], [], []
    scored_at, scored_token, scored_sequence, scored_trained = [], [], [], []
    path, count, whole_paths = _none(), 0, {}
    for index, shared in order:
        sequence = sequences[index]
        own = len(sequence) - shared
        if shared == len(cached[index]):
            path = all_own + np.searchsorted(all_cached, cached[index])
        path = np.concatenate([path[:shared], np.arange(count, count + own)])
        count, whole_paths[index] = count + own, path
        if own:
            ids.append(sequence.ids[shared:])
            positions.append(np.arange(shared, len(sequence)))
            paths.append(path)
            query_lengths.append(own)
        everything = score_all is not None and score_all[index]
        targets = text_positions(sequence) if everything else np.flatnonzero(sequence.trained)
        scored_at.append(path[targets - 1])
        scored_token.append(sequence.ids[targets])
        scored_sequence.append(np.full(len(targets), index))
        scored_trained.append(sequence.trained[targets])

    scores, target_score = np.unique(
        np.concatenate(scored_at) << 32 | np.concatenate(scored_token), return_inverse=True
    )
    key_lengths = [len(path) for path in paths]
    return Forest(
        ids=np.concatenate(ids),
        positions=np.concatenate(positions),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        keys=None if key_lengths == query_lengths else np.concatenate(paths),
        score_at=scores >> 32,
        score_token=scores & 0xFFFFFFFF,
        target_score=target_score,
        target_sequence=np.concatenate(scored_sequence),
        target_trained=np.concatenate(scored_trained),
        paths=[whole_paths[index] for index in range(len(sequences))],
        sequences=sequences,
        cached=all_cached,
    )
