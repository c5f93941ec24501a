"""Decide what attention saves for the backward pass: its output, and never the keys gathered for each branch.

It works on any kernel through autograd's saved-tensor hooks. Whatever the kernel saves of its inputs is replaced by a
note of where it lay, and is gathered again in the backward pass from the queries, keys and values as the layer made
them. Where the layer is recomputed, those three are too, and the kernel need not run a second time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from trainer.model.activations.offload import keep

Gather = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.new_empty(0)


class SavedInputs:
    """Saves tensors as any operation does, so that a layer's recomputation drops them and makes them again."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        # The empty tensor has autograd record this even where no input needs a gradient.
        self._saved = _Save.apply(torch.empty(0, requires_grad=True), *inputs)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in self._saved.grad_fn.saved_tensors)


@dataclass
class _Packed:
    fetch: Callable[[], Tensor]


def attend_in_groups(groups: Sequence[tuple[Attend, Gather]], *inputs: Tensor) -> Tensor:
    """Compute each group's `kernel(*gather(*inputs))`, and join the outputs. Nothing that `gather` made is saved.

    In either pass, only one group's gathered keys exist at a time.
    """
    saved, results = SavedInputs(inputs), []
    for kernel, gather in groups:
        results.append(_attend(kernel, gather, saved, inputs))
    joined = torch.cat([output for output, _ in results]) if len(results) > 1 else results[0][0]
    for (output, others), own in zip(results, joined.split([len(output) for output, _ in results]), strict=True):
        while others:
            packed, tensor = others.pop()
            is_output = (tensor.data_ptr(), tensor.shape) == (output.data_ptr(), output.shape)
            packed.fetch = keep(own if is_output and tensor.stride() == own.stride() else tensor)
    return joined


def _attend(
    kernel: Attend, gather: Gather, saved: SavedInputs, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, list[tuple[_Packed, Tensor]]]:
    """Run one kernel. Return its output, and what else it saved, for the caller to find a place for."""
    gathered: list[Tensor] = []
    others: list[tuple[_Packed, Tensor]] = []
    again = cache(lambda: gather(*saved.tensors))

    def view(index: int, *layout: Any) -> Tensor:
        return again()[index].as_strided(*layout)

    def pack(tensor: Tensor) -> _Packed:
        for index, whole in enumerate(gathered):
            if tensor.untyped_storage() is whole.untyped_storage() and tensor.dtype == whole.dtype:
                return _Packed(partial(view, index, tensor.shape, tensor.stride(), tensor.storage_offset()))
        others.append((_Packed(tensor.detach), tensor))
        return others[-1][0]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.fetch()):
            gathered += gather(*inputs)  # in here, or a recomputation would have to save its indexes too
            return kernel(*gathered), others
    finally:
        gathered.clear()  # the hooks live as long as the graph


def stand_in(output: Tensor, *inputs: Tensor) -> Tensor:
    """In a recomputation, save and return what `attend_in_groups` did the first time."""
    SavedInputs(inputs)
    return output.detach().requires_grad_()
