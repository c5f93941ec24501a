"""Find the class that a config declares, so that an adapter's names fit the checkpoint later."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from trainer.errors import UnfitError
from trainer.families import family_of


def auto_class(config: Any) -> Any:
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    declared = config.architectures or ([multimodal] if hasattr(config, "vision_config") else [])
    return AutoModelForImageTextToText if multimodal and multimodal in declared else AutoModelForCausalLM


def has_own_code(config: Any) -> bool:
    """Say whether the config's class came with the checkpoint, which it does only where the recipe trusts that."""
    return type(config).__module__.startswith("transformers_modules.")


def empty_model(config: Any, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """Build the architecture on the meta device, with no weights and no memory."""
    if config.is_encoder_decoder:
        raise UnfitError(
            f"model.name: {config.model_type} is an encoder-decoder model; only causal models are trained."
        )
    try:
        with torch.device("meta"):
            model = auto_class(config).from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise UnfitError(
            f"model.name: transformers has no causal language model of type {config.model_type}."
        ) from error
    if (
        getattr(config, "is_decoder", None) is False
        and hasattr(config, "add_cross_attention")
        and not family_of(config.model_type)
    ):
        raise UnfitError(f"model.name: this {config.model_type} is an encoder, which sees the tokens it would predict.")
    return model
