"""Routed experts as grouped matrix products, with LoRA applied to the routed tokens and quantized weights if asked.

Registered through transformers' `ExpertsInterface`. W + BA is never formed.
"""

import math
from collections.abc import Callable
from functools import cached_property
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from trainer.model.activations.dropout import apply_mask, draw_mask
from trainer.model.precision import compute_dtype
from trainer.model.structure import is_llama4

NAME = "routed_tokens"
WEIGHTS = ("gate_up_proj", "down_proj")  # each [experts, out, in], or [experts, in, out] in gpt-oss and Llama 4


def weights_of(module: Any) -> tuple[str, str]:
    return WEIGHTS if getattr(module, "has_gate", True) else ("up_proj", "down_proj")


def weight_shape(module: Any, weight: str) -> torch.Size:
    state = getattr(module, "quant_states", {}).get(weight)
    return torch.Size(state.shape if state else getattr(module, weight).shape)


def add_lora(module: Any, rank: int, alpha: float, dropout: float) -> None:
    """In PEFT's layout: A is [experts × rank, in], and B is [out, rank × experts]."""
    for weight in weights_of(module):
        count, out_features, in_features = weight_shape(module, weight)
        if getattr(module, "is_transposed", False):
            out_features, in_features = in_features, out_features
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

    def _fits_kernel(self, *widths: int) -> bool:
        return self.use_kernel and all(width % 8 == 0 for width in widths)  # it needs 16-byte strides

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply [rows, in] by [experts, in, out], each row with its own expert's matrix."""
        matrices = matrices.to(rows.dtype)
        if rows.is_meta:
            return rows @ matrices[0]
        if self._fits_kernel(*matrices.shape[1:]):
            return F.grouped_mm(rows, matrices, offs=self.ends)
        return torch.cat(
            [part @ matrix for part, matrix in zip(rows.split(self.sizes), matrices.unbind(), strict=True)]
        )

    def outer_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Add up [rows, in] by [rows, out] over each expert's rows, to [experts, in, out]."""
        if left.is_meta:
            return (left.T @ right).expand(len(self.counts), -1, -1)
        if self._fits_kernel(left.shape[1], right.shape[1]):
            return F.grouped_mm(left.T, right, offs=self.ends)
        return torch.stack([a.T @ b for a, b in zip(left.split(self.sizes), right.split(self.sizes), strict=True)])


class _Product(torch.autograd.Function):
    """Multiplies rows by their experts' matrices, which `arrange` makes of a parameter as [experts, in, out].

    It holds the parameter and arranges it again in the backward pass. A view, a cast or a dequantized copy that was
    saved in between would take the room that ZeRO-3 and NF4 are there to free.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, arrange: Callable[[Tensor], Tensor], groups: Groups) -> Tensor:
        ctx.weight, ctx.arrange, ctx.groups = weight, arrange, groups
        ctx.save_for_backward(rows if weight.requires_grad else None)
        return groups.product(rows, arrange(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), gradient = ctx.saved_tensors, gradient.contiguous()
        weight, of_rows, of_weight = ctx.weight.detach().requires_grad_(rows is not None), None, None
        with torch.enable_grad():
            matrices = ctx.arrange(weight)
        if ctx.needs_input_grad[0]:
            of_rows = ctx.groups.product(gradient, matrices.transpose(1, 2))
        if rows is not None:
            (of_weight,) = torch.autograd.grad(matrices, weight, ctx.groups.outer_product(gradient, rows).mT)
        return of_rows, of_weight, None, None


class Routing:
    """The permutation that sorts each token's k copies by their expert, and the two ways across it.

    Each way is the other's gradient, so both passes are gathers, and nothing is added into an index.
    """

    def __init__(self, top_k_index: Tensor) -> None:
        self.order = top_k_index.flatten().argsort(stable=True)  # [tokens × k] the copy that each row holds
        self._tokens = self.order // top_k_index.shape[1]
        self._rows = self.order.argsort().view(top_k_index.shape)

    def dispatch(self, hidden: Tensor) -> Tensor:
        """Copy [tokens, hidden] to [tokens × k, hidden], sorted by expert."""
        return _Gather.apply(hidden, self._tokens, self._rows)

    def combine(self, rows: Tensor) -> Tensor:
        """Add each token's k rows up."""
        return _Gather.apply(rows, self._rows, self._tokens)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """Take the rows that `index` names. Where it has two dimensions, add them up along the second."""
    return x.index_select(0, index) if index.dim() == 1 else F.embedding_bag(index, x, mode="sum")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _gather(x.detach(), index).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(gradient, *ctx.saved_tensors), None, None


class PlainRouting(Routing):
    """Computes the same through autograd's own gradients, which add into an index."""

    def dispatch(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self._tokens)

    def combine(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._rows.flatten()).unflatten(0, self._rows.shape).sum(dim=1, dtype=rows.dtype)


