"""Set a model up to hold its activations as the plan has chosen: recomputed, offloaded, or in tiles."""

from typing import Any

from trainer.console import say
from trainer.model.activations.dropout import make_dropout_tileable
from trainer.model.activations.offload import OffloadingCheckpoint
from trainer.model.activations.tiling import tile_feed_forwards
from trainer.model.structure import blocks
from trainer.plan.memory import Choices


def enable_gradient_checkpointing(model: Any, layers: int, offloads: bool = False) -> None:
    """Turn on gradient checkpointing for the first `layers` blocks.

    The first ones, because the later blocks have freed their activations by the time these are recomputed.
    """
    if layers and not model.supports_gradient_checkpointing:
        say(f"{type(model).__name__} cannot recompute its activations, so it keeps them.")
    elif layers:
        model.activation_checkpointing_enable({"use_reentrant": False})
        if offloads:  # transformers' own offloading waits for each copy, and leaves attention's output out
            model._set_gradient_checkpointing(gradient_checkpointing_func=OffloadingCheckpoint())
        model.disable_input_require_grads()  # only the reentrant kind needs that
        for block in blocks(model)[layers:]:
            block.gradient_checkpointing = False  # type: ignore[assignment]


def hold_activations(model: Any, choices: Choices) -> None:
    enable_gradient_checkpointing(model, choices.recomputed_layers, choices.offloads)
    make_dropout_tileable(model)  # also without tiles, so that the masks are the same either way
    if choices.tile_tokens:
        tile_feed_forwards(model, choices.tile_tokens)
