"""Read the base's weights as a run in NF4 or int8 saw them, since its adapter fits those and not the originals."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.errors import UnfitError
from trainer.export.stored import Place
from trainer.inference.result import Result
from trainer.model import experts
from trainer.model.loading.load import DTYPES
from trainer.model.patches import import_bitsandbytes_offline


class QuantizedBase:
    """The base, loaded on the CPU by training's own quantizer. It takes a quarter or half of its size in bf16."""

    def __init__(self, result: Result, skeleton: Any) -> None:
        dtype = DTYPES[result.manifest.starts[-1].dtype]
        arguments = (result.base, dtype, result.recipe.adapter, torch.device("cpu"))
        if result.recipe.model.quantization == "nf4":
            import_bitsandbytes_offline()
            from trainer.model.loading.quantize import load_quantized

            self._model = load_quantized(*arguments)
        else:
            from trainer.model.loading.int8 import load_int8

            self._model = load_int8(*arguments)
        self._skeleton = skeleton
        # A layer's experts are stored apart, and take turns at its two fused parameters.
        self._dequantized = lru_cache(maxsize=2)(self._dequantize)

    def value(self, key: str, place: Place) -> Tensor | None:
        """Return the stored tensor `key` after quantizing and dequantizing, or None if it was never quantized."""
        whole = self._dequantized(place.parameter)
        if whole is None:
            return None
        if place.converted:
            raise UnfitError(
                f"transformers rearranges {key} as it loads it, so its quantized values cannot be written back.\n"
                "Use --format adapter. Or add model.quantization=none to merge into the original weights, which "
                "changes the replies."
            )
        return whole if place.expert is None else place.rows(whole[place.expert])

    def _dequantize(self, parameter: str) -> Tensor | None:
        owner, _, name = parameter.rpartition(".")
        module = self._model.get_submodule(owner)
        if name in getattr(module, "quant_states", {}):
            return module.weight if name == "weight" else experts.dequantized(module, name)
        packed: Any = getattr(module, name, None)
        if getattr(packed, "quant_state", None) is None:
            return None
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(packed.data, packed.quant_state).view(packed.quant_state.shape)
        return weight.T if isinstance(self._skeleton.get_submodule(owner), Conv1D) else weight
