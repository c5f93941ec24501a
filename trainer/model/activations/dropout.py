"""Dropout whose masks stay the same when a module is run on its tokens a tile at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class _Tile:
    masks: list[Tensor]  # each [all tokens, width], in the order of drawing
    calls: Iterator[int]
    part: slice
    tokens: int


_tile: ContextVar[_Tile | None] = ContextVar("tile", default=None)


@contextmanager
def in_tile(masks: list[Tensor], part: slice, tokens: int) -> Iterator[None]:
    """Inside, a mask is `part` of one for all `tokens`. The first tile draws those into `masks` for the others."""
    outer = _tile.set(_Tile(masks, count(), part, tokens))
    try:
        yield
    finally:
        _tile.reset(outer)


def draw_mask(like: Tensor, probability: float) -> Tensor:
    """Return which of a tensor's values are kept. Its tokens must come first in its shape, and in order."""
    tile = _tile.get()
    if tile is None:
        return like.new_empty(like.shape, dtype=torch.bool).bernoulli_(1 - probability)
    if (call := next(tile.calls)) == len(tile.masks):
        width = like.numel() // (tile.part.stop - tile.part.start)
        tile.masks.append(like.new_empty((tile.tokens, width), dtype=torch.bool).bernoulli_(1 - probability))
    return tile.masks[call][tile.part].view(like.shape)


def apply_mask(values: Tensor, mask: Tensor, probability: float) -> Tensor:
    """Zero what the mask drops and scale the rest up, in one kernel. It serves the backward pass too."""
    return torch.ops.aten.native_dropout_backward(values, mask, 1 / (1 - probability))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_mask(input, draw_mask(input, self.p), self.p) if self.training and self.p else input


def make_dropout_tileable(module: nn.Module) -> None:
    for child in module.modules():
        if type(child) is nn.Dropout:
            child.__class__ = Dropout
