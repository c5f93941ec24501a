"""Offloading, tiles and partial recomputation change neither the loss nor a gradient."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.allocations import bytes_in_use
from tests.support.learners import (
    assert_same_gradients,
    gradients_of,
    holding,
    learner_for,
    random_forest,
    random_pairs,
    resized,
    step_of,
    twin_of,
)
from tests.support.oracle import sft_loss
from trainer.data.examples import Tokens
from trainer.model.activations import dropout, offload
from trainer.model.attention import kernels
from trainer.model.scorer import Batch
from trainer.recipe.objectives import Dpo, Orpo

CASES = {
    "experts": ("glm4_moe_lite", None, {"targets": ["attention", "mlp", "experts"], "dropout": 0.2}),
    "a norm after the MLP": ("gemma3", None, {"dropout": 0.2}),
    "full weights": ("glm4_moe_lite", None, {"type": "none"}),
    "dora on the MLP alone": ("mistral", None, {"type": "dora", "targets": ["mlp"], "dropout": 0.2}),
    "nf4 pairs": ("llama", Orpo(type="orpo"), {"nf4": True, "dropout": 0.2}),
    "hybrid pairs": ("qwen3_5_moe", Dpo(type="dpo"), {"targets": ["mlp", "experts"], "dropout": 0.2}),
}


@pytest.mark.parametrize("case", CASES)
def test_offloading_and_tiles_give_the_plain_paths_loss_and_gradients(case):
    family, objective, adapter = CASES[case]
    examples = random_pairs(0, count=2) if objective else random_forest(0)

    def step(learner):
        torch.manual_seed(7)
        return step_of(learner, examples)

    loss, _, wanted = step(learner_for(f"miniature:{family}", objective, **adapter))
    for way in [{"layers": 3, "offloads": True, "tile_tokens": 16}, {"layers": 1, "tile_tokens": 17}]:
        got = step(holding(learner_for(f"miniature:{family}", objective, **adapter), **way))

        assert got[0] == pytest.approx(loss, rel=1e-6)
        assert_same_gradients(got[2], wanted)


def test_offloaded_layers_equal_plain_transformers_and_attend_once():
    calls = []

    def counted(*arguments):
        calls.append(None)
        return kernels.sdpa(*arguments)

    learner, examples = learner_for("miniature:glm4_moe_lite", kernel=counted), random_forest(0)
    twin = twin_of(learner)
    *_, gradients = step_of(holding(learner, 3, offloads=True, tile_tokens=32), examples, share=False)

    assert_same_gradients(gradients, gradients_of(twin, sft_loss(twin, [tokens for (tokens,) in examples])))
    assert len(calls) == 3


def test_what_is_offloaded_leaves_the_device_and_is_freed_with_the_graph(monkeypatch):
    stored, made = [], offload._Offloaded.__init__

    def noted(self, tensor, layer):
        made(self, tensor, layer)
        stored.append((weakref.ref(self), weakref.ref(tensor.untyped_storage())))

    monkeypatch.setattr(offload._Offloaded, "__init__", noted)
    learner = holding(learner_for("miniature:glm4_moe_lite", type="none"), 3, offloads=True)
    learner.model.model.layers[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(),))
    sequence = Tokens(np.arange(50), np.arange(50) > 0)
    loss = learner(Batch([sequence], True, False), {"target_tokens": 1})[0]

    # An input and an attention output for each layer. The last two layers' would only have to come straight back.
    assert [storage() is None for _, storage in stored] == [True] * 2 + [False] * 4
    loss.backward()
    assert [holder() for holder, _ in stored] == [None] * 6


@pytest.mark.parametrize("tile_tokens", [None, 64])
def test_an_offloaded_layer_leaves_nothing_on_the_device_that_grows_with_the_tokens(tile_tokens):
    def held(layers, tokens):
        folder = resized("glm4_moe_lite", f"model-{layers}", num_hidden_layers=layers, mlp_layer_types=None)
        learner = holding(learner_for(folder, dropout=0.1), layers, offloads=True, tile_tokens=tile_tokens)
        batch = Batch([Tokens(np.arange(tokens), np.arange(tokens) > 0)], True, False)
        with bytes_in_use() as in_use:
            loss = learner(batch, {"target_tokens": 1})[0]
        assert loss.requires_grad
        return in_use[-1]

    more_layers = [held(5, tokens) - held(4, tokens) for tokens in (128, 256)]

    assert (more_layers[1] - more_layers[0]) / 128 == 4 * 4  # each of four heads has its log-sum-exp


def test_dropout_draws_what_torchs_own_does():
    x = torch.randn(50, 33)
    torch.manual_seed(0)
    wanted = F.dropout(x, 0.3)
    torch.manual_seed(0)

    torch.testing.assert_close(dropout.Dropout(0.3)(x), wanted)


def test_lora_with_dropout_equals_pefts():
    learner, sequence = learner_for("miniature:llama", dropout=0.3), Tokens(np.arange(60), np.arange(60) > 0)
    twin = twin_of(learner).train()
    torch.manual_seed(0)
    wanted = gradients_of(twin, sft_loss(twin, [sequence]))
    torch.manual_seed(0)

    assert_same_gradients(step_of(learner, [(sequence,)])[2], wanted)


def branching(count, stem=100):
    return [(Tokens(np.r_[np.arange(stem), 200 + at], np.arange(stem + 1) > stem - 3),) for at in range(count)]


def test_many_branches_gather_their_keys_a_group_at_a_time():
    gathered = []

    def noting(query, key, *rest):
        gathered.append(len(key))
        return kernels.sdpa(query, key, *rest)

    learner, examples = learner_for("miniature:glm4_moe_lite", kernel=noting), branching(32)
    twin = twin_of(learner)
    *_, gradients = step_of(holding(learner, 2, offloads=True), examples)

    assert sum(gathered) == 3 * 32 * 101 and max(gathered) <= 2 * 132
    assert_same_gradients(gradients, gradients_of(twin, sft_loss(twin, [tokens for (tokens,) in examples])))


def test_sdpa_keeps_no_copy_of_grouped_keys_where_its_kernel_has_no_grouped_queries(monkeypatch):
    # Behind a wrapper, it gets the gathered keys that it gets on a GPU.
    learner, examples = learner_for("miniature:llama", kernel=lambda *given: kernels.sdpa(*given)), branching(32)
    wanted, keys, sdpa = step_of(learner, examples)[2], [], F.scaled_dot_product_attention

    def as_on_cuda(query, key, value, *rest, **options):
        assert query.shape[1] == key.shape[1]
        keys.append(weakref.ref(key.untyped_storage()))
        return sdpa(query, key, value, *rest, **options)

    monkeypatch.setattr(kernels, "masks_grouped_queries", lambda _: False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", as_on_cuda)
    loss = learner(Batch([tokens for (tokens,) in examples], True, True), {"target_tokens": 1})[0]

    assert loss.requires_grad and len(keys) == 2 * 32 and not any(key() for key in keys)
    assert_same_gradients(step_of(learner, examples)[2], wanted)
