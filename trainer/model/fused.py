"""Fused norms and activations, in place of a model's own where a trial on the device finds them right and faster."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.model.load import blocks, family_for

Operation = Callable[..., Tensor]
_TRIAL_TOKENS = 8192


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


def _timed(operation: Operation, inputs: list[Tensor]) -> tuple[float, list[Tensor]]:
    def once() -> list[Tensor]:
        output = operation(*inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, inputs[0].detach().to(output.dtype))]

    results = once()
    float(results[-1].sum())  # waits for the device
    began = time.perf_counter()
    for _ in range(10):
        results = once()
    float(results[-1].sum())
    return time.perf_counter() - began, results


def speed_up(plain: Operation, fused: Operation, inputs: list[Tensor]) -> float:
    """How many times faster `fused` is, forward and backward. Raises if its results differ."""
    (before, wanted), (after, got) = _timed(plain, inputs), _timed(fused, inputs)
    for first, second in zip(wanted, got, strict=True):
        if not (first.float() - second.float()).norm() < 0.02 * first.float().norm():
            raise ValueError("its results differ")
    return before / after


def fuse(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    agreed: Callable[[bool], bool] = bool,
    at_least: float = 1.1,
    backend: str = "inductor",
) -> list[str]:
    """Returns a line on each kind of part. A part is replaced if that makes it `at_least` times faster.

    `agreed` turns this rank's finding into that of all, since ZeRO-3 needs the same modules on each.
    """
    family, config = family_for(model.config), model.config.get_text_config()
    if family is None:
        return []
    places: list[tuple[nn.Module, str, Any]] = [
        (parent, name, child)
        for block in blocks(model)
        for parent in block.modules()
        for name, child in parent.named_children()
    ]
    norms = [place for place in places if type(place[2]).__name__.endswith("RMSNorm")]
    mlps = [place for place in places if type(place[2]).__name__.endswith("MLP")]
    lines = []

    def wins(part: str, plain: Operation, fused: Operation, count: int) -> bool:
        shape = (_TRIAL_TOKENS * config.hidden_size,) if count > 1 else (_TRIAL_TOKENS, config.hidden_size)
        inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(count)]
        try:
            gain = speed_up(plain, fused, inputs)
        except Exception as error:  # no compiler, an old GPU, a wrong result: all mean "keep the model's own"
            lines.append(
                f"{part}: not fused ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]})"
            )
            return False
        lines.append(f"{part}: {'fused' if gain >= at_least else 'not fused'} ({gain:.1f}× as fast)")
        return gain >= at_least

    sample = type(norms[0][2])(config.hidden_size, config.rms_norm_eps).to(device, dtype).requires_grad_(False)
    sample.weight.add_(torch.rand_like(sample.weight))
    if agreed(wins("Norms", sample, Norm(sample.weight, config.rms_norm_eps, family.norm_offset), 1)):
        for parent, name, norm in norms:
            epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
            setattr(parent, name, Norm(norm.weight, epsilon, family.norm_offset))

    activation = mlps[0][2].act_fn

    def gated(gate: Tensor, up: Tensor) -> Tensor:
        return activation(gate) * up

    compiled = torch.compile(gated, dynamic=True, backend=backend)
    if agreed(wins("Activations", gated, compiled, 2)):
        for parent, name, mlp in mlps:
            setattr(parent, name, GatedMlp(mlp, compiled))
    return lines
