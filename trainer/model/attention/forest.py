"""Attention over a forest, registered through transformers' `AttentionInterface`.

Whatever a model asks of it that it does not know is refused, which is how the probe finds models that it cannot serve.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.batching.forest import Forest
from trainer.batching.tree import in_chunks
from trainer.errors import TrainerError
from trainer.model.activations.offload import keep
from trainer.model.attention import by_stretch
from trainer.model.attention.both_ways import BothWays
from trainer.model.attention.kernels import Kernel, Options, Segments, sdpa, to_device
from trainer.model.attention.latent import caches_latents
from trainer.model.attention.modified import Modified, tiled
from trainer.model.attention.saved_tensors import Attend, Gather, attend_in_groups, stand_in
from trainer.model.precision import compute_dtype
from trainer.model.prefix_cache import CacheAccess

NAME = "forest"
_HARMLESS = {"position_ids", "use_cache", "output_router_logits", "output_hidden_states", "return_dict"}
View = TypeVar("View")


class UnsupportedError(TrainerError):
    """The model asks for something that a forest does not follow. The message goes on from the model's name."""


@dataclass(frozen=True)
class Paths:
    """Reaches every layer that mixes tokens, as the keyword `paths`."""

    segments: Segments
    keys: Tensor | None
    kernel: Kernel
    outputs: dict[Any, Callable[[], Tensor]] | None = None  # by layer, where a recomputed one is not to attend again
    forest: Forest | None = None
    modified_kernel: Kernel = tiled  # for layers with a soft cap or sinks
    delta_rule: Callable[..., Tensor] | None = None  # for linear attention, in place of the plain form
    scored: Tensor | None = None  # the tokens whose final states are used, unless that is nearly all
    cache: CacheAccess | None = None  # where the forest reads or writes the prefix cache
    both_ways: BothWays | None = None  # where the tokens of an image see each other
    views: dict[Hashable, Any] = field(default_factory=dict)

    def view(self, key: Hashable, make: Callable[[Forest], View]) -> View:
        """Return what `make` derives from the forest, once for all layers."""
        if key not in self.views:
            assert self.forest is not None
            self.views[key] = make(self.forest)
        return self.views[key]

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Attend along each token's path. The tensors are [tokens, heads, size], as is the result."""
        inputs = (query, key, value)
        outputs = None if options.dropout else self.outputs  # a kernel that draws random numbers must draw them again
        has_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if self.keys is None and (outputs is None or not has_gradient):
            return self.kernel(*inputs, self.segments, options)
        groups = self._groups(options, gathered_keys(len(query), query.shape[1] // key.shape[1]))
        if not has_gradient:
            return torch.cat([kernel(*gather(*inputs)) for kernel, gather in groups])
        if outputs is not None and layer in outputs:
            return stand_in(outputs.pop(layer)(), *inputs)
        output = attend_in_groups(groups, *inputs)
        if outputs is not None:
            outputs[layer] = keep(output)
        return output

    def _groups(self, options: Options, most_keys: int) -> list[tuple[Attend, Gather]]:
        def kernel(segments: Segments, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return self.kernel(query, key, value, segments, options)

        if self.keys is None:
            return [(partial(kernel, self.segments), lambda query, key, value: (query, key, value))]
        return [
            (partial(kernel, segments), partial(_gather, queries, self.keys[keys]))
            for segments, queries, keys in self.segments.groups(most_keys)
        ]


def gathered_keys(tokens: int, queries_per_key: int) -> int:
    """Return the most keys that are gathered for branches at a time: twice the room that the queries take."""
    return 2 * tokens * queries_per_key


def _gather(queries: slice, keys: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    own = query if queries == slice(0, len(query)) else query[queries]  # a slice's gradient costs a copy
    return own, key.index_select(0, keys), value.index_select(0, keys)


@dataclass(frozen=True)
class Reach:
    """Stands in for the mask of a layer that sees only the last `size` tokens, or only its own chunk of that size."""

    size: int
    chunked: bool

    def __getitem__(self, index: Any) -> "Reach":
        if not all(isinstance(part, slice) and not part.start and part.stop is None for part in index):
            raise UnsupportedError("it cuts up its attention mask")
        return self


def _mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Reach | None:
    if use_vmap:  # transformers sets this where a model lays a pattern of its own over the mask
        raise UnsupportedError("its attention has a mask of its own")
    chunked = local_size == getattr(config, "attention_chunk_size", None)
    return None if local_size is None else Reach(local_size, chunked)


def forest_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, size], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Reach | None,
    *,
    paths: Paths | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if paths is None:
        raise UnsupportedError("its layers do not pass keywords on to their attention")
    _require_known(attention_mask, others)
    dtype = compute_dtype(query)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    if paths.cache is not None and not caches_latents(module):
        key, value = paths.cache.extend((module, "keys"), key), paths.cache.extend((module, "values"), value)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = query * _temperature_correction(module, paths).to(dtype)
    window = sliding_window
    if attention_mask is not None and attention_mask.chunked:
        paths = _in_chunks(paths, attention_mask.size)
    elif attention_mask is not None:
        window = attention_mask.size
    options = Options(scaling, window, dropout)
    if softcap or s_aux is not None:
        sinks = None if s_aux is None else s_aux.to(torch.float32, copy=True)  # a sharded weight is gone by backward
        options = Modified(scaling, window, dropout, softcap=softcap, sinks=sinks)
        paths = replace(paths, kernel=paths.modified_kernel)
    shares = paths.kernel is sdpa and paths.keys is not None and paths.forest is not None
    if shares and by_stretch.fits(query, value, options, max(paths.segments.key_lengths)):
        paths = replace(paths, keys=None, kernel=partial(by_stretch.attend, paths.view("calls", by_stretch.calls_for)))
    output = paths.attend(module, query, key, value, options)
    if paths.both_ways is not None:
        output = paths.both_ways.correct(output, query, key, value, options)
    return output.unsqueeze(0), None


def _require_known(mask: Any, keywords: dict[str, Any]) -> None:
    if mask is not None and not isinstance(mask, Reach):
        raise UnsupportedError("its attention has a mask of its own")
    if keywords.pop("is_causal", None) is False:
        raise UnsupportedError("its attention looks both ways")
    given = {name for name, value in keywords.items() if value is not None and value is not False}
    if unknown := sorted(given - _HARMLESS):
        raise UnsupportedError(f"its attention takes `{unknown[0]}`, which forest attention does not know")


def _in_chunks(paths: Paths, size: int) -> Paths:
    def make(forest: Forest) -> tuple[Segments, Tensor]:
        query_lengths, key_lengths, keys = in_chunks(forest, size)
        return Segments(query_lengths, key_lengths, paths.segments.device), to_device(keys, paths.segments.device)

    segments, keys = paths.view(("chunks", size), make)
    return replace(paths, segments=segments, keys=keys, forest=None)


def _temperature_correction(module: Any, paths: Paths) -> Tensor:
    """Llama 4 scales a query by its index in the forward pass. Return the factor that makes that its position."""

    def scale(positions: Tensor) -> Tensor:
        return torch.log1p(((positions + 1) // module.floor_scale).float()) * module.attn_scale + 1

    def make(forest: Forest) -> Tensor:
        ratio = scale(torch.as_tensor(forest.positions)) / scale(torch.arange(len(forest.positions)))
        return to_device(ratio[:, None, None], paths.segments.device)

    return paths.view("temperature", make)


AttentionInterface.register(NAME, forest_attention)
AttentionMaskInterface.register(NAME, _mask)
