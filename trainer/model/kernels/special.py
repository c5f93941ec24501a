"""Choose the kernels of layers that ordinary attention kernels cannot serve, by a check against the plain form."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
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
from trainer.model.kernels.trial import Operation, fault_of, random_inputs
from trainer.model.recurrent import delta_rule

_TOLERANCE = 0.03


def modified_fault(
    kernel: Kernel, heads: Heads, modifiers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Check a kernel for soft caps and sinks on branching segments."""
    segments = Segments([450, 37, 1, 170], [450, 467, 90, 170], device)
    queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
    shapes = {"query": (queries, heads.queries, heads.size), "key": (keys, heads.keys, heads.size)}
    inputs = random_inputs(device, dtype, **shapes, value=(keys, heads.keys, heads.value_size))
    inputs |= random_inputs(device, torch.float32, sinks=(heads.queries,)) if "sinks" in modifiers else {}

    def with_options(function: Kernel, window: int | None) -> Operation:
        def call(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
            softcap = 2.0 if "softcap" in modifiers else None
            return function(query, key, value, segments, Modified(window=window, softcap=softcap, sinks=sinks))

        return call

    windows = [None, 300] if heads.windowed else [None]
    faults = (
        fault_of(with_options(kernel, window), with_options(tiled, window), inputs, _TOLERANCE) for window in windows
    )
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
    inputs = random_inputs(
        device, dtype, query=keys, key=keys, value=(*gates, config.linear_value_head_dim), g=gates, beta=gates
    )
    inputs |= {"g": -0.03 * inputs["g"].float().abs(), "beta": inputs["beta"].sigmoid()}  # a state lasts many tokens
    return fault_of(lambda *x: kernel(*x, paths), partial(delta_rule.plain, paths=paths), inputs, _TOLERANCE)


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
    advice = "\n  Install recipe-trainer[linear-attention]." if find_spec("fla") is None else ""
    return (
        delta_rule.recomputed,
        f"Linear attention: plain, which is slow\n  not flash-linear-attention: {fault}{advice}",
    )
