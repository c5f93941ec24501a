"""Load a model's weights, on the class that its checkpoint declares."""

from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from trainer.errors import UnfitError
from trainer.model.loading.classes import auto_class, empty_model
from trainer.model.loading.source import DEQUANTIZED, ModelSource
from trainer.model.loading.tokens import resize_embeddings

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def require_quantizable(source: ModelSource) -> None:
    advice = "Set model.quantization=none, which dequantizes it as it is loaded, or name a copy of it in bf16."
    source.require_unquantized("model.quantization", advice)


def load_model(source: ModelSource, dtype: torch.dtype, quantization: Any = None, device: Any = None) -> Any:
    config = source.config()
    transformers.logging.disable_progress_bar()  # every rank would draw one
    loader, given = auto_class(config), {}
    if quantization is not None:
        require_quantizable(source)
    elif method := source.stored_quantization():
        quantization = getattr(transformers, DEQUANTIZED[method])(dequantize=True)
    if source.is_random:
        skeleton = empty_model(config, dtype, source.trust_remote_code)
        copied_anyway = quantization is not None or (device is not None and device.type != "cpu")
        loader, given = type(skeleton), {"config": config, "state_dict": _random_weights(skeleton, copied_anyway)}
    try:
        model, found = loader.from_pretrained(
            None if given else source.folder,
            **given,
            dtype=dtype,
            device_map={"": device} if device is not None else None,
            trust_remote_code=source.trust_remote_code,
            use_kernels=False,  # they would be downloaded
            output_loading_info=True,
            **({"quantization_config": quantization} if quantization else {}),
        )
    except (OSError, SafetensorError) as error:
        raise UnfitError(f"model.name: the weights in {source.folder} cannot be read ({error}).") from error
    if missing := sorted(found["missing_keys"]):
        raise UnfitError(
            f"model.name: the checkpoint of {source.name} lacks {len(missing)} of {type(model).__name__}'s tensors, "
            f"such as {missing[0]}. They would be random."
        )
    if source.is_resized:
        resize_embeddings(model, config)
    return model


def _random_weights(skeleton: Any, share: bool) -> dict[str, torch.Tensor]:
    """Drawn once for each shape, as drawing 30 billion numbers would take minutes."""
    drawn: dict[tuple[Any, ...], torch.Tensor] = {}
    weights = {}
    for name, empty in skeleton.state_dict().items():
        if (key := (empty.shape, empty.dtype)) not in drawn:
            drawn[key] = torch.ones(key[0], dtype=key[1])
            if empty.dim() > 1:
                drawn[key].normal_(std=0.02)
        weights[name] = drawn[key] if share else drawn[key].clone()
    return weights
