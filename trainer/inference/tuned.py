"""Load a run's tuned model: its own weights, or its base with its adapter."""

from typing import Any

import torch

from trainer.inference.result import Result
from trainer.model import adapters
from trainer.model.assembly import assemble


def load_tuned(result: Result, dtype: torch.dtype, device: torch.device) -> Any:
    recipe = result.recipe
    if not result.has_adapter:
        return assemble(result.saved, recipe, dtype, device, trains=False)[0]
    tensors = result.adapter_tensors()
    model, _ = assemble(result.base, recipe, dtype, device, trains=False)
    for name, parameter in adapters.trained_parameters(model).items():
        if name not in tensors or tensors[name].shape != parameter.shape:
            raise result.damaged(result.final / "adapter_model.safetensors", f"it has no {name} that fits the base")
        parameter.data.copy_(tensors[name])
    return model
