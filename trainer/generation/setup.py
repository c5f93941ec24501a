"""Make a model ready to generate, and find how many rows it can take and how long they may be."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from transformers import GenerationConfig

from trainer.generation.cache import can_join
from trainer.generation.products import faster_forward
from trainer.model.measure import cached_values
from trainer.model.structure import decoder_of
from trainer.plan.memory import sampled_rows


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or None


def reach_of(model: Any) -> int:
    """Return the most tokens that a row may come to without its batch, or its padding, changing its result."""
    if not can_join(model):
        return 0
    text = model.config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    limits = [
        context_length(model.config),
        rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None,
        text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else None,  # Llama 4 counts columns
    ]
    return min(filter(None, limits), default=sys.maxsize)


def rows_that_fit(model: Any, tokens: int) -> int:
    """Return a batch size whose cache takes no more than a third of the free memory, at `tokens` a row."""
    row_bytes = cached_values(model.config) * tokens * model.dtype.itemsize
    return sampled_rows(_free_bytes(model.device), row_bytes, model.device.type)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def generating(model: Any) -> Iterator[None]:
    """Give the model, for a while, no dropout, an attention that keeps a cache, and no generation settings of its own.

    From those, transformers would take penalties and sampling that nobody asked for.
    """
    decoder = decoder_of(model)
    with ExitStack() as undo, torch.no_grad():
        attention = decoder.config._attn_implementation
        if attention not in ("sdpa", "eager"):
            capped = getattr(decoder.config, "attn_logit_softcapping", None)
            decoder.set_attn_implementation("sdpa" if decoder._supports_sdpa and not capped else "eager")
            undo.callback(decoder.set_attn_implementation, attention)
        undo.callback(setattr, model, "generation_config", model.generation_config)
        model.generation_config = GenerationConfig(use_cache=True)
        on_cpu = model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        for module in model.modules():
            if module.training:
                undo.callback(setattr, module, "training", True)
                module.training = False
            forward = faster_forward(module) if on_cpu else None
            if forward:
                undo.callback(delattr, module, "forward")
                vars(module)["forward"] = forward
        yield
