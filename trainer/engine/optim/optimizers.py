"""Muon and 8-bit AdamW, which update each of the layers' matrices whole.

Where weights are sharded, each matrix has one owner among the ranks, which holds its state and computes its update.
So neither the result nor a checkpoint depends on the number of ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer.engine.distributed.world import World
from trainer.model.patches import import_bitsandbytes_offline
from trainer.plan.optimizers import BLOCK
from trainer.recipe.schema import Training

State = dict[str, Tensor]


class Rule(ABC):
    keys: tuple[str, ...]  # of a matrix's state, as checkpoints name them

    def __init__(self, training: Training, device: torch.device) -> None:
        self.training, self.device = training, device

    @abstractmethod
    def new_state(self, shape: torch.Size) -> State: ...

    @abstractmethod
    def update(self, weight: Tensor, gradient: Tensor, state: State, learning_rate: float, step: int) -> None:
        """Change `weight` and `state` in place. `step` counts from 1."""


class Muon(Rule):
    """torch's Muon, with updates scaled to the size of AdamW's, so that one learning rate serves both."""

    keys = ("momentum",)

    def new_state(self, shape: torch.Size) -> State:
        return {"momentum": torch.zeros(shape, device=self.device)}

    def update(self, weight: Tensor, gradient: Tensor, state: State, learning_rate: float, step: int) -> None:
        # Fused experts are a stack of matrices, each with an update of its own.
        weights, gradients, momenta = (
            t.view(-1, *t.shape[-2:]).unbind() for t in (weight, gradient, state["momentum"])
        )
        optimizer = torch.optim.Muon(weights, learning_rate, self.training.weight_decay, adjust_lr_fn="match_rms_adamw")
        for matrix, own, momentum in zip(weights, gradients, momenta, strict=True):
            matrix.grad, optimizer.state[matrix] = own, {"momentum_buffer": momentum}
        optimizer.step()


class AdamW8bit(Rule):
    """bitsandbytes' AdamW. Its optimizer class would wait for the GPU after every matrix, so this calls the kernel."""

    keys = ("exp_avg_codes", "exp_avg_sq_codes", "exp_avg_scales", "exp_avg_sq_scales")

    def __init__(self, training: Training, device: torch.device) -> None:
        super().__init__(training, device)
        import_bitsandbytes_offline()
        from bitsandbytes.functional import create_dynamic_map, optimizer_update_8bit_blockwise

        self._kernel = optimizer_update_8bit_blockwise
        self._signed, self._unsigned = (create_dynamic_map(signed=signed).to(device) for signed in (True, False))

    def new_state(self, shape: torch.Size) -> State:
        codes = [torch.zeros(shape, dtype=torch.uint8, device=self.device) for _ in range(2)]
        scales = [torch.zeros(-(-shape.numel() // BLOCK), device=self.device) for _ in range(2)]
        return dict(zip(self.keys, codes + scales, strict=True))

    def update(self, weight: Tensor, gradient: Tensor, state: State, learning_rate: float, step: int) -> None:
        self._kernel(
            "adam",
            gradient,
            weight,
            state1=state["exp_avg_codes"],
            state2=state["exp_avg_sq_codes"],
            beta1=self.training.betas[0],
            beta2=self.training.betas[1],
            beta3=0.0,
            alpha=0.0,
            eps=self.training.epsilon,
            step=step,
            lr=learning_rate,
            qmap1=self._signed,
            qmap2=self._unsigned,
            absmax1=state["exp_avg_scales"],
            absmax2=state["exp_avg_sq_scales"],
            weight_decay=self.training.weight_decay,
        )


class MatrixOptimizer:
    """Applies a rule to matrices that every rank holds whole, or that FSDP has sharded. All ranks call each method."""

    def __init__(self, rule: Rule, parameters: dict[str, nn.Parameter], world: World) -> None:
        self.rule, self.parameters, self.world, self.steps = rule, parameters, world, 0
        self._sharded = any(isinstance(parameter, DTensor) for parameter in parameters.values())
        self._names = sorted(parameters, key=lambda name: -parameters[name].numel())  # so that owners get equal shares
        self._owners = {name: at % world.size if self._sharded else world.rank for at, name in enumerate(self._names)}
        self._states = {
            name: rule.new_state(parameters[name].shape) for name, rank in self._owners.items() if rank == world.rank
        }

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        self.steps += 1
        if self._sharded:
            for first in range(0, len(self._names), self.world.size):
                self._step_on_owners(self._names[first : first + self.world.size], learning_rate)
            return
        for name, parameter in self.parameters.items():
            assert parameter.grad is not None
            self.rule.update(parameter.detach(), parameter.grad, self._states[name], learning_rate, self.steps)

    def _step_on_owners(self, names: list[str], learning_rate: float) -> None:
        """Gather one matrix for each rank, update them all at the same time, and hand the shards back."""
        own: dict[str, list[Tensor]] = {}
        for name in names:
            whole = [_sharded(part).full_tensor() for part in (self.parameters[name], self.parameters[name].grad)]
            if name in self._states:
                own[name] = [part.contiguous() for part in whole]
        for name, (weight, gradient) in own.items():
            self.rule.update(weight, gradient, self._states[name], learning_rate, self.steps)
        for name in names:
            shard = _sharded(self.parameters[name])
            value = own[name][0] if name in own else torch.empty(shard.shape, device=self.world.device)
            source: int | None = self._owners[name]
            if shard.device_mesh.ndim > 1:  # every node needs its shards, and the owner is on one of them
                dist.broadcast(value, src=source)
                source = None
            shard.copy_(distribute_tensor(value, shard.device_mesh, shard.placements, src_data_rank=source))

    def state(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor of a matrix's state, whole on every rank."""
        for key, tensor in (self._states.get(name) or self.rule.new_state(self.parameters[name].shape)).items():
            if self._sharded:
                dist.broadcast(tensor, src=self._owners[name])
            yield key, tensor

    def set_state(self, name: str, key: str, value: Tensor) -> None:
        if name in self._states:
            self._states[name][key].copy_(value)


def _sharded(tensor: Tensor | None) -> DTensor:
    assert isinstance(tensor, DTensor)
    return tensor
