"""Send a hybrid's convolutions and scans along the forest.

transformers has no interface for these, so functions of the model's own modeling file are replaced. Without the
keyword `paths`, as in generation, each calls the original. tests/model/test_architectures.py fails once they move.
"""

import sys
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from trainer.batching.forest import Forest
from trainer.batching.tree import levels, with_history
from trainer.model.attention.forest import Paths, UnsupportedError
from trainer.model.attention.kernels import to_device
from trainer.model.recurrent import delta_rule
from trainer.model.recurrent.cached import initial_states, write_states


def _convolve(
    _: Any, paths: Paths, layer: Any, states: Tensor, _cache: None, index: int, activation: str | None = None, **__: Any
) -> Tensor:
    """`states` and the result are [1, channels, tokens]."""
    history = layer.kernel_size[0] - 1

    def lay_out(forest: Forest) -> list[Tensor]:
        return [to_device(indexes, states.device) for indexes in with_history(forest, history)]

    order, places = paths.view(("history", history), lay_out)
    own, cache = states.squeeze(0).T, paths.cache
    earlier = None if cache is None else cache.initial_states(layer, own)  # [1 + entries, history, channels]
    rows = F.pad(own, (0, 0, 0, history)) if earlier is None else torch.cat([own, earlier.flatten(0, 1)])
    rows = rows.index_select(0, order)
    if cache is not None:
        cache.layer = layer
        if paths.forest is not None and len(paths.forest.forks):
            last = places[to_device(paths.forest.forks, own.device), None] + torch.arange(history, device=own.device)
            rows = cache.write_states(layer, rows[last + 1], rows)
    rows = rows.to(layer.weight.dtype)
    # As an image of one row with its channels last, which is how the tokens lie already.
    image = F.conv2d(rows[None, None].permute(0, 3, 1, 2), layer.weight[:, :, None], layer.bias, groups=rows.shape[1])
    result = image.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, places)
    return (ACT2FN[activation](result) if activation else result).to(states.dtype).T[None]


def _delta_rule(
    _: Any, paths: Paths, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise UnsupportedError("its linear attention does not normalize its keys")
    query, key, value, g, beta = (tensor.squeeze(0) for tensor in (query, key, value, g, beta))
    paths = replace(paths, cache=copy(paths.cache))  # a kernel that runs again in the backward pass needs this layer's
    return (paths.delta_rule or delta_rule.plain)(query, key, value, g, beta, paths)[None], None


def _mamba_scan(
    scan: Any, paths: Paths, states: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> Tensor:
    """Run the model's own scan on each stretch without a branch point."""
    found = paths.view("scans", levels)
    spans = sorted((int(s), int(n)) for level in found for s, n in zip(level.starts, level.lengths, strict=True))
    parts = zip(*(tensor.split([length for _, length in spans], 1) for tensor in (states, dt, b, c)), strict=True)
    inputs, outputs = dict(zip((start for start, _ in spans), parts, strict=True)), {}
    initial = initial_states(paths, states, dt, a, b)
    finals: list[Any] = [None] if initial is None else [None, *initial[1:].split(1)]
    at_forks = []
    for level in found:
        earlier, finals = finals, []
        for start, length, parent in zip(level.starts, level.lengths, level.parents, strict=True):
            states, dt, b, c = inputs[start]
            chunk = min(options["chunk_size"], max(16, 1 << int(length - 1).bit_length()))  # it pads to whole ones
            own = {"chunk_size": chunk, "initial_states": earlier[parent], "return_final_states": True}
            outputs[start], final = scan(states, dt, a, b, c, **options | own)
            finals.append(final)
        at_forks += [finals[stretch] for stretch in level.forks]
    return write_states(paths, found, at_forks, torch.cat([outputs[start] for start in inputs], dim=1))


def _unfused(*_: Any, **__: Any) -> None:
    """Decline, so that the layer goes through its convolution and its scan one after the other."""


_ALONG_THE_FOREST: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba_scan,
    "mamba2_split_conv1d_scan_combined": _unfused,
}


def carry_state_along_forests(decoder: Any) -> bool:
    """Replace those functions that the decoder's modeling file has, and say whether it has any."""
    file = vars(sys.modules[type(decoder).__module__])
    names = _ALONG_THE_FOREST.keys() & file.keys()
    for name in names:
        if not hasattr(file[name], "takes_paths"):
            file[name] = _switch(file[name], _ALONG_THE_FOREST[name])
    return bool(names)


def _switch(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(*arguments: Any, paths: Paths | None = None, **keywords: Any) -> Any:
        return (
            original(*arguments, **keywords) if paths is None else replacement(original, paths, *arguments, **keywords)
        )

    vars(call)["takes_paths"] = True
    return call
