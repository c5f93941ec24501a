"""Fused norms and activations, in place of a model's own where a trial on the device finds them right and faster."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.model.capabilities import capabilities_of
from trainer.model.kernels.replaceable import MlpStandIn, NormStandIn, gated_mlps, rms_norms, with_weight
from trainer.model.kernels.trial import Operation, random_inputs, trial_tokens, try_fused


class Norm(NormStandIn):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon, self.offset)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        if offset or weight.dtype != x.dtype:  # 1 + weight in bf16 would lose most of the weight's digits
            return F.rms_norm(x.float(), weight.shape, weight.float() + offset, epsilon).to(x.dtype)
        return F.rms_norm(x, weight.shape, weight, epsilon)


class GatedMlp(MlpStandIn):
    def __init__(self, plain: Any, gated: Operation) -> None:
        super().__init__(plain)
        self.gated = gated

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
    if not capabilities_of(model.config).runs_on_forests:
        return []
    config, norms, mlps = model.config.get_text_config(), rms_norms(model), gated_mlps(model)
    lines: list[str] = []
    width, tokens = config.hidden_size, trial_tokens(config.hidden_size, device)

    def wins(part: str, fused: Operation, plain: Operation, **shapes: tuple[int, ...]) -> bool:
        is_better, line = try_fused(part, fused, plain, random_inputs(device, dtype, **shapes), at_least)
        lines.append(line)
        return agreed(is_better)

    if norms:
        first, form = norms[0]
        sample = with_weight(first.module, 1 + torch.rand(config.hidden_size, device=device, dtype=dtype))
        if wins("Norms", Norm(sample.weight, *form), sample, x=(tokens, width)):
            for place, form in norms:
                place.put(Norm(place.module.weight, *form))

    if mlps:
        activation = mlps[0].module.act_fn

        def gated(gate: Tensor, up: Tensor) -> Tensor:
            return activation.forward(gate) * up  # a hook on the module would break the compiled graph

        compiled = torch.compile(gated, dynamic=True, backend=backend)
        if wins("Activations", compiled, gated, gate=(tokens * width,), up=(tokens * width,)):
            for place in mlps:
                if type(place.module.act_fn) is type(activation):
                    place.put(GatedMlp(place.module, compiled))
    return lines
