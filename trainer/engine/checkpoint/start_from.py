"""Read the adapter that `adapter.start_from` names, fit it to the model, and load it before training."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.console import warn
from trainer.errors import UnfitError
from trainer.export.saving import OBJECTIVE_PREFIX, stored_weights
from trainer.model.adapters.inject import adapt, saved_buffers, trained_parameters
from trainer.model.adapters.targets import ending_in, short_name
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource, find_model
from trainer.model.structure import decoder_of, fused_experts
from trainer.recipe.fields import REGEX
from trainer.recipe.schema import Adapter, Model
from trainer.run.directory import START_DECIDES
from trainer.run.location import locate, saved_steps
from trainer.run.manifest import require_manifest
from trainer.storage import hub

KEY = "adapter.start_from"
_PREFIX = "base_model.model."
_FILES = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
_FACTOR = re.compile(r"(.*?)(?:\.base_layer)?\.lora_(?:A|B|magnitude_vector)(?:\.weight)?")
_UNSUPPORTED = ("rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class Start:
    settings: dict[str, Any]  # a value for each key in START_DECIDES
    tensors: dict[str, Tensor]  # by the names that they have in checkpoints


def read_start(adapter: Adapter, source: ModelSource) -> Start:
    """Read a run, a checkpoint, or a PEFT adapter in a folder or on the Hub. It must be one for `source`."""
    name = str(adapter.start_from)
    path = Path(name).expanduser()
    if not path.exists():
        if not hub.looks_like_id(name):
            raise UnfitError(f'{KEY}: "{name}" is neither a folder (from {Path.cwd()}) nor a Hub id like org/adapter.')
        download = partial(snapshot_download, name, allow_patterns=_FILES)
        path = Path(hub.patiently(f'{KEY}: "{name}" is no folder here, and as a Hub id, it', download))
    skeleton = load.empty_model(source.config(), torch.float32, source.trust_remote_code)
    is_run = (path / "manifest.json").is_file() or (path.absolute().parent.name == "checkpoints")
    try:
        start = _of_run(path, name, source) if is_run else _of_peft(path, name, source, skeleton)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UnfitError(f"{KEY}: the adapter in {name} cannot be read ({error!r}).") from error
    try:
        with torch.device("meta"):
            adapt(skeleton, adapter.model_copy(update=start.settings), 0)
    except UnfitError as error:
        raise UnfitError(f"{KEY}: {name} does not fit {source.name}. Its own {error}") from error
    wanted, buffers = trained_parameters(skeleton), saved_buffers(skeleton)
    tensors = {key: value.float().contiguous() for key, value in start.tensors.items() if key not in buffers}
    for key in sorted(wanted.keys() | tensors.keys()):
        shapes = [tuple(found[key].shape) if key in found else "absent" for found in (tensors, wanted)]
        if shapes[0] != shapes[1]:
            advice = "model.add_tokens as that run had it" if "trainable_tokens" in key else "model.name to its base"
            raise UnfitError(
                f"{KEY}: {name} does not fit {source.name}: {key.removeprefix(_PREFIX)} is {shapes[0]} there, and "
                f"{shapes[1]} here.\nSet {advice}."
            )
    return Start(start.settings, tensors)


def _of_run(path: Path, name: str, source: ModelSource) -> Start:
    location = locate(path)
    manifest = require_manifest(location.run)
    theirs, pin = manifest.recipe, manifest.model
    if theirs.adapter.type == "none":
        raise UnfitError(f"{KEY}: {name} is a full fine-tune. Set model.name={location.run / 'final'} instead.")
    if not location.folder.is_dir():
        listed = saved_steps(location.run).replace("--step with", "/checkpoints/step-N, where N is")
        raise UnfitError(f"{KEY}: {name} has no final/ yet. {listed}")
    _require_tokens(name, source, theirs.model)
    _require_base(name, source, pin.name, pin.revision, None if pin.revision else pin.hash)
    tensors = load_file(location.folder / _FILES[1]) if location.step is None else stored_weights(location.folder)
    tensors = {key: value for key, value in tensors.items() if not key.startswith(OBJECTIVE_PREFIX)}
    return Start(theirs.adapter.model_dump(include=set(START_DECIDES)), tensors)


def _require_tokens(name: str, source: ModelSource, theirs: Model) -> None:
    """Refuse a start whose added tokens would get other ids, or whose special tokens would silently be lost."""
    bare = source.model_copy(update={"added_tokens": {}, "special_tokens": {}})
    if (
        bare.with_tokens(theirs.add_tokens, theirs.special_tokens).added_tokens != source.added_tokens
        or theirs.special_tokens.keys() - source.special_tokens.keys()
    ):
        keys = ["add_tokens", *["special_tokens"] * bool(theirs.special_tokens or source.special_tokens)]
        values = " ".join(f"model.{key}='{json.dumps(getattr(theirs, key), ensure_ascii=False)}'" for key in keys)
        raise UnfitError(f"{KEY}: {name} was trained with other added tokens. Set {values}.")


def _of_peft(folder: Path, name: str, source: ModelSource, skeleton: Any) -> Start:
    if not (folder / _FILES[0]).is_file():
        advice = "It is a whole model: give it as model.name." * (folder / "config.json").is_file()
        raise UnfitError(f"{KEY}: {name} has neither a run's manifest.json nor PEFT's {_FILES[0]}. {advice}".rstrip())
    config = json.loads((folder / _FILES[0]).read_bytes())
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    unsupported += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if config.get(key, plain) != plain]
    if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):  # these change the base
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UnfitError(
            f"{KEY}: {name} has {unsupported[0]}={config[unsupported[0]]}, which cannot be trained here.\n"
            "Merge it with PEFT's merge_and_unload(), and give the result as model.name."
        )
    base = config.get("base_model_name_or_path") or ""
    identity = find_model(Model(name=base)).identity() if base and (Path(base) / "config.json").is_file() else None
    _require_base(name, source, base, config.get("revision"), identity)
    if (folder / _FILES[1]).is_file():
        stored = load_file(folder / _FILES[1])
    else:
        stored = torch.load(folder / _FILES[2], map_location="cpu", weights_only=True)

    modules = dict(skeleton.named_modules())
    # An adapter for a multimodal checkpoint's text-only class has the decoder's layers right under "model".
    decoder = next(key for key, module in modules.items() if module is decoder_of(skeleton))
    moved = decoder != "model" and not any(key.startswith(_PREFIX + decoder) for key in stored)
    tensors = {key.replace(f"{_PREFIX}model.", f"{_PREFIX}{decoder}.") if moved else key: stored[key] for key in stored}
    adapted = {found[1] for key in tensors if (found := _FACTOR.fullmatch(key.removeprefix(_PREFIX)))}
    experts = {key for key in adapted if key.endswith(".experts")}
    linear = [key for key in modules if key in adapted - experts]
    short = sorted(set(map(short_name, linear)))
    targets = short if ending_in(modules, short) == linear else linear
    some = [REGEX + re.escape(key) for key in sorted(experts)]
    targets += some if experts < fused_experts(skeleton).keys() else ["experts"] * bool(experts)
    saved = [key for key in config.get("modules_to_save") or [] if ending_in(modules, [key])]
    settings = {
        "type": "dora" if config.get("use_dora") else "lora",
        "rank": config["r"],
        "alpha": config["lora_alpha"],
        "rslora": bool(config.get("use_rslora")),
        "targets": targets or sorted(adapted),
        "layers": None,
        "train_modules": saved,
    }
    return Start(settings, tensors)


def _require_base(name: str, source: ModelSource, base: str, commit: str | None, identity: str | None) -> None:
    """Compare folders by their hashes, and Hub models by their names. One of each cannot be compared."""
    if identity is not None and source.commit is None:
        same = identity == source.identity()
    elif identity is None and source.commit is not None and hub.looks_like_id(base):
        same = base.casefold() == source.name.casefold()
        if same and commit not in (None, "main", source.commit):
            warn(f"{name} was trained on the revision {commit} of {base}. To use that, set model.revision={commit}.")
    else:
        warn(f"{name} was trained on {base or 'a base that it does not name'}, which is taken to be {source.name}.")
        return
    if not same:
        raise UnfitError(f"{KEY}: {name} is an adapter for {base}, not for {source.name}.\nSet model.name={base}.")


@torch.no_grad()
def load_start(model: Any, tensors: dict[str, Tensor]) -> None:
    for name, parameter in trained_parameters(model).items():
        if not parameter.is_meta:
            parameter.copy_(tensors[name])
