"""Each GPU path against plain fp32 transformers on the CPU, on random weights."""

import pytest
import torch

from tests.support.learners import (
    assert_same_gradients,
    gradients_of,
    holding,
    learner_for,
    random_forest,
    recomputing,
    resized,
    step_of,
    twin_of,
)
from tests.support.oracle import sft_loss
from trainer.families import FAMILIES
from trainer.model.attention import selection
from trainer.model.attention.kernels import KERNELS
from trainer.model.kernels import fused
from trainer.model.kernels.fused_forms import use_fused_forms
from trainer.model.loading.source import find_model
from trainer.model.scorer import Batch
from trainer.recipe.schema import Model

pytestmark = pytest.mark.gpu
HEADS = {
    "llama": selection.Heads(32, 8, 128, 128, windowed=False),
    "gemma3": selection.Heads(32, 16, 128, 128, windowed=True),
    "glm4_moe_lite": selection.Heads(20, 20, 256, 256, windowed=False),
}


def kernel_named(name, heads, device):
    """Skip a kernel that is not installed, or not made for this card. One that crashes or differs fails."""
    if name == "flash":
        pytest.importorskip("flash_attn")
    if name == "flash3":
        pytest.importorskip("flash_attn_interface")
    generation = torch.cuda.get_device_capability(device)[0]
    if (name != "sdpa" and generation < 8) or (name == "flash3" and generation != 9):
        pytest.skip(f"{name} is not made for compute capability {generation}")
    assert selection.self_test(KERNELS[name], heads, device, torch.bfloat16) is None
    return KERNELS[name]


def unrouted(family):
    """With every expert chosen for every token, since rounding could otherwise choose others."""
    return resized(family, "model", **({"num_experts_per_tok": 8} if FAMILIES[family].has_experts else {}))


def assert_close_to_plain(learner, twin, tolerance, record_property):
    examples = random_forest(0)
    wanted = sft_loss(twin, [tokens for (tokens,) in examples])
    theirs = gradients_of(twin, wanted)
    _, figures, ours = step_of(learner, examples)
    got, expected = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    difference = float((got - expected).norm() / expected.norm())
    record_property("gradient_difference", difference)
    assert figures["nll_loss"] == pytest.approx(wanted.item(), rel=tolerance / 10) and difference < tolerance


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_sdpa_at_real_head_sizes_with_branches_and_windows(device, name, heads):
    assert kernel_named(name, HEADS[heads], device) is KERNELS[name]  # or its self-test has failed


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("family", ["gemma3", "glm4_moe_lite"])
def test_a_kernel_trains_a_forest_whose_layers_are_recomputed(device, family, name, record_property):
    folder = unrouted(family)
    heads = selection.Heads.of(find_model(Model(name=folder)).config().get_text_config())
    learner = learner_for(folder, device=device, dtype=torch.bfloat16, kernel=kernel_named(name, heads, device))
    twin = twin_of(learner)
    assert_close_to_plain(recomputing(learner, 2, keeps_attention=True), twin, 0.1, record_property)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.1)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_parity(device, family, dtype, tolerance, record_property):
    targets = ["attention", "mlp"] + ["experts"] * bool(FAMILIES[family].has_experts)
    learner = learner_for(unrouted(family), device=device, dtype=dtype, targets=targets)
    assert_close_to_plain(learner, twin_of(learner), tolerance, record_property)


def test_nf4_experts(device, record_property):
    options = {"device": device, "dtype": torch.bfloat16, "nf4": True, "targets": ["mlp", "experts"]}
    learner = learner_for(unrouted("glm4_moe_lite"), **options)
    assert_close_to_plain(learner, twin_of(learner), 0.1, record_property)


def test_fused_norms_and_activations(device, record_property):
    learner = learner_for("miniature:gemma3", device=device, dtype=torch.bfloat16)
    twin, lines = twin_of(learner), fused.fuse(learner.model, device, torch.bfloat16, at_least=0)

    assert not any("not fused" in line for line in lines), lines
    assert_close_to_plain(learner, twin, 0.1, record_property)


def test_fused_lora_and_routing(device, record_property):
    options = {"device": device, "dtype": torch.bfloat16, "targets": ["attention", "mlp", "experts"]}
    learner = learner_for(unrouted("glm4_moe_lite"), **options)
    twin, lines = twin_of(learner), use_fused_forms(learner.model, device, torch.bfloat16, at_least=0)

    assert len(lines) == 4 and not any("not fused" in line for line in lines), lines
    assert_close_to_plain(learner, twin, 0.1, record_property)


def test_offloading_and_tiles_change_no_gradient_even_with_dropout(device, monkeypatch):
    monkeypatch.setattr("trainer.model.activations.offload._CHUNK_BYTES", 4096)
    folder = resized("glm4_moe_lite", "model", num_hidden_layers=6, mlp_layer_types=None)

    def gradients(layers, **way):
        learner = learner_for(folder, device=device, targets=["attention", "mlp", "experts"], dropout=0.2)
        torch.manual_seed(0)
        return step_of(holding(learner, layers, **way), random_forest(0, longest=600))[2]

    assert_same_gradients(gradients(6, offloads=True, tile_tokens=256), gradients(0))


def test_a_micro_batch_never_waits_for_the_gpu(device):
    learner = learner_for("miniature:glm4_moe_lite", device=device, dtype=torch.bfloat16, targets=["mlp", "experts"])
    examples = random_forest(0)
    holding(learner, 3, offloads=True, tile_tokens=64)
    loss = step_of(learner, examples)[0]  # compiles the kernels
    batch = Batch([tokens for (tokens,) in examples], packed=True, share=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = learner(batch, learner.objective.counts(examples))[0]
        again.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert again.item() == pytest.approx(loss, rel=1e-3)
