"""Write a plain transformers model: the base's own shards and tensor names, with what training changed put in."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trainer.console import Activity, size, warn
from trainer.errors import TrainerError, UnfitError
from trainer.export.adapter import NOT_SHARED, finish_export
from trainer.export.changes import AdapterChanges, Changes, FullChanges
from trainer.export.quantized import QuantizedBase
from trainer.export.stored import Place, Stored
from trainer.export.verify import verify_merged
from trainer.inference.result import Result
from trainer.inference.thinking import NOT_EXPORTED, thinks
from trainer.model.loading import load
from trainer.model.loading.tokens import resized
from trainer.objectives.quiet_star import thought_parts
from trainer.storage import files, outputs

_FROM_THE_BASE = ("*process*_config.json", "*.model", "*.tiktoken", "*.py")
_NOT_FROM_THE_RUN = (
    "*.safetensors",
    "*.safetensors.index.json",
    "adapter_config.json",
    "config.json",
    "manifest.json",
    *NOT_SHARED,
)


@contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TrainerError(f"--output: {output} cannot be written ({cause}). Make room, or name another.") from error


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Give a folder to fill, which becomes `output` when it is whole. Nothing is overwritten."""
    with writing(output), outputs.exclusive(output.resolve(), "--output"):
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UnfitError(f"--output: {output} exists already. Remove it, or name another.")
        with files.whole_folder(output.resolve()) as folder:
            yield folder


def write_merged(result: Result, folder: Path, dtype: str = "auto", copies: int = 1, check: bool = False) -> None:
    """Write the merged model into `folder`, whose disk must have room for `copies` of it.

    `dtype` is that of the changed tensors: "base", "fp32", or "auto", which is fp32 if the run computed in that.
    `check` compares the model with the run's own result.
    """
    widen = dtype == "fp32" or (dtype == "auto" and result.manifest.starts[-1].dtype == "fp32")
    instead = "Load the base with `dequantize=True` and the adapter with PEFT, and call merge_and_unload()."
    result.base.require_unquantized("merging", instead if result.has_adapter else f"Use {result.final} as it is.")
    untie = _write_weights(result, folder, widen, copies)
    _write_config(result, folder, widen, untie)
    _write_companions(result, folder)
    if thinks(result):
        warn(NOT_EXPORTED)
    for path in folder.glob("*.safetensors"):  # safetensors makes them private, and a server may run as another user
        shutil.copymode(folder / "config.json", path)
    if check:
        verify_merged(result, folder, rounded=not widen)


class _Merger:
    """Gives each stored tensor of the base its value in the merged model."""

    def __init__(self, result: Result, skeleton: Any, changes: Changes, widen: bool) -> None:
        self._result, self._changes, self._widen = result, changes, widen
        self._quantized = None if result.recipe.model.quantization == "none" else QuantizedBase(result, skeleton)
        self._vocabulary = skeleton.config.get_text_config().vocab_size
        layers = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings()) if result.base.is_resized else ()
        growing = {id(parameter) for layer in layers for parameter in layer.parameters()}
        parameters = skeleton.named_parameters(remove_duplicate=False)
        self._growing = {name for name, parameter in parameters if id(parameter) in growing}

    def merged(self, key: str, place: Place | None, stored: Tensor) -> Tensor:
        if place is None or not stored.is_floating_point():
            return stored
        if place.parameter in self._growing:
            stored = resized(stored, self._vocabulary)
        dtype = torch.float32 if self._widen else stored.dtype
        dequantized = self._quantized.value(key, place) if self._quantized else None
        if place.parameter in self._changes.parameters:
            value = self._changes.applied(place, stored if dequantized is None else dequantized, dtype)
        elif dequantized is not None:
            value = dequantized.to(dtype, copy=True)
        else:
            return stored
        if value.shape != stored.shape or not all(map(torch.isfinite, value.aminmax())):
            raise TrainerError(f"{key} is not finite or has another shape once merged. Check {self._result.final}.")
        return value.contiguous()


