"""The GPU paths of soft caps, sinks, wide heads and linear attention, and their memory at 32,768 tokens."""

import time

import pytest
import torch

from tests.support.architectures import miniature, real_config
from tests.support.learners import gradients_of, learner_for, random_forest, recomputing, step_of, twin_of
from tests.support.oracle import sft_loss
from trainer.model.attention.kernels import Segments, sdpa
from trainer.model.attention.modified import Modified, flex, tiled
from trainer.model.attention.selection import Heads
from trainer.model.kernels import special as special_kernels
from trainer.model.recurrent import delta_rule

pytestmark = pytest.mark.gpu
KERNELS = {"flex": flex, "tiled": tiled, "sdpa": sdpa}
LAYERS = {  # those of Gemma 2 9B and gpt-oss, and Gemma 4 31B's global ones
    "softcap": Heads(16, 8, 256, 256, windowed=True),
    "sinks": Heads(64, 8, 64, 64, windowed=True),
    "wide": Heads(32, 4, 512, 512, windowed=False),
}


@pytest.mark.parametrize(
    ("layer", "kernel"), [("softcap", "flex"), ("sinks", "flex"), ("wide", "sdpa"), ("softcap", "tiled")]
)
def test_a_kernel_is_right_and_makes_no_full_matrix_at_32k(device, layer, kernel, record_property):
    heads, attend, tokens = LAYERS[layer], KERNELS[kernel], 32768
    assert special_kernels.modified_fault(attend, heads, [layer], device, torch.bfloat16) is None

    segments = Segments([tokens - 2000, 2000], [tokens - 2000, tokens], device)
    shapes = [(tokens, heads.queries), (2 * tokens - 2000, heads.keys), (2 * tokens - 2000, heads.keys)]
    inputs = [torch.randn(*shape, heads.size, device=device, dtype=torch.bfloat16).requires_grad_() for shape in shapes]
    sinks = torch.randn(heads.queries, device=device).requires_grad_() if layer == "sinks" else None
    options = Modified(softcap=50.0 if layer == "softcap" else None, sinks=sinks)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    output = attend(*inputs, segments, options)
    gradients = torch.autograd.grad(output, inputs, output.detach())
    assert all(bool(gradient.isfinite().all()) for gradient in gradients)
    peak = torch.cuda.max_memory_allocated() - before
    record_property("seconds_at_32k", round(time.perf_counter() - began, 3))
    record_property("peak_gib_at_32k", round(peak / 2**30, 2))
    print(f"{layer}, {kernel}: {peak / 2**30:.2f} GiB and {time.perf_counter() - began:.3f} s at 32k")

    assert peak < heads.queries * tokens**2 * 2 / 4  # a quarter of the scores in bf16
    last = tiled(inputs[0][-100:], inputs[1][-tokens:], inputs[2][-tokens:], Segments([100], [tokens], device), options)
    assert (output[-100:] - last).float().norm() < 0.03 * last.float().norm()


def test_flash_linear_attention_equals_the_plain_form_on_a_forest(device):
    pytest.importorskip("fla", reason="flash-linear-attention is not installed")
    fault = special_kernels.delta_rule_fault(delta_rule.flash_linear, real_config("Qwen3.5"), device, torch.bfloat16)
    if fault and "Triton >=" in fault:
        pytest.skip(fault)
    assert fault is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 0.3)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", ["Gemma 2", "gpt-oss", "Qwen3.5", "Granite hybrid", "Llama 4"])
def test_a_forest_trains_as_plain_transformers_does_on_a_cpu(device, name, dtype, tolerance, record_property):
    """In bf16, these large weights make rounding count, and some tokens choose other experts."""
    learner, examples = (
        learner_for(miniature(name), device=device, dtype=dtype, targets=["attention"]),
        random_forest(0),
    )
    twin = twin_of(learner)
    wanted = sft_loss(twin, [tokens for (tokens,) in examples])
    theirs = gradients_of(twin, wanted)
    _, figures, ours = step_of(recomputing(learner, 2, keeps_attention=True), examples)
    got, expected = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    record_property("gradient_difference", difference := float((got - expected).norm() / expected.norm()))

    assert figures["nll_loss"] == pytest.approx(wanted.item(), rel=tolerance / 10) and difference < tolerance
