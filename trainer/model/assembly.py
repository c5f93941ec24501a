"""Put a model together in one way, for training and for inference: its weights, adapter, experts and kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.model import adapters
from trainer.model.activations.lean import use_lean_forms
from trainer.model.attention.kernels import KERNELS, Kernel
from trainer.model.attention.selection import Heads, Lengths, choose_kernel, layer_configs
from trainer.model.capabilities import capabilities_of
from trainer.model.kernels.special import choose_delta_rule, choose_modified_kernel
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.model.patches import import_bitsandbytes_offline
from trainer.model.scorer import Scorer, use_routed_experts
from trainer.model.structure import decoder_of
from trainer.model.vision.tower import Tower
from trainer.recipe.schema import Recipe

_WIDEST_FLASH_HEAD = 256


def assemble(
    source: ModelSource, recipe: Recipe, dtype: torch.dtype, device: torch.device | None, trains: bool = True
) -> tuple[Any, Any]:
    """Load `source` and add the recipe's adapter. Return the model, and PEFT's config unless there is no adapter.

    On the meta device no weight is read; with no device, they stay on the host. The model keeps its own attention.
    """
    has_adapter = recipe.adapter.type != "none"
    stored = torch.float32 if trains and recipe.adapter.trains_everything else dtype
    if device is not None and device.type == "meta":
        model = load.empty_model(source.config(), stored, source.trust_remote_code)
    elif recipe.model.quantization == "nf4":
        import_bitsandbytes_offline()
        from trainer.model.loading.quantize import load_quantized

        model = load_quantized(source, stored, recipe.adapter, device or torch.device("cpu"))
    elif recipe.model.quantization == "int8":
        from trainer.model.loading.int8 import load_int8

        model = load_int8(source, stored, recipe.adapter, device or torch.device("cpu"))
    else:
        model = load.load_model(source, stored, device=device)
    peft_config = (
        adapters.adapt(model, recipe.adapter, recipe.training.seed, source.by_name) if trains or has_adapter else None
    )
    if (capabilities := capabilities_of(model.config)).runs_on_forests:
        use_routed_experts(model, capabilities)
    if trains:
        use_lean_forms(model, capabilities, dtype)
    attach_tower(model, source, dtype, recipe.execution.image_cache_gib, may_be_trained=trains or has_adapter)
    return model, peft_config


def attach_tower(
    model: Any, source: ModelSource, dtype: torch.dtype, cache_gib: float, may_be_trained: bool = False
) -> None:
    """Let a model that can see take images by their digests. This loads nothing, and changes nothing for text."""
    processor = source.processor()
    if processor is not None and hasattr(model.base_model, "get_image_features"):
        vars(model)["tower"] = Tower(model, processor, dtype, cache_gib * 2**30, may_be_trained)


def scorer_for(
    model: Any,
    attention: str,
    device: torch.device,
    dtype: torch.dtype,
    keeps_attention: bool = False,
    lengths: Sequence[Lengths] = (),
    total: Callable[[list[float]], list[float]] = list,
    images: bool = False,
) -> tuple[Scorer, list[str]]:
    """Choose kernels by the setting `attention`, and return a scorer that uses them, with a line on each choice.

    It takes sequences with images only where `images` says that there will be some.
    """
    capabilities, config = capabilities_of(model.config, images), model.config.get_text_config()
    scorer = Scorer(model, capabilities, keeps_attention=keeps_attention)
    lines: list[str] = []
    if not capabilities.runs_on_forests:
        return scorer, lines
    kinds = {Heads.of(layer).size: layer for layer in layer_configs(config)}
    if modifiers := [name for name in capabilities.attention_modifiers if name != "chunks"]:
        scorer.modified_kernel, line = choose_modified_kernel(attention, kinds[max(kinds)], modifiers, device, dtype)
        lines.append(line)
    else:
        kernels = {}
        for size, layer in kinds.items():
            setting = "auto" if size > _WIDEST_FLASH_HEAD else attention
            name, refusals = choose_kernel(setting, layer, device, dtype, lengths, total)
            kernels[size] = KERNELS[name]
            which = f" with heads of {size}" if len(kinds) > 1 else ""
            lines.append(f"Attention{which}: {name}" + "".join(f"\n  not {refusal}" for refusal in refusals))
        if kernels:
            scorer.kernel = next(iter(kernels.values())) if len(kernels) == 1 else partial(_by_head_size, kernels)
    if capabilities.recurrent and hasattr(config, "linear_num_value_heads"):
        scorer.delta_rule, line = choose_delta_rule(config, device, dtype)
        lines.append(line)
    return scorer, lines


def _by_head_size(kernels: dict[int, Kernel], query: Tensor, *rest: Any) -> Tensor:
    return kernels[query.shape[-1]](query, *rest)


@contextmanager
def scoring(model: Any, dtype: torch.dtype, images: bool = False) -> Iterator[Scorer]:
    """Yield a scorer for inference, and then give the model back its own attention, which can keep a cache."""
    decoder = decoder_of(model)
    own = decoder.config._attn_implementation
    try:
        yield scorer_for(model, "auto", model.device, dtype, images=images)[0].eval()
    finally:
        decoder.set_attn_implementation(own)