def _write_weights(result: Result, folder: Path, widen: bool, copies: int) -> bool:
    """Write the shards one at a time, and return whether the embeddings and the head had to be untied."""
    source = result.base
    skeleton = load.empty_model(source.config(), torch.float32, source.trust_remote_code)
    base = Stored(source, skeleton)
    changes: Changes = AdapterChanges(result, skeleton, base) if result.has_adapter else FullChanges(result, skeleton)
    # An adapter trains its own copy of the embeddings or the head, after which the two are no longer one matrix.
    tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
    untie = isinstance(changes, AdapterChanges) and bool(changes.whole.keys() & tied)
    twins = _twins(base, skeleton) if untie else {}
    placed = {place.parameter for place in [*base.places.values(), *(place for _, place in twins.values())]}
    lost = sorted(changes.parameters - placed - (set() if untie else tied))
    if lost:
        raise UnfitError(f"The checkpoint of {source.name} has no tensor for {lost[0]}, so it cannot be merged.")
    _require_disk(base, folder, result.manifest.parameters if widen else 0, copies)

    weight_map: dict[str, str] = {}
    total = 0
    with Activity("Merging") as activity:
        merger = _Merger(result, skeleton, changes, widen)
        for number, (path, keys) in enumerate(base.keys.items(), 1):
            shard = {}
            for key in keys:
                if thinks(result) and thought_parts.is_part(key):  # the base's own, from before this run
                    continue
                activity.show(f"shard {number} of {len(base.files)}")
                shard[key] = merger.merged(key, base.places.get(key), base.read(key))
                if key in twins:
                    shard[twins[key][0]] = merger.merged(*twins[key], base.read(key).clone())
            name = _shard_name(path, number, len(base.files))
            save_file(shard, folder / name, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(shard, name)
            total += sum(tensor.nbytes for tensor in shard.values())
    if set(weight_map.values()) != {"model.safetensors"}:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)
    return untie


def _twins(base: Stored, skeleton: Any) -> dict[str, tuple[str, Place]]:
    """Give each stored tensor that stands for a tied parameter too that parameter's own key and place."""
    key_of = {place.parameter: key for key, place in base.places.items()}
    twins = {}
    for pair in skeleton.all_tied_weights_keys.items():
        for absent, present in (pair, pair[::-1]):
            if absent not in key_of and present in key_of:
                renamed = key_of[present] != present  # then it gets the older kind of name too
                [key] = revert_weight_conversion(skeleton, {absent: torch.empty(0)}) if renamed else [absent]
                twins[key_of[present]] = key, Place(absent)
    return twins


def _shard_name(path: Path, number: int, count: int) -> str:
    if path.suffix == ".safetensors":
        return path.name
    return "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def _require_disk(base: Stored, folder: Path, widened_parameters: int, copies: int) -> None:
    needed = copies * max(sum(path.stat().st_size for path in base.files), 4 * widened_parameters)
    free = files.free_bytes(folder)
    if needed > free:
        raise UnfitError(f"--output: the export needs up to {size(needed)}, and the disk has {size(free)} free.")


def _write_config(result: Result, folder: Path, widen: bool, untie: bool) -> None:
    """Write the base's own file, so that tools which read it with another transformers version still can."""
    config = json.loads((result.base.folder / "config.json").read_bytes())
    for section in [config, *(value for key, value in config.items() if key.endswith("_config") and value)]:
        if widen and isinstance(section, dict):
            named = section.keys() & {"dtype", "torch_dtype"}
            if not named and section is config:
                named = {"dtype"}
            section |= dict.fromkeys(named, "float32")
    if result.base.is_resized:
        (config.get("text_config") or config)["vocab_size"] = result.base.config().get_text_config().vocab_size
    (config.get("text_config") or config).update(result.base.special_token_ids())
    if untie:
        for section in filter(None, [config, config.get("text_config")]):
            section["tie_word_embeddings"] = False
    _write_json(folder / "config.json", config)


def _write_companions(result: Result, folder: Path) -> None:
    for path in (path for pattern in _FROM_THE_BASE for path in result.base.folder.glob(pattern) if path.is_file()):
        shutil.copyfile(path, folder / path.name)
    for path in result.final.iterdir():
        if not any(map(path.match, _NOT_FROM_THE_RUN)):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
    if result.base.added_tokens and (folder / "tokenizer.model").exists():  # llama.cpp then reads no tokenizer.json
        _write_json(folder / "added_tokens.json", result.tokenizer.get_added_vocab())
    finish_export(result, folder, merged=True)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
