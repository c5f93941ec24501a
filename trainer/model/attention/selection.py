"""Choose the attention kernel: each candidate is checked against SDPA on the device, and the right ones are timed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer.errors import UnfitError
from trainer.model.attention.forest import gathered_keys
from trainer.model.attention.kernels import KERNELS, Kernel, Options, Segments, sdpa
from trainer.model.kernels.trial import Operation, fault_of, first_line, random_inputs, seconds_of

Lengths = tuple[list[int], list[int]]
"""Of a micro-batch's segments: their queries, and their keys."""

_TIMED_OPERATIONS = 2e14  # about a second of a fast kernel


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    value_size: int
    windowed: bool

    @classmethod
    def of(cls, config: Any) -> "Heads":
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if hasattr(config, "qk_nope_head_dim"):
            size = config.qk_nope_head_dim + config.qk_rope_head_dim
        windowed = bool(getattr(config, "sliding_window", None))
        keys = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return cls(config.num_attention_heads, keys, size, getattr(config, "v_head_dim", None) or size, windowed)


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer where their heads differ, as in Gemma 4; else one, or none without attention."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] if hasattr(config, "num_attention_heads") else []


def self_test(kernel: Kernel, heads: Heads, device: torch.device, dtype: torch.dtype) -> str | None:
    """Say what is wrong with `kernel`'s forward or backward pass on branching segments, against SDPA in fp32."""
    segments = Segments([150, 37, 1, 70], [150, 167, 90, 70], device)
    query, key, value = _shapes(heads, segments)
    inputs = random_inputs(device, dtype, query=query, key=key, value=value)
    for window in [None, 20] if heads.windowed else [None]:
        options = Options(heads.size**-0.5, window)
        if fault := fault_of(_bound(kernel, segments, options), _bound(sdpa, segments, options), inputs):
            return fault
    return None


def _bound(kernel: Kernel, segments: Segments, options: Options) -> Operation:
    return lambda query, key, value: kernel(query, key, value, segments, options)


def time_kernel(
    kernel: Kernel, heads: Heads, lengths: Sequence[Lengths], device: torch.device, dtype: torch.dtype
) -> float:
    """Return the seconds that both passes take over these micro-batches but the first, which warms up.

    Each is run once, as in training, so a kernel that plans anew for every shape pays for that here too.
    """
    seconds, operations = [], 0.0
    for query_lengths, key_lengths in lengths if len(lengths) > 1 else [*lengths, *lengths]:
        tokens = sum(query_lengths)
        segments = Segments(query_lengths, key_lengths, device)
        segments = segments.groups(gathered_keys(tokens, heads.queries // heads.keys))[0][0]
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in _shapes(heads, segments)]
        seconds.append(seconds_of(_bound(kernel, segments, Options(heads.size**-0.5)), inputs))
        pairs = sum(q * (k - q / 2) for q, k in zip(segments.query_lengths, segments.key_lengths, strict=True))
        operations += 12 * heads.queries * heads.size * pairs
        if len(seconds) > 1 and operations > _TIMED_OPERATIONS:
            break
    return sum(seconds[1:])


def _shapes(heads: Heads, segments: Segments) -> list[tuple[int, int, int]]:
    queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
    return [(queries, heads.queries, heads.size), (keys, heads.keys, heads.size), (keys, heads.keys, heads.value_size)]


def choose_kernel(
    setting: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    lengths: Sequence[Lengths] = (),
    total: Callable[[list[float]], list[float]] = list,
) -> tuple[str, list[str]]:
    """Return the fastest right kernel at `lengths`, or without those the first, and why others were passed over.

    `total` adds a list up over the ranks, so that all take the same kernel.
    """
    candidates = [setting] if setting != "auto" else list(KERNELS) if device.type == "cuda" else ["sdpa"]
    heads, timed = Heads.of(config), bool(lengths) and len(candidates) > 1
    faults: dict[str, str] = {}
    seconds: dict[str, float] = {}
    for name in candidates:
        fault, own = _trial(name, config, heads, lengths if timed else (), device, dtype)
        if math.isfinite(spent := total([own])[0]):
            seconds[name] = spent
            if not timed:
                break
        else:
            faults[name] = fault or "it fails on another rank"
    refusals = [f"{name}: {fault}" for name, fault in faults.items()]
    if setting == "auto" and not seconds:  # the rehearsal will say how to make room
        return "sdpa", refusals[:-1]
    if not seconds:
        raise UnfitError(
            f"execution.attention={setting} fails its self-test ({refusals[0]}).\nSet execution.attention=auto."
        )
    best, *slower = sorted(seconds, key=seconds.__getitem__)
    return best, refusals + [f"{name}: it takes {seconds[name] / seconds[best]:.2f}× as long" for name in slower]


def _trial(
    name: str, config: Any, heads: Heads, lengths: Sequence[Lengths], device: torch.device, dtype: torch.dtype
) -> tuple[str | None, float]:
    """Return a kernel's fault, if it has one, and its time, which is then infinite."""
    if name != "sdpa":
        if getattr(config, "attention_dropout", 0.0):
            return "the model has attention dropout", math.inf
        if fault := self_test(KERNELS[name], heads, device, dtype):
            return fault, math.inf
    try:
        return None, time_kernel(KERNELS[name], heads, lengths, device, dtype) if lengths else 0.0
    except RuntimeError as error:  # out of memory, or a length that it does not take
        return first_line(error), math.inf
