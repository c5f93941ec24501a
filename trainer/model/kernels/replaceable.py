"""Find a model's RMS norms and gated MLPs by what they compute, so that other forms can stand in for them."""

import copy
import inspect
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.model.structure import blocks


@dataclass(frozen=True)
class Place:
    """A module, and where it hangs in its model."""

    parent: nn.Module
    name: str
    module: Any

    def put(self, other: nn.Module) -> None:
        setattr(self.parent, self.name, other)


class NormStandIn(nn.Module):
    """Holds what an RMS norm has that scales by `offset` + weight."""

    def __init__(self, weight: nn.Parameter, epsilon: float, offset: float) -> None:
        super().__init__()
        self.weight, self.epsilon, self.offset = weight, epsilon, offset


class MlpStandIn(nn.Module):
    """Holds a gated MLP's layers, under their own names."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = plain.gate_proj, plain.up_proj, plain.down_proj


def rms_norms(model: Any) -> list[tuple[Place, tuple[float, float]]]:
    """Return each norm within the blocks, with its epsilon and the offset that it adds to its weight."""
    return [(place, form) for place in _places(model) if (form := _norm_form(place.module)) is not None]


def gated_mlps(model: Any) -> list[Place]:
    return [place for place in _places(model) if _is_gated_mlp(place.module)]


def _places(model: Any) -> list[Place]:
    parents = [parent for block in blocks(model) for parent in block.modules()]
    return [Place(parent, name, child) for parent in parents for name, child in parent.named_children()]


def _bare_copy(module: Any) -> Any:
    """Return a module with the same settings and none of its hooks, whose parameters and children can be replaced."""
    bare = copy.copy(module)
    vars(bare).update(vars(nn.Module()), _modules=dict(module._modules), _buffers=dict(module._buffers))
    return bare


def with_weight(norm: Any, weight: Tensor) -> Any:
    sample = _bare_copy(norm)
    sample.weight = nn.Parameter(weight, requires_grad=False)
    return sample


def _norm_form(module: Any) -> tuple[float, float] | None:
    """Return the epsilon and offset with which an RMS norm computes what `module` does, if there are any."""
    epsilon = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None)
    own = [name for name, _ in module.named_parameters()]
    if (
        not epsilon
        or own != ["weight"]
        or module.weight.dim() != 1
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return None
    weight = torch.linspace(0.5, 2, len(module.weight))
    x = epsilon**0.5 * torch.stack([weight.square(), weight.cos()])  # so small that epsilon counts
    expected = with_weight(module, weight)(x)
    normed = F.rms_norm(x, weight.shape, eps=epsilon)
    return next(
        ((epsilon, at) for at in (0.0, 1.0) if torch.allclose(normed * (weight + at), expected, 1e-4, 1e-5)), None
    )


def _is_gated_mlp(module: Any) -> bool:
    """Say whether `module` computes down(activation(gate(x)) * up(x)), and holds nothing else."""
    projections = ("gate_proj", "up_proj", "down_proj")
    if {name for name, _ in module.named_children()} != {*projections, "act_fn"}:
        return False
    if any(True for _ in chain(module.parameters(False), module.buffers(False), module.act_fn.parameters())):
        return False
    sample, x = _bare_copy(module), torch.linspace(-12, 12, 48).sinh().view(1, 6, 8)  # out to where any clamp shows
    for name, stand_in in zip(projections, (nn.Identity(), nn.Softplus(), nn.Identity()), strict=True):
        setattr(sample, name, stand_in)
    arguments = len(inspect.signature(module.forward).parameters)
    return arguments == 1 and torch.allclose(sample(x), module.act_fn(x) * F.softplus(x))
