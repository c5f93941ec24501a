"""The gated delta rule of Qwen3-Next and Qwen3.5 over a forest: plainly, and through flash-linear-attention.

Queries and keys are [tokens, key heads, size], not yet normalized, and values are [tokens, heads, size]. The
logarithm of the decay and the strength of each write, beta, are [tokens, heads].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.batching.forest import Forest
from trainer.batching.tree import levels
from trainer.model.attention.forest import Paths
from trainer.model.attention.kernels import to_device
from trainer.model.recurrent.cached import initial_states, write_states

_CHUNK = {"cuda": 64}  # tokens; 32 elsewhere


def _exp(exponent: Tensor) -> Tensor:
    """Return zero for what counts for nothing, since subnormal numbers slow a CPU's products down many times."""
    return exponent.masked_fill(exponent < -30, -torch.inf).exp()


def plain(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, paths: Paths) -> Tensor:
    """Work in fp32 on chunks of tokens: first inside all chunks at once, then from each depth's states to the next."""
    device, size = query.device, _CHUNK.get(query.device.type, 32)

    found = paths.view(("scans", size), lambda forest: levels(forest, size))

    def lay_out(_: Forest) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        starts, lengths = (
            np.concatenate(part)[:, None] for part in zip(*((v.starts, v.lengths) for v in found), strict=True)
        )
        real, tokens = np.arange(size) < lengths, starts + np.minimum(np.arange(size), lengths - 1)
        places = np.flatnonzero(real)[tokens[real].argsort()]
        parents = [to_device(level.parents, device) for level in found]
        return (
            parents,
            to_device(tokens.ravel(), device),
            to_device(real[:, None, :, None], device),
            to_device(places, device),
        )

    parents, tokens, real, places = paths.view(("delta rule", size), lay_out)

    def chunked(tensor: Tensor) -> Tensor:  # [chunks, heads, size, width]
        return tensor.index_select(0, tokens).unflatten(0, (-1, size)).transpose(1, 2).contiguous()

    def for_all_heads(tensor: Tensor) -> Tensor:
        repeats = value.shape[1] // tensor.shape[1]
        return tensor if repeats == 1 else tensor[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)

    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        width = query.shape[-1]
        # An RMS norm makes a vector √width long. Keys are to be 1 long, and queries 1 / √width.
        queries, keys = (chunked(F.rms_norm(x.float(), (width,), eps=1e-6 / width)) for x in (query, key))
        beta, decay = (chunked(x.float()[..., None]) * real for x in (beta, decay))  # padding changes no state
        decay = decay.cumsum(2)
        between = _exp((decay - decay.mT).masked_fill(real.new_ones(size, size).triu(1), -torch.inf))
        reads = for_all_heads(queries @ keys.mT) * between * width**-1.5
        system = for_all_heads(keys @ keys.mT) * between * (beta / width)
        identity = torch.eye(size, device=device).expand_as(system)
        writes = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
        parts = for_all_heads(queries), for_all_heads(keys), chunked(value.float()), reads, writes
        decays = _exp(decay), _exp(decay[:, :, -1:] - decay)
        by_level = zip(*(part.split([len(level) for level in parents]) for part in (*parts, *decays)), strict=True)

        outputs, at_forks, state = [], [], initial_states(paths, key, value, decay, beta)
        for depth, (queries, keys, values, reads, writes, from_start, to_end) in enumerate(by_level):
            if state is not None:
                state = state.index_select(0, parents[depth])
                values = torch.addcmul(values, keys @ state, from_start, value=-(width**-0.5))
            written = writes @ values
            outputs.append(reads @ written)
            if state is not None:
                outputs[-1] = torch.addcmul(outputs[-1], queries @ state, from_start, value=1 / width)
            forks = found[depth].forks
            if depth + 1 < len(parents) or len(forks):
                added = keys.mT @ (written * (to_end * width**-0.5))
                state = added if state is None else torch.addcmul(added, state, from_start[:, :, -1:])
                if len(forks):
                    at_forks.append(state.index_select(0, to_device(forks, device)))
    joined = torch.cat([output.transpose(1, 2) for output in outputs]).flatten(0, 1).index_select(0, places)
    return write_states(paths, found, at_forks, joined.to(query.dtype))


def recomputed(*inputs: Any) -> Tensor:
    """Compute the plain form again in the backward pass, so that it keeps no more than a fused kernel does."""
    return checkpoint(plain, *inputs, use_reentrant=False)


def by_levels(
    kernel: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, paths: Paths
) -> Tensor:
    """Call `kernel`, which takes what flash-linear-attention's does, once for each depth of the forest."""
    device, found = query.device, paths.view("scans", levels)

    def lay_out(_: Forest) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor, Tensor]:
        order = np.concatenate([level.tokens for level in found])
        bounds = [torch.as_tensor(np.cumsum([0, *level.lengths])) for level in found]
        steps = [(to_device(v.parents, device), to_device(b, device), b) for v, b in zip(found, bounds, strict=True)]
        return steps, to_device(order, device), to_device(order.argsort(), device)

    steps, order, places = paths.view("levels", lay_out)
    counts = [int(bounds[-1]) for *_, bounds in steps]
    inputs = zip(
        *(x.index_select(0, order)[None].split(counts, 1) for x in (query, key, value, decay, beta)), strict=True
    )
    outputs: list[Tensor] = []
    at_forks, state = [], initial_states(paths, key, value, decay, beta)
    for level, parts, (parents, bounds, bounds_on_host) in zip(found, inputs, steps, strict=True):
        output, state = kernel(
            *parts,
            initial_state=None if state is None else state.index_select(0, parents),
            output_final_state=level is not found[-1] or len(level.forks) > 0,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds,
            cu_seqlens_cpu=bounds_on_host,
        )
        outputs.append(output[0])
        if len(level.forks):
            at_forks.append(state.index_select(0, to_device(level.forks, device)))
    return write_states(paths, found, at_forks, torch.cat(outputs).index_select(0, places))


def flash_linear(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, paths: Paths) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return by_levels(chunk_gated_delta_rule, query, key.to(query.dtype), value.to(query.dtype), decay, beta, paths)
