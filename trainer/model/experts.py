"""Routed experts as grouped matrix products, with LoRA applied to the routed tokens and 4-bit weights if asked.

Registered through transformers' `ExpertsInterface`. W + BA is never formed.
"""

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from trainer.model.precision import compute_dtype

NAME = "routed_tokens"
WEIGHTS = ("gate_up_proj", "down_proj")  # each [experts, out, in]


def weight_shape(module: Any, weight: str) -> torch.Size:
    state = getattr(module, "quant_states", {}).get(weight)
    return torch.Size(state.shape if state else getattr(module, weight).shape)


def add_lora(module: Any, rank: int, alpha: float, dropout: float) -> None:
    """In PEFT's layout: A is [experts × rank, in], and B is [out, rank × experts]."""
    for weight in WEIGHTS:
        count, out_features, in_features = weight_shape(module, weight)
        device = getattr(module, weight).device
        first = nn.init.kaiming_uniform_(torch.empty(count * rank, in_features), a=math.sqrt(5))
        module.register_parameter(f"{weight}_lora_A", nn.Parameter(first.to(device)))
        module.register_parameter(
            f"{weight}_lora_B", nn.Parameter(torch.zeros(out_features, rank * count, device=device))
        )
    module.lora_scale, module.lora_drop, module._disable_adapters = alpha / rank, dropout, False


def has_lora(module: nn.Module) -> bool:
    return "lora_scale" in vars(module)


class Groups:
    """How many of the sorted rows go to each expert."""

    def __init__(self, counts: Tensor, use_kernel: bool) -> None:
        self.counts, self.use_kernel = counts, use_kernel

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    @cached_property
    def sizes(self) -> list[int]:
        return self.counts.tolist()

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[rows, in] by [experts, in, out], each row with its own expert's matrix."""
        matrices = matrices.to(rows.dtype)
        if rows.is_meta:
            return rows @ matrices[0]
        if self.use_kernel and all(width % 8 == 0 for width in matrices.shape[1:]):  # it needs 16-byte strides
            return F.grouped_mm(rows, matrices, offs=self.ends)
        return torch.cat(
            [part @ matrix for part, matrix in zip(rows.split(self.sizes), matrices.unbind(), strict=True)]
        )


class _QuantizedProduct(torch.autograd.Function):
    """Dequantizes again in the backward pass, so that no full-size copy is kept between the two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, module: Any, weight: str, groups: Groups) -> Tensor:
        ctx.module, ctx.weight, ctx.groups = module, weight, groups
        return groups.product(rows, dequantized(module, weight).transpose(1, 2))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.groups.product(gradient.contiguous(), dequantized(ctx.module, ctx.weight)), None, None, None


def dequantized(module: Any, weight: str) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state = module.quant_states[weight]
    return dequantize_4bit(getattr(module, weight).data, state).view(state.shape)


def _project(module: Any, weight: str, rows: Tensor, groups: Groups) -> Tensor:
    if weight in getattr(module, "quant_states", {}):
        result = _QuantizedProduct.apply(rows, module, weight, groups)
    else:
        result = groups.product(rows, getattr(module, weight).transpose(1, 2))
    if not has_lora(module) or module._disable_adapters:
        return result
    count = len(groups.counts)
    first = getattr(module, f"{weight}_lora_A").unflatten(0, (count, -1))  # [experts, rank, in]
    second = getattr(module, f"{weight}_lora_B").unflatten(1, (-1, count))  # [out, rank, experts]
    narrow = groups.product(F.dropout(rows, module.lora_drop, module.training), first.transpose(1, 2))
    return result + groups.product(narrow * module.lora_scale, second.permute(2, 1, 0).contiguous())


def routed_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, use_kernel: bool | None = None
) -> Tensor:
    """`hidden_states` is [tokens, hidden]; the routing is [tokens, k]."""
    tokens, k = top_k_index.shape
    dtype = compute_dtype(hidden_states)
    chosen = top_k_index.flatten()
    order = chosen.argsort(stable=True)
    counts = chosen.new_zeros(module.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    groups = Groups(counts, hidden_states.is_cuda and dtype == torch.bfloat16 if use_kernel is None else use_kernel)

    rows = hidden_states.to(dtype).index_select(0, order // k)  # [tokens × k, hidden]
    gate, up = _project(module, "gate_up_proj", rows, groups).chunk(2, dim=-1)
    rows = _project(module, "down_proj", module.act_fn(gate) * up, groups)
    rows = rows.index_select(0, order.argsort()).view(tokens, k, -1)
    return (rows * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


ExpertsInterface.register(NAME, routed_experts)
