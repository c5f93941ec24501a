"""Norms and gated MLPs for fp32 that keep less for the backward pass: two fifths less of a Llama layer with LoRA."""

from typing import Any

import torch
from torch import Tensor

from trainer.model.adapters.lora import Lora
from trainer.model.capability_record import Capabilities
from trainer.model.kernels.replaceable import MlpStandIn, NormStandIn, gated_mlps, rms_norms

_LEAST_SCALE = 1e-15  # stands in for a smaller one: too little to change a sum in fp32, and enough to divide by


class _NormFromOutput(torch.autograd.Function):
    """Keeps its output, which the next layer keeps anyway, and not its input. A lower precision would lose digits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        scale = weight + offset
        scale.masked_fill_(scale.abs() < _LEAST_SCALE, _LEAST_SCALE)
        squares = x.square()  # as transformers has it, so that a teacher or a reference with its own norms rounds alike
        inverse_rms = squares.mean(dim=-1, keepdim=True).add_(epsilon).rsqrt_()
        output = torch.mul(x, inverse_rms, out=squares).mul_(scale)
        ctx.save_for_backward(output, inverse_rms, scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, inverse_rms, scale = ctx.saved_tensors
        products = gradient * output
        of_weight = products.sum_to_size(scale.shape) / scale if ctx.needs_input_grad[1] else None
        along_input = products.mean(dim=-1, keepdim=True).neg_()
        normed = torch.div(output, scale, out=products)
        of_x = normed.mul_(along_input).addcmul_(gradient, scale).mul_(inverse_rms)
        return of_x, of_weight, None, None


class LeanNorm(NormStandIn):
    def forward(self, x: Tensor) -> Tensor:
        return _NormFromOutput.apply(x, self.weight, self.epsilon, self.offset)


class LeanMlp(MlpStandIn):
    """Stands in for a gated MLP whose last layer has LoRA, and leaves the gating to that layer in training."""

    def __init__(self, plain: Any) -> None:
        super().__init__(plain)
        self.activation = plain.act_fn.forward

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if not torch.is_grad_enabled():  # nothing is kept, and generation's faster layers take no gate
            return self.down_proj(self.activation(gate) * up)
        return self.down_proj(up, gate, self.activation)


def use_lean_forms(model: Any, capabilities: Capabilities, dtype: torch.dtype) -> None:
    """Replace the norms and MLPs of a model that allows it and computes in fp32. Call it before anything hooks them."""
    if capabilities.takes_lean_forms and dtype == torch.float32:
        put_lean_forms(model)


def put_lean_forms(model: Any) -> None:
    for place, form in rms_norms(model):
        place.put(LeanNorm(place.module.weight, *form))
    for place in gated_mlps(model):
        if isinstance(place.module.down_proj, Lora):
            place.put(LeanMlp(place.module))
