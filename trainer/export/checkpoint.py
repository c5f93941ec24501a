"""Turn a checkpoint into a folder like final/, which every command after training can then take."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from trainer.errors import UnfitError
from trainer.export import saving
from trainer.inference.result import Result
from trainer.model import adapters
from trainer.model.loading import load
from trainer.objectives import objective_for


def write_weights(result: Result, checkpoint: Path) -> None:
    """Write the checkpoint's weights into `result.final`, as the run would have had it ended there."""
    source, recipe, folder = result.base, result.recipe, result.final
    tensors = saving.stored_weights(checkpoint)
    prefix = saving.OBJECTIVE_PREFIX
    own = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    dtype = load.DTYPES[result.manifest.starts[-1].dtype]
    skeleton = load.empty_model(source.config(), dtype, source.trust_remote_code)
    peft_config = adapters.adapt(skeleton, recipe.adapter, recipe.training.seed, source.by_name)
    odd = sorted(adapters.trained_parameters(skeleton).keys() ^ tensors.keys())
    if odd:
        raise UnfitError(f"{checkpoint} does not fit its run's model, in {odd[0]}. It is another run's.")
    if result.has_adapter:
        if adapters.saved_buffers(skeleton):  # a checkpoint has none, so they are read with the base
            model = load.load_model(source, dtype)
            adapters.adapt(model, recipe.adapter, recipe.training.seed, source.by_name)
            tensors |= adapters.saved_buffers(model)
        saving.write_adapter(folder, source, peft_config, tensors)
    else:
        model = load.load_model(source, dtype)
        with torch.no_grad():
            for name, tensor in tensors.items():
                model.get_parameter(name).copy_(tensor)
        saving.write_model(folder, source, model, model.state_dict())
    if own and recipe.objective.entry.thinks:  # no other objective's parameters take part in generating
        for name, values in objective_for(recipe.objective).final_files(own).items():
            save_file(values, folder / name, metadata={"format": "pt"})
