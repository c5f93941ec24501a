"""Run the last block's feed-forward layers only on the tokens that are scored, since nothing reads the others."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.model.structure import feed_forwards, token_mixers


class _Spread(torch.autograd.Function):
    """Puts the scored tokens' rows back among zeros, and saves no tensor for the backward pass.

    Saved tensors decide when a layer is recomputed and how far. Under ZeRO-3 that must be the same on a rank that
    scores nearly every token and selects none, or the two would gather different weights.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, scored: Tensor, tokens: int) -> Tensor:
        ctx.scored = scored
        return rows.new_zeros((*rows.shape[:-2], tokens, rows.shape[-1])).index_copy_(-2, scored, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(-2, ctx.scored), None, None


class _ScoredOnly:
    """Learns the tokens from the `paths` that the block's attention gets, so that a recomputation sees them too."""

    def __init__(self) -> None:
        self._scored: Tensor | None = None
        self._tokens, self._selected = 0, False

    def forget(self, *_: object) -> None:
        self._scored = None

    def note(self, _: nn.Module, arguments: object, keywords: dict[str, Any]) -> None:
        paths = keywords.get("paths")
        if paths is not None and paths.scored is not None:
            self._scored, self._tokens = paths.scored, len(paths.forest.ids)
        else:
            self.forget()

    def select(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        self._selected = self._scored is not None and len(arguments) == 1 and arguments[0].shape[-2] == self._tokens
        return (arguments[0].index_select(-2, self._scored),) if self._selected and self._scored is not None else None

    def spread(self, _: nn.Module, arguments: object, output: Any) -> Any:
        if not self._selected:
            return None
        whole = _Spread.apply(output[0] if isinstance(output, tuple) else output, self._scored, self._tokens)
        return (whole, *output[1:]) if isinstance(output, tuple) else whole


def skip_unscored_tokens(block: nn.Module) -> None:
    if "scored_only" in vars(block):
        return
    hooks = vars(block)["scored_only"] = _ScoredOnly()
    block.register_forward_pre_hook(hooks.forget)
    for mixer in token_mixers(block):
        mixer.register_forward_pre_hook(hooks.note, with_kwargs=True)
    for layer in feed_forwards(block).values():
        layer.register_forward_pre_hook(hooks.select)
        layer.register_forward_hook(hooks.spread)
