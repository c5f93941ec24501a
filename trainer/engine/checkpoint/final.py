"""Write final/, and read it back before it is given that name."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.engine.checkpoint.state import require_finite
from trainer.engine.job import Job
from trainer.engine.strategies.base import Strategy
from trainer.errors import TrainerError
from trainer.export import saving
from trainer.model import adapters
from trainer.model.loading import load
from trainer.run import checkpoints
from trainer.run.best import kept_step
from trainer.storage import files


def save_final(strategy: Strategy, job: Job, step: int, progress: Callable[[], None]) -> None:
    """Write the weights of `step`, or those of the best checkpoint where the recipe keeps one."""
    learner, is_main = strategy.learner, strategy.world.is_main
    has_adapter = learner.peft_config is not None
    best = (kept_step(job.run) if is_main else None) or step
    stored = saving.stored_weights(checkpoints.folder(job.run, best)) if best != step else {}

    def value_of(name: str, parameter: torch.nn.Parameter) -> Tensor:
        return stored.pop(name, strategy.value(parameter))  # which every rank must ask for in any case

    parameters, own = {}, {}
    for name, parameter in strategy.parameters.items():
        if name.startswith(saving.OBJECTIVE_PREFIX):
            own[name.removeprefix(saving.OBJECTIVE_PREFIX)] = value_of(name, parameter).to("cpu").contiguous()
        else:
            parameters[name] = parameter
    if not has_adapter:
        parameters = dict(learner.model.named_parameters())
    # A full model is stored in the dtype that it computed in, but for the tensors that its class keeps in fp32.
    skeleton = (
        None
        if has_adapter
        else load.empty_model(job.source.config(), learner.compute_dtype, job.source.trust_remote_code)
    )
    tensors: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        value = value_of(name, parameter)
        if is_main:
            tensors[name] = value.to(
                "cpu", skeleton.get_parameter(name).dtype if skeleton else value.dtype
            ).contiguous()
        progress()
    if not is_main:
        return

    if (job.run / "final").exists():  # the last start ended between this and its manifest
        files.remove_folder(job.run / "final")
    with files.whole_folder(job.run / "final") as folder:
        if skeleton is None:
            tensors |= {name: buffer.cpu() for name, buffer in adapters.saved_buffers(learner.model).items()}
            saving.write_adapter(folder, job.source, learner.peft_config, tensors)
        else:
            saved = skeleton.state_dict().keys()
            tensors |= {name: buffer.cpu() for name, buffer in learner.model.named_buffers() if name in saved}
            saving.write_model(folder, job.source, skeleton, tensors)
        saving.write_tokenizer(folder, job.source, job.chat_template, job.stop_tokens)
        saving.write_records(folder, job.source, job.run, best)
        _read_back(list(folder.glob("*.safetensors")), tensors, step, same_names=has_adapter)
        for name, values in learner.objective.final_files(own).items():
            save_file(values, folder / name, metadata={"format": "pt"})
            _read_back([folder / name], values, step, same_names=True)


def _read_back(paths: list[Path], expected: dict[str, Tensor], step: int, same_names: bool) -> None:
    """transformers stores a full model under its original names, with experts apart; there the sizes must agree."""
    count = 0
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                require_finite(name, tensor, step)
                if (same_names or name in expected) and not torch.equal(tensor, expected[name]):
                    raise TrainerError(
                        f"{name} was read back changed from {path}. Check the disk; the same command resumes."
                    )
                count += tensor.numel()
    needed = sum(tensor.numel() for tensor in expected.values())
    if count != needed or any(tensor.numel() == 0 for tensor in expected.values()):
        raise TrainerError(f"{paths[0].parent} holds {count:,} values of {needed:,}. The last checkpoint is whole.")
