"""Save and restore trained weights and the optimizer's state by parameter name, so that any strategy can read them.

One tensor is whole at a time, and at most one file's worth is held, so no process gathers a model's state.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from trainer.engine.learner import Learner
from trainer.engine.strategies.base import MOMENTS, Strategy
from trainer.errors import TrainerError, UnfitError
from trainer.export.saving import stored_tensors
from trainer.run import checkpoints, metrics
from trainer.run.best import kept_step
from trainer.storage import files

FILE_BYTES = 2**30


def _tensors(strategy: Strategy) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in strategy.parameters.items():
        yield f"weight/{name}", strategy.value(parameter)
        if strategy.matrices and name in strategy.matrices.parameters:
            yield from ((f"{key}/{name}", tensor) for key, tensor in strategy.matrices.state(name))
            continue
        for key in MOMENTS:
            yield f"{key}/{name}", strategy.moment(parameter, key)


def require_finite(name: str, tensor: Tensor, step: int) -> None:
    if not torch.isfinite(tensor).all():
        raise TrainerError(
            f"After step {step}, {name} is not finite, so nothing was saved. Earlier checkpoints are whole.\n"
            "Lower training.learning_rate, in a new output.dir."
        )


def save_checkpoint(
    strategy: Strategy,
    run: Path,
    step: int,
    keep: int | None,
    progress: Callable[[], None],
) -> None:
    if not strategy.world.is_main:
        for _ in _tensors(strategy):
            progress()
        return
    files.sync(run / metrics.NAME)  # a checkpoint must never be ahead of its metrics
    with files.whole_folder(checkpoints.folder(run, step)) as folder:
        held: dict[str, Tensor] = {}
        held_bytes = 0

        def write() -> None:
            save_file(held, folder / f"tensors-{len(list(folder.iterdir())):05}.safetensors")
            held.clear()

        for name, tensor in _tensors(strategy):
            require_finite(name, tensor, step)
            if held and held_bytes + tensor.nbytes > FILE_BYTES:
                write()
                held_bytes = 0
            held[name], held_bytes = tensor.to("cpu", copy=True).contiguous(), held_bytes + tensor.nbytes
            progress()
        write()
        strategy.learner.objective.write_cache(folder)
        checkpoints.seal(folder, step)
    checkpoints.prune(run, keep, spared=kept_step(run))


@torch.no_grad()
def restore_weights(learner: Learner, checkpoint: Path) -> None:
    """Load the trained weights. Call it before the strategy is applied, so that its master copies start from these."""
    parameters = learner.trainable_parameters()
    for _, name, tensor in stored_tensors(checkpoint, ("weight",)):
        parameter = parameters.pop(name, None)
        if parameter is None or parameter.shape != tensor.shape:
            raise UnfitError(f"{checkpoint} holds {name}, which does not fit this model. It is another run's.")
        if not parameter.is_meta:
            parameter.copy_(tensor)
    if parameters:
        raise UnfitError(f"{checkpoint} lacks {next(iter(parameters))}. It is another run's.")


@torch.no_grad()
def restore_moments(strategy: Strategy, checkpoint: Path) -> None:
    parameters = strategy.parameters
    for kind, name, tensor in stored_tensors(checkpoint, MOMENTS):
        strategy.set_moment(parameters[name], kind, tensor)
    if strategy.matrices:
        for kind, name, tensor in stored_tensors(checkpoint, strategy.matrices.rule.keys):
            strategy.matrices.set_state(name, kind, tensor)
