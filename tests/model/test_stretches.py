"""A CPU's attention by stretches and branches, against attention under a whole mask."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trainer.batching.prefixes import pack_with_prefixes
from trainer.batching.stretches import divide
from trainer.data.examples import Tokens
from trainer.model.attention import by_stretch
from trainer.model.attention.kernels import Options
from trainer.model.prefix_batches import batches_with_cache
from trainer.model.scorer import Batch


def forests(seed):
    """Sequences leave each other after short and long runs. They are laid out together, and around a prefix cache."""
    random, rows = np.random.default_rng(seed), [np.empty(0, np.int64)]
    for _ in range(10):
        parent = rows[random.integers(len(rows))]
        own = random.integers(1, 10**6, random.choice([1, 5, 40, 70, 530], p=[0.2, 0.3, 0.2, 0.25, 0.05]))
        rows.append(np.concatenate([parent[: random.choice([1, 3, 38, 41, 1000])], own]))
    sequences = [Tokens(np.append(0, ids), np.arange(len(ids) + 1) > 0) for ids in rows[1:]]
    filling, reading, _ = batches_with_cache(*pack_with_prefixes([[each] for each in sequences], 100, 10_000, 0))
    return [batch.forests[0] for batch in [Batch(sequences, packed=True, share=True), *filling, *reading]]


def seen_by_each_token(forest):
    sees = np.zeros((len(forest.ids), len(forest.ids) + len(forest.cached)), bool)
    for path in forest.paths:
        for position in np.flatnonzero(path < len(forest.ids)):
            sees[path[position], path[: position + 1]] = True
    return torch.as_tensor(sees)


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_attention_under_the_mask_of_each_tokens_path(seed):
    torch.manual_seed(seed)
    for forest in forests(seed):
        sees = seen_by_each_token(forest)
        queries, keys = sees.shape
        inputs = [torch.randn(*shape, 8, requires_grad=True) for shape in ((queries, 4), (keys, 2), (keys, 2))]
        heads_first = (tensor.transpose(0, 1).double() for tensor in inputs)
        wanted = F.scaled_dot_product_attention(*heads_first, sees, scale=0.7, enable_gqa=True).transpose(0, 1).float()
        got = by_stretch.attend(by_stretch.calls_for(forest), *inputs, None, Options(scale=0.7))
        upstream = torch.randn_like(got)

        torch.testing.assert_close(got, wanted)
        gradients = [torch.autograd.grad(output, inputs, upstream) for output in (got, wanted)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)


def test_a_long_start_is_read_once_and_a_short_one_is_gathered():
    start, fork = np.arange(100), np.arange(200, 203)
    rows = [np.r_[start, fork, 300:320], np.r_[start, fork, 400:410], np.r_[start, 500:530]]
    (forest,) = Batch([Tokens(ids, ids > 0) for ids in rows], packed=True, share=True).forests
    (stretch,), branches = divide(forest)

    assert (stretch.keys, stretch.queries) == (slice(0, 100), slice(0, 163))
    assert sorted(branch.before.tolist() for branch in branches) == [[], [], [100, 101, 102]]
