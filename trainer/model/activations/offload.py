"""Keep recomputed layers' inputs and attention outputs in host memory until the backward pass needs them.

On a GPU the copies run on a stream of their own. A layer's tensors leave the device while the next layer computes,
and come back while the backward pass is in that next layer, so two layers' worth is on the device at any time. On a
CPU the same steps copy into NumPy's memory, which saves nothing and lets tests count what would stay.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import ReferenceType, WeakValueDictionary, ref

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# torch rounds each pinned allocation up to a power of two, and reuses it only for that size.
_CHUNK_BYTES = 2**25


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class _Transfer:
    """Runs copies beside the device's work, after all that has been queued so far."""

    def __init__(self, pairs: Iterator[tuple[Tensor, Tensor]], device: torch.device) -> None:
        self._done: Any = None
        with self._beside(device):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    @contextmanager
    def _beside(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            yield
            return
        stream = _copy_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            yield
        self._done = stream.record_event()

    def finish(self) -> None:
        """Make the device's later work wait for the copies. The host does not wait."""
        if self._done is not None:
            self._done.wait()


class _Offloaded:
    """One storage, on the host or on its way."""

    def __init__(self, tensor: Tensor, layer: "_Layer") -> None:
        data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._data: Tensor | None = data
        self._layer, self._device, self._size = layer, tensor.device, len(data)
        parts = data.split(_CHUNK_BYTES)
        self._chunks = [
            torch.empty(len(part), dtype=torch.uint8, pin_memory=True)
            if data.is_cuda
            else torch.from_numpy(np.empty(len(part), np.uint8))
            for part in parts
        ]
        self._transfer = _Transfer(zip(self._chunks, parts, strict=True), self._device)

    def leave_device(self) -> None:
        if self._chunks:
            self._transfer.finish()
            self._data = None

    def prefetch(self) -> Tensor:
        if self._data is None:
            self._data = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._transfer = _Transfer(zip(self._data.split(_CHUNK_BYTES), self._chunks, strict=True), self._device)
        self._chunks = []
        return self._data

    def storage(self) -> torch.UntypedStorage:
        data = self.prefetch()
        self._transfer.finish()
        for layer in (self._layer, self._layer.previous()):
            for other in layer.stored.values() if layer else ():
                other.prefetch()
        return data.untyped_storage()


class _Layer:
    """What one call of a layer has stored. Only autograd's graph keeps it alive."""

    def __init__(self, previous: "Callable[[], _Layer | None]") -> None:
        self.previous = previous
        self.stored: WeakValueDictionary[int, _Offloaded] = WeakValueDictionary()

    def store(self, tensor: Tensor) -> Callable[[], Tensor]:
        address = tensor.untyped_storage().data_ptr()
        offloaded = self.stored[address] = self.stored.get(address) or _Offloaded(tensor, self)
        empty, view = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())
        return lambda: empty.new_empty(0).set_(offloaded.storage(), *view)


_layer: ContextVar[_Layer | None] = ContextVar("layer", default=None)


def keep(tensor: Tensor) -> Callable[[], Tensor]:
    """Hold a tensor for the backward pass: on the host, if it is an activation of a layer that is offloaded."""
    layer, detached = _layer.get(), tensor.detach()
    return layer.store(detached) if layer is not None and tensor.requires_grad else lambda: detached


class OffloadingCheckpoint:
    """Stands in for torch's `checkpoint` in all of a model's recomputed layers."""

    def __init__(self) -> None:
        self._last: ReferenceType[_Layer] | Callable[[], None] = lambda: None

    def __call__(self, function: Callable[..., Any], *inputs: Any) -> Any:
        layer = _Layer(self._last)
        self._last = ref(layer)
        if (previous := layer.previous()) and (before_that := previous.previous()):
            for offloaded in before_that.stored.values():
                offloaded.leave_device()
        outer = _layer.set(layer)
        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda fetch: fetch()):
                return checkpoint(function, *inputs, use_reentrant=False)
        finally:
            _layer.reset(outer)
