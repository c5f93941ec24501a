"""Frozen weights in 8 bits, with a scale for each output, and dequantized for each product.

Activations are not quantized. LLM.int8 does that, and picks its outliers by the batch, which would make the loss depend
on how a step is split.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from trainer.model import experts
from trainer.model.adapters.targets import resolve_targets
from trainer.model.capabilities import capabilities_of
from trainer.model.loading.load import empty_model, load_model
from trainer.model.loading.source import ModelSource
from trainer.model.precision import compute_dtype
from trainer.model.structure import fused_experts, is_llama4, text_modules
from trainer.recipe.schema import Adapter

_METHOD = "int8_weights"


@dataclass(frozen=True)
class Int8State:
    shape: torch.Size
    scale: Tensor  # fp32, with the weight's shape but for a 1 along its inputs

    def dequantize(self, packed: Tensor) -> Tensor:
        codes = packed.detach().view(torch.int8)[: self.shape.numel()].view(self.shape)
        return torch.mul(codes, self.scale, out=torch.empty_like(codes, dtype=packed.dtype))


def quantize(weight: Tensor, inputs: int, dtype: torch.dtype) -> tuple[Tensor, Int8State]:
    """Round along the dimension `inputs`. The codes lie in a tensor of `dtype`, as FSDP shards only floating point."""
    scale = weight.abs().amax(inputs, keepdim=True).float().div_(127).clamp_(min=torch.finfo().tiny)
    codes = (weight / scale).round_().to(torch.int8).flatten()
    return F.pad(codes, (0, -len(codes) % dtype.itemsize)).view(dtype), Int8State(weight.shape, scale)


class _Product(torch.autograd.Function):
    """Holds the layer and dequantizes again in the backward pass, so that no wide copy is kept in between."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Any) -> Tensor:
        ctx.packed, ctx.state, ctx.inputs_first = layer.packed, layer.quant_states["weight"], isinstance(layer, Conv1D)
        weight = layer.weight.to(rows.dtype)
        return F.linear(rows, weight.T if ctx.inputs_first else weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.state.dequantize(ctx.packed).to(gradient.dtype)
        return gradient @ (weight.T if ctx.inputs_first else weight), None


class _Int8Layer(nn.Module):
    packed: nn.Parameter
    quant_states: dict[str, Int8State]

    @property
    def weight(self) -> Any:
        """The dequantized matrix, which DoRA and some models' own code read."""
        return self.quant_states["weight"].dequantize(self.packed)

    def forward(self, input: Tensor) -> Tensor:
        return _Product.apply(input.to(compute_dtype(input)), self)


class Int8Linear(_Int8Layer, nn.Linear):  # type: ignore[override]
    pass


class Int8Conv1D(_Int8Layer, Conv1D):
    pass


_LAYERS: dict[type, type] = {nn.Linear: Int8Linear, Conv1D: Int8Conv1D}


@dataclass
class _Config(QuantizationConfigMixin):
    inputs: dict[str, int]  # for each weight to quantize, by name, the dimension of its inputs


def load_int8(source: ModelSource, dtype: torch.dtype, adapter: Adapter, device: torch.device) -> Any:
    """Quantize the linear layers and the routed experts as they are read, but not the head or what is trained whole."""
    skeleton = empty_model(source.config(), dtype, source.trust_remote_code)
    whole = tuple(f"{name}." for name in resolve_targets(skeleton, adapter).whole)
    inputs = {
        f"{name}.weight": -2 if isinstance(module, Conv1D) else -1
        for name, module in text_modules(skeleton).items()
        if type(module) in _LAYERS and module is not skeleton.get_output_embeddings()
    }
    if capabilities_of(skeleton.config).runs_on_forests:  # transformers' own forms of the experts cannot read codes
        for name, module in fused_experts(skeleton).items():
            inputs_first = is_llama4(module) or getattr(module, "is_transposed", False)
            inputs |= {f"{name}.{weight}": -2 if inputs_first else -1 for weight in experts.weights_of(module)}
    chosen = {name: dimension for name, dimension in inputs.items() if not name.startswith(whole)}
    model = load_model(source, dtype, _Config(_METHOD, chosen), device)
    for module in model.modules():
        if "weight" in getattr(module, "quant_states", {}):
            module.packed = module._parameters.pop("weight")
            module.__class__ = _LAYERS[type(module)]
    return model


class _Quantize(ConversionOps):
    def __init__(self, inputs: dict[str, int]) -> None:
        self._inputs = inputs

    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, Tensor]:
        result = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        for name in result.keys() & self._inputs.keys():
            owner, _, weight = name.rpartition(".")
            module = model.get_submodule(owner)
            packed, state = quantize(result[name], self._inputs[name], model.config.dtype)
            module.quant_states = getattr(module, "quant_states", {}) | {weight: state}
            module._is_hf_initialized = True
            result[name] = nn.Parameter(packed, requires_grad=False)
        return result


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _Config
    is_trainable = True
    quantized_element_size = 1

    def is_serializable(self) -> bool:
        return False

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.quantization_config.inputs

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self.quantization_config.inputs)
