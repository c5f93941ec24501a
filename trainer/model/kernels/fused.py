"""Fused norms and activations, in place of a model's own where a trial on the device finds them right and faster."""

import copy
import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.model.capabilities import capabilities_of
from trainer.model.kernels.trial import Operation, random_inputs, trial_tokens, try_fused
from trainer.model.structure import blocks


class Norm(nn.Module):
    """Stands in for an RMS norm that scales by `offset` + weight."""

    def __init__(self, weight: nn.Parameter, epsilon: float, offset: float) -> None:
        super().__init__()
        self.weight, self.epsilon, self.offset = weight, epsilon, offset

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon, self.offset)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        if offset or weight.dtype != x.dtype:  # 1 + weight in bf16 would lose most of the weight's digits
            return F.rms_norm(x.float(), weight.shape, weight.float() + offset, epsilon).to(x.dtype)
        return F.rms_norm(x, weight.shape, weight, epsilon)


class GatedMlp(nn.Module):
    def __init__(self, plain: Any, gated: Operation) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.gated = (
            plain.gate_proj,
            plain.up_proj,
            plain.down_proj,
            gated,
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(self.gated(gate.flatten(), up.flatten()).view_as(gate))  # flat: one shape to compile


def fuse(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    agreed: Callable[[bool], bool] = bool,
    at_least: float = 1.1,
    backend: str = "inductor",
) -> list[str]:
    """Replace each kind of part whose fused form is `at_least` times as fast, and return a line on each.

    `agreed` turns this rank's finding into that of all, since ZeRO-3 needs the same modules on each.
    """
    config = model.config.get_text_config()
    if not capabilities_of(model.config).runs_on_forests:
        return []
    places: list[tuple[nn.Module, str, Any]] = [
        (parent, name, child)
        for block in blocks(model)
        for parent in block.modules()
        for name, child in parent.named_children()
    ]
    norms = [(*place, form) for place in places if (form := _norm_form(place[2])) is not None]
    mlps = [place for place in places if _is_gated_mlp(place[2])]
    lines: list[str] = []
    width, tokens = config.hidden_size, trial_tokens(config.hidden_size, device)

    def wins(part: str, fused: Operation, plain: Operation, **shapes: tuple[int, ...]) -> bool:
        is_better, line = try_fused(part, fused, plain, random_inputs(device, dtype, **shapes), at_least)
        lines.append(line)
        return agreed(is_better)

    if norms:
        _, _, first, form = norms[0]
        sample = _with_weight(first, 1 + torch.rand(config.hidden_size, device=device, dtype=dtype))
        if wins("Norms", Norm(sample.weight, *form), sample, x=(tokens, width)):
            for parent, name, norm, form in norms:
                setattr(parent, name, Norm(norm.weight, *form))

    if mlps:
        activation = mlps[0][2].act_fn

        def gated(gate: Tensor, up: Tensor) -> Tensor:
            return activation.forward(gate) * up  # a hook on the module would break the compiled graph

        compiled = torch.compile(gated, dynamic=True, backend=backend)
        if wins("Activations", compiled, gated, gate=(tokens * width,), up=(tokens * width,)):
            for parent, name, mlp in mlps:
                if type(mlp.act_fn) is type(activation):
                    setattr(parent, name, GatedMlp(mlp, compiled))
    return lines


def _bare_copy(module: Any) -> Any:
    """Return a module with the same settings and none of its hooks, whose parameters and children can be replaced."""
    bare = copy.copy(module)
    vars(bare).update(vars(nn.Module()), _modules=dict(module._modules), _buffers=dict(module._buffers))
    return bare


def _with_weight(norm: Any, weight: Tensor) -> Any:
    sample = _bare_copy(norm)
    sample.weight = nn.Parameter(weight, requires_grad=False)
    return sample


def _norm_form(module: Any) -> tuple[float, float] | None:
    """Return the epsilon and offset with which `Norm` computes what `module` does, if there are any."""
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
    expected = _with_weight(module, weight)(x)
    normed = F.rms_norm(x, weight.shape, eps=epsilon)
    return next(
        ((epsilon, at) for at in (0.0, 1.0) if torch.allclose(normed * (weight + at), expected, 1e-4, 1e-5)), None
    )


def _is_gated_mlp(module: Any) -> bool:
    """Say whether `module` computes what `GatedMlp` does, and holds nothing else."""
    projections = ("gate_proj", "up_proj", "down_proj")
    if {name for name, _ in module.named_children()} != {*projections, "act_fn"}:
        return False
    if any(True for _ in chain(module.parameters(False), module.buffers(False), module.act_fn.parameters())):
        return False
    sample, x = _bare_copy(module), torch.linspace(-30, 30, 24).view(1, 3, 8)
    for name, stand_in in zip(projections, (nn.Identity(), nn.Softplus(), nn.Identity()), strict=True):
        setattr(sample, name, stand_in)
    arguments = len(inspect.signature(module.forward).parameters)
    return arguments == 1 and torch.allclose(sample(x), module.act_fn(x) * F.softplus(x))
