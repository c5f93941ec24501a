"""Lay out a rank's micro-batches around a prefix cache: those that fill it, and those that read it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trainer.batching.forest import Indexes
from trainer.batching.prefixes import Pack, PrefixIndex
from trainer.batching.tree import entries
from trainer.data.examples import Tokens
from trainer.model.prefix_cache import PrefixCache
from trainer.model.scorer import Batch

ScoreAll = Callable[[Sequence[Tokens]], Sequence[bool] | None]


def batches_with_cache(
    prefixes: Sequence[Pack],
    branches: Sequence[Pack],
    score_all: ScoreAll = lambda _: None,
    seed: tuple[int, ...] = (),
) -> tuple[list[Batch], list[Batch], PrefixCache]:
    """Return a batch for each of `prefixes` and of `branches`, and the empty cache that they all use."""
    index = PrefixIndex([sequence for pack in prefixes for sequence in pack.sequences])

    def batch_of(pack: Pack, scores_all: Sequence[bool] | None) -> Batch:
        cached = [index.places(sequence, length) for sequence, length in zip(pack.sequences, pack.cached, strict=True)]
        return Batch(pack.sequences, packed=True, share=True, score_all=scores_all, seed=seed, cached=cached)

    filling = [batch_of(pack, None) for pack in prefixes]
    reading = [batch_of(pack, score_all(pack.sequences)) for pack in branches]
    forests = [batch.forests[0] for batch in filling + reading]
    forks = np.unique(np.concatenate([forest.in_cache(entries(forest)) for forest in forests]))
    scored = np.unique(np.concatenate([forest.in_cache(forest.score_at) for forest in forests]))
    first = 0
    for batch in filling:
        own_forks, own_scored = _among(forks, first, batch.tokens), _among(scored, first, batch.tokens)
        batch.forests = [replace(batch.forests[0], cached_at=first, forks=own_forks, scored_elsewhere=own_scored)]
        first += batch.tokens
    cache = PrefixCache(index.tokens, forks)
    for batch in filling + reading:
        batch.cache = cache
    return filling, reading, cache


def _among(places: Indexes, first: int, tokens: int) -> Indexes:
    """Number those of the cache's `places` that a forest's tokens fill, from `first` on, as that forest does."""
    return places[(first <= places) & (places < first + tokens)] - first
