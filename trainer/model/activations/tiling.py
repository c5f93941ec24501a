"""Run each layer's MLP or experts on a tile of tokens at a time, so that only one tile's activations exist at once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from trainer.model.activations.dropout import in_tile
from trainer.model.attention.saved_tensors import SavedInputs
from trainer.model.precision import autocasts, compute_dtype
from trainer.model.structure import blocks, feed_forwards


def tileable(model: Any) -> list[nn.Module]:
    """Find the MLPs and mixtures that make the same calls for every token, which a list of expert modules does not."""
    found = [module for block in blocks(model) for module in feed_forwards(block).values()]
    return [module for module in found if not isinstance(getattr(module, "experts", None), nn.ModuleList)]


def tile_feed_forwards(model: Any, tokens: int) -> None:
    for module in tileable(model):
        module.forward = _TiledForward(module, tokens)


def is_tiled(module: nn.Module) -> bool:
    return isinstance(module.forward, _TiledForward)


class _TiledForward:
    def __init__(self, module: nn.Module, tokens: int) -> None:
        self.module, self.plain, self.tokens = module, module.forward, tokens
        self._extra_outputs = 0  # some routers' logits come with the result, and their layer drops them

    def __call__(self, x: Tensor) -> Any:
        if x.shape[:-1].numel() <= self.tokens:
            return self.plain(x)
        # Saved before the work, so that a layer's recomputation has all that it needs here, and stops.
        saved = SavedInputs((x,)) if torch.is_grad_enabled() else None
        result = _Tiles.apply(x, saved, self, *(p for p in self.module.parameters() if p.requires_grad))
        return (result, *[None] * self._extra_outputs) if self._extra_outputs else result

    def tiles(self, x: Tensor) -> Iterator[tuple[slice, Callable[[Tensor], Tensor]]]:
        """Yield each tile of [tokens, hidden], with the function that computes it."""
        masks: list[Tensor] = []
        for start in range(0, len(x), self.tokens):
            part = slice(start, min(start + self.tokens, len(x)))

            def compute(tile: Tensor, part: slice = part) -> Tensor:
                with in_tile(masks, part, len(x)):
                    result = self.plain(tile[None])
                if isinstance(result, tuple):
                    result, self._extra_outputs = result[0], len(result) - 1
                return result.reshape(tile.shape)

            yield part, compute


class _Tiles(torch.autograd.Function):
    """Keeps only its input. The backward pass computes each tile again with the same dropout, and its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, saved: SavedInputs | None, tiled: _TiledForward, *parameters: Tensor) -> Tensor:
        ctx.saved, ctx.tiled, ctx.parameters = saved, tiled, parameters
        ctx.random = (torch.get_rng_state(), *get_device_states(x))
        ctx.autocast = {"dtype": compute_dtype(x), "enabled": autocasts(x), "cache_enabled": False}
        rows, result = x.flatten(0, -2), None
        for part, compute in tiled.tiles(rows):
            output = compute(rows[part])
            result = output.new_empty(x.shape) if result is None else result
            result.flatten(0, -2)[part] = output
        assert result is not None
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (host_state, devices, states) = ctx.saved.tensors, ctx.random
        ctx.saved = None  # this context outlives the pass
        rows, gradient, of_x = x.flatten(0, -2), gradient.flatten(0, -2), x.new_empty(x.shape)
        totals = [torch.zeros_like(parameter) for parameter in ctx.parameters]
        with torch.random.fork_rng(devices), torch.enable_grad():
            torch.set_rng_state(host_state)
            set_device_states(devices, states, device_type="cuda")
            for part, compute in ctx.tiled.tiles(rows):
                tile = rows[part].requires_grad_()
                with torch.autocast(x.device.type, **ctx.autocast):
                    output = compute(tile)
                of_tile, *own = torch.autograd.grad(
                    output, (tile, *ctx.parameters), gradient[part], materialize_grads=True
                )
                of_x.flatten(0, -2)[part] = of_tile
                for total, value in zip(totals, own, strict=True):
                    total.add_(value)
        return of_x, None, None, *totals
