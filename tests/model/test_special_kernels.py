"""Soft caps, sinks and linear attention against their definitions, and the logic of their GPU paths on a CPU."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support.learners import CPU
from trainer.model.attention import modified
from trainer.model.attention.kernels import Segments, sdpa
from trainer.model.attention.selection import Heads
from trainer.model.kernels import special as special_kernels
from trainer.model.recurrent import delta_rule

LENGTHS = [300, 37, 1, 170], [300, 317, 90, 170]
LINEAR = SimpleNamespace(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=8
)


def visible(window):
    distances = [
        torch.arange(keys - queries, keys)[:, None] - torch.arange(keys) for queries, keys in zip(*LENGTHS, strict=True)
    ]
    return torch.block_diag(*((distance >= 0) & (distance < (window or 999)) for distance in distances))


def by_definition(query, key, value, sinks, window, softcap):
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, dim=1)) * 0.4
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible(window), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, dim=1))


def random_inputs():
    torch.manual_seed(0)
    queries, keys = map(sum, LENGTHS)
    return [torch.randn(shape) for shape in [(queries, 4, 16), (keys, 2, 16), (keys, 2, 16), (4,)]]


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 20, 200])
def test_the_tiled_kernel_and_its_gradients_equal_the_definition(window, softcap):
    inputs = [tensor.requires_grad_() for tensor in random_inputs()]
    options = modified.Modified(0.4, window, softcap=softcap, sinks=inputs[3])
    got, wanted = modified.tiled(*inputs[:3], Segments(*LENGTHS, CPU), options), by_definition(*inputs, window, softcap)
    upstream = torch.randn_like(wanted)

    torch.testing.assert_close(
        *([side, *torch.autograd.grad(side, inputs, upstream)] for side in (got, wanted)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("window", [None, 20, 280])
def test_flex_attentions_blocks_cover_what_is_seen_and_whole_ones_hide_nothing(window):
    mask, seen = modified.block_mask(Segments(*LENGTHS, CPU), window), visible(window)
    blocks = torch.nn.functional.pad(seen, (0, -seen.shape[1] % 128)).split(128)
    for row, block in enumerate(blocks):
        partly = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        whole = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        columns = block.split(128, dim=1)
        assert whole == [at for at, part in enumerate(columns) if part.all()]
        assert {at for at, part in enumerate(columns) if part.any()} <= {*partly, *whole} and not {*partly} & {*whole}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_the_definition():
    inputs = random_inputs()
    got = modified.flex(*inputs[:3], Segments(*LENGTHS, CPU), modified.Modified(0.4, 20, softcap=1.5, sinks=inputs[3]))
    torch.testing.assert_close(got, by_definition(*inputs, 20, 1.5))


@pytest.mark.parametrize("modifier", ["softcap", "sinks"])
def test_a_kernel_that_drops_a_soft_cap_or_sinks_fails_its_check(modifier):
    arguments = Heads(4, 2, 16, 16, windowed=True), [modifier], CPU, torch.float32
    assert special_kernels.modified_fault(modified.tiled, *arguments) is None
    assert special_kernels.modified_fault(sdpa, *arguments) is not None


def row_by_row(*inputs, initial_state, cu_seqlens, cu_seqlens_cpu, output_final_state, detached=False, **options):
    """What flash-linear-attention's kernel computes, through transformers' reference for one sequence."""
    reference = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    rows = zip(*(tensor.split(cu_seqlens.diff().tolist(), 1) for tensor in inputs), strict=True)
    states = [None] * (len(cu_seqlens) - 1) if initial_state is None else initial_state.split(1)
    results = [
        reference(*row, initial_state=state, output_final_state=True, **options)
        for row, state in zip(rows, states, strict=True)
    ]
    outputs, finals = zip(*results, strict=True)
    finals = torch.cat(finals).detach() if detached else torch.cat(finals)
    return torch.cat(outputs, dim=1), finals if output_final_state else None


@pytest.mark.parametrize("detached", [False, True])
def test_a_call_for_each_depth_equals_the_plain_form_unless_gradients_stop_at_the_states(detached):
    def kernel(*inputs):
        return delta_rule.by_levels(lambda *parts, **options: row_by_row(*parts, **options, detached=detached), *inputs)

    fault = special_kernels.delta_rule_fault(kernel, LINEAR, CPU, torch.float32)
    assert fault.startswith("its gradient") if detached else fault is None
