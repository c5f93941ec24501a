"""PEFT's LoRA layer with less memory traffic: no fp32 copy of the input, and sums made inside the products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from trainer.model.activations.dropout import apply_mask, draw_mask
from trainer.model.kernels.products import add_product, updated_product
from trainer.model.precision import autocasts, compute_dtype

Activation = Callable[[Tensor], Tensor]


class _Products:
    """Both passes of a frozen linear layer with dropout and its update.

    The narrow products write first and the base's products add onto them, which hides each sum in a kernel that
    arithmetic limits. The weights are held as parameters, not saved, so that ZeRO-3 can free them until the backward
    pass.
    """

    def __init__(self, first: Tensor, second: Tensor, base: Any, scale: float, dropout: float) -> None:
        self._weights, self._bias = (base.weight, first, second), base.bias
        self._scale, self._dropout = scale, dropout

    def masked(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x if mask is None else apply_mask(x, mask, self._dropout)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the output, and then what `backward` takes."""
        weight, first, second = (tensor.to(x.dtype) for tensor in self._weights)
        mask = draw_mask(x, self._dropout) if self._dropout else None
        kept = self.masked(x, mask)
        narrow = (kept @ first.T).mul_(self._scale)
        if self._bias is None:
            output = updated_product(x, weight, narrow, second.T)
        else:
            output = add_product(torch.addmm(self._bias.to(x.dtype), narrow, second.T), x, weight)
        return output, kept, narrow, mask

    def backward(
        self, gradient: Tensor, kept: Tensor, narrow: Tensor, mask: Tensor | None, wants_input: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the gradients of the input and of the two factors."""
        weight, first, second = (tensor.to(gradient.dtype) for tensor in self._weights)
        of_narrow = (gradient @ second).mul_(self._scale)
        of_second = (narrow.T @ gradient).T  # on a CPU, twice as fast as with the wide factor first
        of_first = of_narrow.T @ kept
        if not wants_input:
            of_x = None
        elif mask is None:
            of_x = updated_product(gradient, weight.T, of_narrow, first)
        else:
            of_x = add_product(self.masked(of_narrow @ first, mask), gradient, weight.T)
        return of_x, of_first, of_second


class _FusedLora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, second: Tensor, products: _Products) -> Tensor:
        output, *saved = products.forward(x)
        ctx.save_for_backward(*saved)
        ctx.products = products
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.products.backward(gradient, *ctx.saved_tensors, ctx.needs_input_grad[0]), None


class _GatedLora(torch.autograd.Function):
    """The same on `activation(gate) * up`. It keeps those two alone, where autograd would keep four of their size."""

    @staticmethod
    def forward(
        ctx: Any, up: Tensor, gate: Tensor, first: Tensor, second: Tensor, products: _Products, activation: Activation
    ) -> Tensor:
        output, _, narrow, mask = products.forward(activation(gate) * up)
        ctx.save_for_backward(up, gate, narrow, mask)
        ctx.products, ctx.activation = products, activation
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        up, gate, narrow, mask = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            opened = ctx.activation(gate)
        x = opened * up
        of_x, *of_factors = ctx.products.backward(gradient, ctx.products.masked(x, mask), narrow, mask, True)
        of_up = torch.mul(of_x, opened, out=x)
        (of_gate,) = torch.autograd.grad(opened, gate, of_x.mul_(up))
        return of_up, of_gate, *of_factors, None, None


def fused_lora(x: Tensor, first: Tensor, second: Tensor, base: nn.Linear, scale: float, dropout: float) -> Tensor:
    """Compute `base(x) + scale * dropout(x) @ first.T @ second.T` for a frozen `base`, as one operation."""
    products = _Products(first, second, base, scale, dropout)
    return _FusedLora.apply(_rows(x), first, second, products).unflatten(0, x.shape[:-1])


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2).to(compute_dtype(x))


class _AddingLinear(nn.Linear):
    """A module, since ZeRO-3 makes a weight whole only inside the forward pass of its own."""

    def forward(self, narrow: Tensor, onto: Tensor | None = None) -> Tensor:
        if onto is None:
            return super().forward(narrow)
        return torch.addmm(onto.flatten(0, -2), narrow.flatten(0, -2), self.weight.T).view_as(onto)


class Lora(lora.Linear):
    """Where `fused` is set, it reads its children's weights without calling them."""

    def __init__(self, base_layer: nn.Module, adapter_name: str, **options: Any) -> None:
        super().__init__(base_layer, adapter_name, **options)
        plain = self.lora_B[adapter_name]
        self.lora_B[adapter_name] = _AddingLinear(plain.in_features, plain.out_features, bias=False, device="meta")
        self.lora_B[adapter_name].weight = plain.weight
        self.fused = type(base_layer) is nn.Linear  # a 4-bit layer has a product of its own

    def forward(self, x: Tensor, gate: Tensor | None = None, activation: Activation = F.silu) -> Tensor:
        """With a `gate`, the layer's input is `activation(gate) * x`."""
        first, second, dropout = self.lora_A["default"], self.lora_B["default"], self.lora_dropout["default"]
        scale = self.scaling["default"]
        is_plain = self.disable_adapters or not (x.dtype == first.weight.dtype or autocasts(x))
        if is_plain or not self.fused:
            x = x if gate is None else activation(gate) * x
            if is_plain:
                return super().forward(x)
            result = self.base_layer(x)
            return second(first(dropout(x)) * scale, result)
        probability = getattr(dropout, "p", 0.0) if self.training else 0.0
        if gate is None:
            return fused_lora(x, first.weight, second.weight, self.base_layer, scale, probability)
        products = _Products(first.weight, second.weight, self.base_layer, scale, probability)
        output = _GatedLora.apply(_rows(x), _rows(gate), first.weight, second.weight, products, activation)
        return output.unflatten(0, x.shape[:-1])
