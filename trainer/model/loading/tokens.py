"""Resize the embeddings for `model.add_tokens`, and choose the layers in which an adapter trains those tokens' rows."""

from typing import Any

import torch
from torch import Tensor

from trainer.errors import UnfitError


def resized(matrix: Tensor, rows: int) -> Tensor:
    """Cut off rows, or add some at the mean of the others, which gives a new token a low probability."""
    if rows <= len(matrix):
        return matrix[:rows]
    mean = matrix.mean(0, keepdim=True, dtype=torch.float32).to(matrix.dtype)
    return torch.cat([matrix, mean.expand(rows - len(matrix), *matrix.shape[1:])])


@torch.no_grad()
def resize_embeddings(model: Any, config: Any) -> None:
    """Give a model that has just been loaded the vocabulary of `config`, and its record of the added tokens."""
    rows, before = config.get_text_config().vocab_size, model.config.get_text_config().vocab_size
    model.config.added_token_ids = config.added_token_ids
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                parameter.copy_(resized(parameter[:before], rows))


def embedding_names(model: Any) -> list[str]:
    """Name the input embeddings and the head."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [next(name for name, module in model.named_modules() if module is layer) for layer in layers]


def trained_rows(model: Any, whole: list[str]) -> dict[str, list[int]] | None:
    """Return PEFT's `trainable_token_indices`, without the layers that are trained `whole`."""
    ids = getattr(model.config, "added_token_ids", None)
    if not ids:
        return None
    names = embedding_names(model)
    left = [name for name in names if name not in whole]
    tied = bool(model.all_tied_weights_keys)
    if tied and len(left) == 1:
        raise UnfitError(
            f"model.add_tokens: {names[0]} and {names[1]} are one matrix in this model. "
            "Name both in adapter.train_modules, or neither."
        )
    return {name: list(ids) for name in (left[:1] if tied else left)} or None  # PEFT ties the head's rows by itself
