"""Choose the kernels of layers that ordinary attention kernels cannot serve, by a check against the plain form."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batching.forest import lay_out
from trainer.data.examples import Tokens
from trainer.model.attention.forest import Paths
from trainer.model.attention.kernels import Kernel, Segments, sdpa
from trainer.model.attention.modified import Modified, flex, tiled
from trainer.model.attention.selection import Heads
from trainer.model.recurrent import delta_rule

Operation = Callable[..., Tensor]


def _fault(operation: Operation, plain: Operation, inputs: dict[str, Tensor]) -> str | None:
    """Say what is wrong with the output or a gradient of `operation`, against `plain` in fp32."""

    def run(function: Operation, in_fp32: bool) -> list[Tensor]:
        leaves = [(tensor.float() if in_fp32 else tensor).clone().requires_grad_() for tensor in inputs.values()]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

    with torch.enable_grad():
        try:
            results = run(operation, in_fp32=False)
        except Exception as error:  # a missing package, an old GPU, a failed compilation: all mean "not this one"
            return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
        names = ["output", *(f"gradient of {name}" for name in inputs)]
        for name, got, wanted in zip(names, results, run(plain, in_fp32=True), strict=True):
            if not (difference := float((got.float() - wanted).norm() / wanted.norm())) < 0.03:
                return f"its {name} differs from the plain form's by {difference:.1%}"
    return None


def _random(device: torch.device, dtype: torch.dtype, **shapes: Sequence[int]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(*shape, generator=generator).to(device, dtype) for name, shape in shapes.items()}


def modified_fault(
    kernel: Kernel, heads: Heads, modifiers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Check a kernel for soft caps and sinks on branching segments."""
    segments = Segments([450, 37, 1, 170], [450, 467, 90, 170], device)
    queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
    shapes = {"query": (queries, heads.queries, heads.size), "key": (keys, heads.keys, heads.size)}
    inputs = _random(device, dtype, **shapes, value=(keys, heads.keys, heads.value_size))
    inputs |= _random(device, torch.float32, sinks=(heads.queries,)) if "sinks" in modifiers else {}

    def with_options(function: Kernel, window: int | None) -> Operation:
        def call(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
            softcap = 2.0 if "softcap" in modifiers else None
            return function(query, key, value, segments, Modified(window=window, softcap=softcap, sinks=sinks))

        return call

    windows = [None, 300] if heads.windowed else [None]
    faults = (_fault(with_options(kernel, window), with_options(tiled, window), inputs) for window in windows)
    return next(filter(None, faults), None)


def delta_rule_fault(kernel: Operation, config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Check a kernel for the gated delta rule on a forest that is three stretches deep."""
    trunk = np.arange(200)
    rows = [trunk, np.r_[trunk[:70], 300:390], np.r_[trunk[:70], 300:303, 400:440], np.arange(500, 565)]
    forest = lay_out([Tokens(ids, np.arange(len(ids)) > 0) for ids in rows], share=True)
    paths = Paths(Segments(forest.query_lengths, forest.key_lengths, device), None, sdpa, forest=forest)
    tokens, heads = len(forest.ids), config.linear_num_value_heads
    keys = (tokens, config.linear_num_key_heads, config.linear_key_head_dim)
    gates = (tokens, heads)
    inputs = _random(
        device, dtype, query=keys, key=keys, value=(*gates, config.linear_value_head_dim), g=gates, beta=gates
    )
    inputs |= {"g": -0.03 * inputs["g"].float().abs(), "beta": inputs["beta"].sigmoid()}  # a state lasts many tokens
    return _fault(lambda *x: kernel(*x, paths), partial(delta_rule.plain, paths=paths), inputs)


def choose_modified_kernel(
    setting: str, config: Any, modifiers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> tuple[Kernel, str]:
    """Return the kernel for attention with a soft cap or sinks, and a line that names it."""
    title = f"Attention with {' and '.join(name.replace('softcap', 'a soft cap') for name in modifiers)}"
    if device.type != "cuda" or setting == "sdpa":
        return tiled, f"{title}: tiled"
    fault = modified_fault(flex, Heads.of(config), modifiers, device, dtype)
    return (flex, f"{title}: flex") if fault is None else (tiled, f"{title}: tiled, which is slow\n  not flex: {fault}")


def choose_delta_rule(config: Any, device: torch.device, dtype: torch.dtype) -> tuple[Operation, str]:
    """Return the kernel for linear attention, and a line that names it."""
    if device.type != "cuda":
        return delta_rule.plain if dtype == torch.float32 else delta_rule.recomputed, "Linear attention: plain"
    if (fault := delta_rule_fault(delta_rule.flash_linear, config, device, dtype)) is None:
        return delta_rule.flash_linear, "Linear attention: flash-linear-attention"
    advice = "\n  Install recipe-trainer[linear-attention]." * fault.startswith("ModuleNotFoundError")
    return (
        delta_rule.recomputed,
        f"Linear attention: plain, which is slow\n  not flash-linear-attention: {fault}{advice}",
    )
