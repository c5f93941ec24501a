"""Faster linear layers for a CPU that generates in fp32: few rows meet each weight, and nothing needs a gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from trainer.model.adapters.lora import Lora
from trainer.model.kernels.products import product, suits_onednn


def faster_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return what to call in place of the module's `forward`, if there is something faster."""
    if "forward" in vars(module):
        return None
    if type(module) is nn.Linear:
        return partial(_linear, module)
    if isinstance(module, Lora) and module.fused and module.base_layer.weight.dtype == torch.float32:
        return partial(_lora, module)
    return None


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Apply `layer` by oneDNN, or else as W xᵀ: with few rows, BLAS spends much of x Wᵀ on rearranging the weight."""
    rows, weight = inputs.reshape(-1, inputs.shape[-1]), layer.weight
    outputs = product(rows, weight) if suits_onednn(rows, weight) else (weight @ rows.T).T.contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)


def _lora(layer: Lora, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = _linear(layer.base_layer, rows)
    if not layer.disable_adapters:
        first, second = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        outputs.addmm_(rows @ first.T, second.T, alpha=layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], -1)
