"""Log-probabilities of given tokens from hidden states, a tile of the vocabulary at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from trl.kernels import ChunkedLogProbFunction

from trainer.model.kernels.products import add_product, product
from trainer.model.precision import compute_dtype
from trainer.plan.memory import HEAD_TOKENS, VOCABULARY_TILE


class _FrozenHead(torch.autograd.Function):
    """Two products with the head where TRL's needs three, and far fewer passes over a tile than it makes on a CPU.

    A log-probability's gradient is the token's row less the mean row under the softmax, which the forward pass adds up.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, wants_gradient: bool) -> Tensor:
        largest, total = hidden.new_full((len(hidden), 1), -torch.inf), hidden.new_zeros((len(hidden), 1))
        mean_row = torch.zeros_like(hidden)
        for rows in weight.split(VOCABULARY_TILE["cpu"]):
            logits = product(hidden, rows)
            before, largest = largest, torch.maximum(largest, logits.amax(dim=1, keepdim=True))
            # Below this, exp gives subnormal numbers, which count for nothing and slow a product down many times.
            shares, rescale = logits.sub_(largest).clamp_(min=-60).exp_(), (before - largest).exp_()
            total = total * rescale + shares.sum(dim=1, keepdim=True)
            if wants_gradient:
                add_product(mean_row.mul_(rescale), shares, rows.T)
        own_row = weight[tokens]
        ctx.save_for_backward(own_row - mean_row / total)
        return ((hidden * own_row).sum(dim=1, keepdim=True) - largest - total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.unsqueeze(1) * ctx.saved_tensors[0], None, None, None


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return the tensors with which an output layer computes at present."""
    # PEFT's wrapper answers with its trained copy even while the adapter is off.
    layer = layer.original_module if getattr(layer, "disable_adapters", False) else layer
    # The wrapper for added tokens makes its weight anew each time, and does not pass the bias on.
    return layer.weight, (layer.original_module if hasattr(layer, "token_adapter") else layer).bias


class Head(nn.Module):
    """A module of its own, so that ZeRO-3 can be told to gather the head's weight around it."""

    def forward(
        self, hidden: Tensor, tokens: Tensor, layer: Any, softcap: float | None, temperature: float = 1.0
    ) -> Tensor:
        weight, bias = weight_and_bias(layer)
        plain = not weight.requires_grad and bias is None and softcap is None
        if plain and hidden.is_cpu and compute_dtype(hidden) == torch.float32:
            hidden = hidden if temperature == 1 else hidden / temperature
            parts = zip(hidden.split(HEAD_TOKENS), tokens.split(HEAD_TOKENS), strict=True)
            return torch.cat([_FrozenHead.apply(rows, weight, own, hidden.requires_grad) for rows, own in parts])
        tile = VOCABULARY_TILE[hidden.device.type]
        return ChunkedLogProbFunction.apply(hidden, weight, bias, tokens, temperature, tile, softcap, 1.0, ())[0]
