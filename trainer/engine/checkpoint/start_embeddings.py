"""Fit the embeddings and the head that an adapter has stored to the vocabulary and the training of a new run."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.export.stored import Stored
from trainer.model.adapters.targets import matching
from trainer.model.loading.source import ModelSource
from trainer.model.loading.tokens import embedding_names, resized

PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"


@dataclass
class StoredAdapter:
    """An adapter as a run or PEFT has stored it."""

    settings: dict[str, Any]  # a value for each key in START_DECIDES
    tensors: dict[str, Tensor]  # by the names that they have in checkpoints
    tokens: dict[str, int] = field(default_factory=dict)  # those that it has added or trained, with their ids
    special_tokens: dict[Any, str] = field(default_factory=dict)
    embedding_rows: int | None = None
    trained_rows: dict[str, list[int]] = field(default_factory=dict)  # PEFT's trainable_token_indices, by layer
    chat_template: str | None = None  # where that is not the base's


class Embeddings:
    """The two layers with a row for each token, as the adapter has them on top of the base."""

    def __init__(self, adapter: StoredAdapter, source: ModelSource, skeleton: Any) -> None:
        self._adapter, self._source, self._skeleton = adapter, source, skeleton
        self._layers = embedding_names(skeleton)
        self._is_tied = bool(skeleton.all_tied_weights_keys)
        self._rows = skeleton.config.get_text_config().vocab_size
        self._ids = sorted(source.added_tokens.values())
        self._named = {layer for name in adapter.settings["train_modules"] for layer in matching(self._layers, name)}

    def fitted(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return the adapter's tensors with these layers' as the run trains them, and the layers to train whole.

        PEFT stores both layers once they are resized, trained or not. Where only new tokens' rows differ from the
        base's, only those are trained.
        """
        whole = self._named | {layer for layer in self._layers if layer not in self._named and self._differs(layer)}
        if whole and self._is_tied and self._ids:  # one matrix cannot be trained both whole and by its rows
            whole = set(self._layers)
        own = {PREFIX + name for layer in self._layers for name in (*self._parameters(layer), layer + _ROWS)}
        tensors = {name: value for name, value in self._adapter.tensors.items() if name not in own}
        for layer in self._layers:
            if layer in whole:
                tensors |= {PREFIX + name: self._value(name).clone() for name in self._parameters(layer)}
            elif self._ids and layer == self._owner(layer):
                tensors[PREFIX + layer + _ROWS] = self._token_rows(layer)
        return tensors, [layer for layer in self._layers if layer in whole - self._named]

    def _parameters(self, layer: str) -> list[str]:
        return [f"{layer}.{name}" for name, _ in self._skeleton.get_submodule(layer).named_parameters()]

    def _owner(self, layer: str) -> str:
        return self._layers[0] if self._is_tied else layer

    def _differs(self, layer: str) -> bool:
        """Tell whether a stored layer differs from the base's in more than new tokens' rows, and than rounding."""
        for name in self._parameters(layer):
            if PREFIX + name in self._adapter.tensors:
                stored, base = resized(self._adapter.tensors[PREFIX + name], self._rows), self._base_value(name)
                is_same = torch.isclose(stored.bfloat16(), base.bfloat16(), rtol=2**-7, atol=1e-6)
                if name.endswith(".weight"):
                    is_same[self._ids] = True
                if not is_same.all():
                    return True
        return False

    def _token_rows(self, layer: str) -> Tensor:
        if self._adapter.trained_rows.get(layer) == self._ids and PREFIX + layer + _ROWS in self._adapter.tensors:
            return self._adapter.tensors[PREFIX + layer + _ROWS]
        return self._value(f"{layer}.weight")[self._ids]

    def _value(self, name: str) -> Tensor:
        """Return a parameter as PEFT would compute with it, with a row for each token of the new run."""
        layer, tensors = name.rpartition(".")[0], self._adapter.tensors
        value = tensors.get(PREFIX + name)
        value = self._base_value(name) if value is None else resized(value, self._rows)
        rows = tensors.get(PREFIX + self._owner(layer) + _ROWS)
        if rows is None or not name.endswith(".weight"):
            return value
        return value.float().index_put((torch.tensor(self._adapter.trained_rows[self._owner(layer)]),), rows.float())

    def _base_value(self, name: str) -> Tensor:
        keys = {place.parameter: key for key, place in self._base.places.items()}
        key = keys[name] if name in keys else keys[self._skeleton.all_tied_weights_keys[name]]
        return resized(self._base.read(key), self._rows)

    @cached_property
    def _base(self) -> Stored:
        self._source.fetch_weights(expected_bytes=2 * self._skeleton.num_parameters())
        return Stored(self._source, self._skeleton)
