"""NF4 that also covers the routed experts, which transformers' own quantizer leaves out.

Each tensor is quantized as it is read, and nothing else is cast up.
"""

from typing import Any

import torch
from bitsandbytes.functional import quantize_4bit
from bitsandbytes.nn import Linear4bit
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from trainer.families import family_of
from trainer.model.adapters.targets import resolve_targets
from trainer.model.capabilities import capabilities_of
from trainer.model.loading.load import empty_model, load_model
from trainer.model.loading.source import ModelSource
from trainer.model.patches import dequantize_as_one_row_on_cpu
from trainer.model.structure import fused_experts, is_fused_experts, text_modules
from trainer.recipe.schema import Adapter

_METHOD = "nf4_with_experts"


def left_unquantized(model: Any, adapter: Adapter) -> list[str]:
    """The head, the modules that are trained whole, and a vision tower."""
    text, head = text_modules(model), model.get_output_embeddings()
    beside_text = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and name not in text]
    return (
        [name for name, module in text.items() if module is head] + resolve_targets(model, adapter).whole + beside_text
    )


def load_quantized(source: ModelSource, dtype: torch.dtype, adapter: Adapter, device: torch.device) -> Any:
    skeleton = empty_model(source.config(), dtype, source.trust_remote_code)
    left_out_before = source.by_name and family_of(skeleton.config.model_type) is None
    # transformers' own forms of the experts cannot read 4-bit weights, and a run keeps the weights it began with.
    serves_experts = capabilities_of(skeleton.config).runs_on_forests and not left_out_before
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,  # FSDP shards only floating-point tensors
        llm_int8_skip_modules=left_unquantized(skeleton, adapter)
        + ([] if serves_experts else list(fused_experts(skeleton))),
    )
    config.quant_method = _METHOD
    dequantize_as_one_row_on_cpu()
    model = load_model(source, dtype, config, device)
    for module in model.modules():
        if isinstance(module, Linear4bit):
            # On such a CPU, the first evaluation would repack the weights for an inference-only kernel.
            module.support_avx512bf16_for_cpu = False
    return model


def _experts_module(model: Any, parameter: str) -> Any:
    owner, _, weight = parameter.rpartition(".")
    module = model.get_submodule(owner) if weight.endswith("_proj") else None
    return module if is_fused_experts(module) else None


class _Quantize(ConversionOps):
    def __init__(self, linear: Any, dtype: torch.dtype) -> None:
        self._linear, self._dtype = linear, dtype

    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, torch.Tensor]:
        result: dict[str, torch.Tensor] = {}
        for name, value in input_dict.items():
            module = _experts_module(model, name)
            if module is None:
                result |= self._linear.convert({name: value}, model=model, **kwargs)
                continue
            whole = value[0] if isinstance(value, list) else value
            packed, state = quantize_4bit(whole, compress_statistics=True, quant_type="nf4", quant_storage=self._dtype)
            module.quant_states = getattr(module, "quant_states", {}) | {name.rpartition(".")[2]: state}
            module._is_hf_initialized = True
            result[name] = nn.Parameter(packed, requires_grad=False)
        return result


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        if _experts_module(model, param_name) is not None:
            return not any(param_name.startswith(f"{name}.") for name in self.quantization_config.llm_int8_skip_modules)
        return bool(super().param_needs_quantization(model, param_name, **kwargs))

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(super().get_quantize_ops(), self.quantization_config.bnb_4bit_quant_storage)