def weighted_activation(act_fn: Callable[[Tensor], Tensor], gate_up: Tensor, weights: Tensor) -> Tensor:
    """Gate [rows, 2 × width], and scale each row by its routing weight.

    The weights go in before the down projection, whose output then need not be kept for their gradient.
    """
    gate, up = gate_up.chunk(2, dim=-1)
    return act_fn(gate) * up * weights.to(up.dtype).unsqueeze(-1)


def dequantized(module: Any, weight: str) -> Tensor:
    state = module.quant_states[weight]
    if hasattr(state, "dequantize"):  # 8-bit weights need no bitsandbytes
        return state.dequantize(getattr(module, weight))
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(getattr(module, weight).data, state).view(state.shape)


def _project(module: Any, weight: str, rows: Tensor, groups: Groups, routing: Routing) -> Tensor:
    quantized, count = weight in getattr(module, "quant_states", {}), len(groups.counts)

    def product(rows: Tensor, name: str, arrange: Callable[[Tensor], Tensor]) -> Tensor:
        return _Product.apply(rows, getattr(module, name), arrange, groups)

    def base(stored: Tensor) -> Tensor:
        matrices = dequantized(module, weight) if quantized else stored
        return matrices if is_llama4(module) or getattr(module, "is_transposed", False) else matrices.mT

    result = product(rows, weight, base)
    if not has_lora(module) or module._disable_adapters:
        return result
    if module.training and module.lora_drop:  # drawn in the tokens' order, which no tile changes
        rows = apply_mask(rows, draw_mask(rows, module.lora_drop).index_select(0, routing.order), module.lora_drop)
    factors: list[tuple[str, Callable[[Tensor], Tensor]]] = [
        (f"{weight}_lora_A", lambda a: a.unflatten(0, (count, -1)).mT),
        (f"{weight}_lora_B", lambda b: b.unflatten(1, (-1, count)).permute(2, 1, 0).contiguous()),
    ]
    if is_llama4(module):  # PEFT does not know that its weights are transposed, so B is on the side of the input
        factors = [
            (f"{weight}_lora_B", lambda b: b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()),
            (f"{weight}_lora_A", lambda a: a.unflatten(0, (count, -1))),
        ]
    return result + product(product(rows, *factors[0]) * module.lora_scale, *factors[1])


def has_plain_gate(module: Any) -> bool:
    """Say whether the activation is `act_fn` of the first half of a row times its second half."""
    gate = getattr(type(module), "_apply_gate", None)
    return getattr(module, "has_gate", True) and (gate is None or gate.__name__ == "_default_apply_gate")


def routed_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, use_kernel: bool | None = None
) -> Tensor:
    """Run [tokens, hidden] through the experts that [tokens, k] names, and add up their weighted outputs.

    A trial on the device may have given the module another `routing_class` or `weighted_activation`.
    """
    dtype, chosen = compute_dtype(hidden_states), top_k_index.flatten()
    counts = chosen.new_zeros(module.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    groups = Groups(counts, hidden_states.is_cuda and dtype == torch.bfloat16 if use_kernel is None else use_kernel)
    routing = getattr(module, "routing_class", Routing)(top_k_index)

    def bias(weight: str) -> Tensor:
        return getattr(module, f"{weight}_bias").to(dtype).index_select(0, chosen.index_select(0, routing.order))

    (up, down), has_bias = weights_of(module), getattr(module, "has_bias", False)
    rows = routing.dispatch(hidden_states.to(dtype))
    weights = top_k_weights.flatten().index_select(0, routing.order)
    if is_llama4(module):  # it weighs an expert's input
        rows, weights = rows * weights.to(dtype)[:, None], torch.ones_like(weights)
    rows = _project(module, up, rows, groups, routing)
    rows = rows + bias(up) if has_bias else rows
    if has_plain_gate(module):
        rows = getattr(module, "weighted_activation", weighted_activation)(module.act_fn, rows, weights)
    else:
        rows = ((module._apply_gate if module.has_gate else module.act_fn)(rows) * weights.to(dtype)[:, None]).to(dtype)
    rows = _project(module, down, rows, groups, routing)
    rows = torch.addcmul(rows, bias(down), weights.to(dtype)[:, None]).to(dtype) if has_bias else rows
    return routing.combine(rows).to(hidden_states.dtype)


def route_llama4(mixture: Any) -> None:
    """Make Llama 4's mixture use the routed experts above. Its own sends every token through every expert."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.flatten(0, -2)
        scores, logits = self.router(rows)
        chosen = logits.topk(self.top_k).indices
        return self.shared_expert(rows) + self.experts(rows, chosen, scores.gather(1, chosen)), logits

    if "forward" not in vars(mixture.experts):
        mixture.forward = MethodType(forward, mixture)
        mixture.experts.forward = MethodType(routed_experts, mixture.experts)


ExpertsInterface.register(NAME, routed_experts)
