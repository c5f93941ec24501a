"""Attention over a forest on a CPU, where gathering each branch's keys would cost as much as attending to them.

Each long stretch of keys is read once, by its own tokens and all that descend from it, and the results are merged by
their log-sum-exps. SDPA does not return those, so this calls the operators behind it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.batching.forest import Forest
from trainer.batching.stretches import Branch, divide
from trainer.model.attention.kernels import Options, Segments

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@dataclass(frozen=True)
class Call:
    """The tokens of one call of the kernel."""

    queries: slice
    keys: slice | Tensor
    is_causal: bool = False  # aligned at the top left, so the queries after a stretch see all of it
    mask: Tensor | None = None
    merges: bool = False  # an earlier call may have had its queries


def calls_for(forest: Forest) -> list[Call]:
    stretches, branches = divide(forest)
    shared = [Call(each.queries, each.keys, is_causal=not each.is_cached, merges=True) for each in stretches]
    return [*map(_of_branch, branches), *shared]


def _of_branch(branch: Branch) -> Call:
    own, before = branch.tokens, len(branch.before)
    if not before:
        return Call(own, own, is_causal=True)
    keys = torch.cat([torch.as_tensor(branch.before), torch.arange(own.start, own.stop)])
    return Call(own, keys, mask=torch.full((len(keys) - before, len(keys)), -torch.inf).triu_(before + 1))


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _at(tokens: slice | Tensor, *tensors: Tensor) -> list[Tensor]:
    if isinstance(tokens, slice):
        return [tensor[:, :, tokens] for tensor in tensors]
    return [tensor.index_select(2, tokens) for tensor in tensors]


def _add_at(tokens: slice | Tensor, total: Tensor, part: Tensor) -> None:
    if isinstance(tokens, slice):
        total[:, :, tokens].add_(part)
    else:
        total.index_add_(2, tokens, part)


class _ByStretch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[Call], scale: float | None) -> Tensor:
        result, log_sums = query.new_zeros(query.shape), query.new_full(query.shape[:2], -torch.inf)
        ctx.save_for_backward(query, key, value, result, log_sums)
        ctx.calls, ctx.scale = calls, scale
        query, key, value, outputs, totals = _heads_first(query, key, value, result, log_sums)
        for call in calls:
            own, output, total = _at(call.queries, query, outputs, totals)
            part, part_total = _forward(
                own, *_at(call.keys, key, value), 0.0, call.is_causal, attn_mask=call.mask, scale=scale
            )
            if call.merges:
                total.copy_(torch.logaddexp(total, part_total))
                output.lerp_(part, (part_total - total).exp_()[..., None])
            else:
                total.copy_(part_total)
                output.copy_(part)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        results = [torch.zeros_like(tensor) for tensor in saved[:3]]
        gradient, query, key, value, outputs, totals = _heads_first(gradient, *saved)
        sums = _heads_first(*results)
        for call in ctx.calls:
            upstream, own, output, total = _at(call.queries, gradient, query, outputs, totals)
            inputs = upstream, own, *_at(call.keys, key, value), output, total
            parts = _backward(*inputs, 0.0, call.is_causal, attn_mask=call.mask, scale=ctx.scale)
            for tokens, whole, part in zip((call.queries, call.keys, call.keys), sums, parts, strict=True):
                _add_at(tokens, whole, part)
        return *results, None, None


def fits(query: Tensor, value: Tensor, options: Options, longest: int) -> bool:
    plain = not options.dropout and (options.window or longest) >= longest
    return plain and query.is_cpu and query.dtype == torch.float32 and query.shape[-1] == value.shape[-1]


def attend(calls: list[Call], query: Tensor, key: Tensor, value: Tensor, _: Segments, options: Options) -> Tensor:
    """Attend as a kernel does, but to the keys and values as the layer made them."""
    inputs = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value))
    return _ByStretch.apply(*inputs, calls, options.scale)
