"""A checkpoint's tensors as they are stored, and which of the model's parameters each one is, or is a part of."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from trainer.errors import UnfitError
from trainer.model.loading.source import ModelSource

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass(frozen=True)
class Place:
    """transformers renames tensors as it loads them, and stacks the experts' matrices into one parameter."""

    parameter: str
    expert: int | None = None
    part: int = 0  # an expert's gate and up projections are the two halves of its rows
    parts: int = 1
    converted: str | None = None  # the pattern of any other conversion, which is not followed here

    def rows(self, matrix: Tensor) -> Tensor:
        return matrix.chunk(self.parts)[self.part]


class Stored:
    """Nothing is read until it is asked for. `skeleton` is the model on the meta device."""

    def __init__(self, source: ModelSource, skeleton: Any) -> None:
        self.files = [source.folder / name for name in source.weight_files()]
        self.keys = {path: _keys(path) for path in self.files}
        self._file_of = {key: path for path, keys in self.keys.items() for key in keys}
        self._pickled: tuple[Path, dict[str, Tensor]] | None = None
        transforms, parameters = get_model_conversion_mapping(skeleton), skeleton.state_dict()
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self.places: dict[str, Place] = {}  # without the tensors that the model's class never loads
        for key in self._file_of:
            name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, parameters)
            if name in parameters:
                self.places[key] = _place(key, name, pattern, converters)
            elif key in parameters:
                self.places[key] = Place(key)

    def read(self, key: str) -> Tensor:
        path = self._file_of[key]
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return file.get_tensor(key)
        if self._pickled is None or self._pickled[0] != path:
            self._pickled = path, _unpickled(path)
        return self._pickled[1][key].clone(memory_format=torch.contiguous_format)  # tied tensors share their storage


def _place(key: str, name: str, pattern: str | None, converters: list[Any]) -> Place:
    if pattern is None:
        return Place(name)
    converter = next(converter for converter in converters if pattern in converter.source_patterns)
    operations, expert = converter.operations, re.search(r"\.experts\.(\d+)\.", key)
    is_stacking = [type(operation).__name__ for operation in operations] in _STACKING
    if expert and is_stacking and [operation.dim for operation in operations] in ([0], [0, 1]):
        return Place(name, int(expert[1]), converter.source_patterns.index(pattern), len(converter.source_patterns))
    return Place(name, int(expert[1]) if expert else None, converted=pattern)


def _unpickled(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip))


def _keys(path: Path) -> list[str]:
    try:
        if path.suffix != ".safetensors":
            return list(_unpickled(path))
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UnfitError(f"{path} cannot be read ({error}). Restore it.") from error
