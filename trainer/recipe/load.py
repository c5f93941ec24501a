"""Build a recipe from its layers: what it extends, its own file, then the overrides."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from trainer.console import nearest, say
from trainer.errors import UnfitError
from trainer.recipe import importers, text
from trainer.recipe.catalog import BUILT_IN, built_in_recipes
from trainer.recipe.explain import explain
from trainer.recipe.fields import Text
from trainer.recipe.importers import ornith as legacy
from trainer.recipe.importers.translation import Translation
from trainer.recipe.schema import Data, Model, Recipe, Source
from trainer.recipe.text import Key

_BATCH = ("batch_size", "batch_size_per_rank", "batch_tokens", "batch_tokens_per_rank")
# A layer that sets the first key discards the inherited keys after it, which made sense only with the old value.
_DISCARDS: dict[Key, list[Key]] = {
    ("model", "name"): [("model", "revision")],
    **{("training", key): [("training", other) for other in _BATCH[1:] if other != key] for key in _BATCH},
    ("data", "prompt_format"): [("data", "prompt_fallbacks")],
    ("data", "eval_fraction"): [("data", "eval_rows")],
    ("execution", "deepspeed_config"): [("execution", "strategy")],
    ("execution", "strategy"): [("execution", "deepspeed_config")],
}
# These describe a built-in recipe's own data set, and go when the user brings other data.
_WITH_BUILT_IN_DATA = ["eval", "config", "split", "eval_split", "revision", "columns", "files"]
_IF_MISSING: dict[type[BaseModel], str] = {
    **dict.fromkeys((Model, Data), "Set it, or start from a built-in recipe with `extends: quickstart`."),
    Source: "Write a source like {path: data/train.jsonl, weight: 2}.",
}


@dataclass
class Layer:
    source: str
    values: dict[str, Any]
    lines: dict[Key, int] = field(default_factory=dict)
    built_in: bool = False
    imported: Translation | None = None  # where the file is another trainer's config

    def get(self, key: Key) -> Any:
        section = self.values.get(key[0])
        return section.get(key[1]) if isinstance(section, dict) else None

    def place(self, key: Key) -> str | None:
        """Where this layer sets `key`, if it does."""
        section = self.values.get(key[0])
        if key[0] not in self.values or (len(key) > 1 and isinstance(section, dict) and key[1] not in section):
            return None
        line = self.lines.get(key[:2]) or self.lines.get(key[:1])
        return f"{self.source}:{line}" if line else self.source


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a built-in recipe or a YAML file; each override is `section.key=value`."""
    files, top = layers_of(name, overrides)
    return build([*files, *top])


def layers_of(name: str, overrides: Sequence[str]) -> tuple[list[Layer], list[Layer]]:
    """Return the layers of a recipe's files and those of its overrides, and tell how an imported config differs.

    Such a config also takes overrides of its own trainer's keys, like `learning_rate=1e-5`.
    """
    top = override_layers(overrides)
    ours = [layer for layer in top if not _is_foreign(layer)]
    theirs = {key: value for layer in top if _is_foreign(layer) for key, value in layer.values.items()}
    files = file_layers(name, their_overrides=theirs)
    imported = [layer.imported for layer in files if layer.imported]
    for config in imported:
        say("\n".join([f"{config.source} is read as a config of {config.trainer}.", *config.notes()]))
    return files, ours if imported else top


def own_overrides(overrides: Sequence[str]) -> list[str]:
    """Leave out the overrides of another trainer's keys, which a recipe that has been resolved does not take."""
    return [word for word, layer in zip(overrides, override_layers(overrides), strict=True) if not _is_foreign(layer)]


def _is_foreign(override: Layer) -> bool:
    ((key, value),) = override.values.items()
    if key in Recipe.model_fields:
        return key == "adapter" and isinstance(value, str)  # which is a key of Axolotl's too
    return "." not in override.source.partition("=")[0]


def file_layers(
    name: str, folder: Path = Path(), seen: tuple[Path, ...] = (), their_overrides: Mapping[str, Any] | None = None
) -> list[Layer]:
    built_in = built_in_recipes()
    path = BUILT_IN / f"{name}.yaml" if name in built_in else folder / Path(name).expanduser()
    if not path.is_file():
        guess = nearest(name.lower(), list(built_in))
        where = f"{seen[-1]}: extends: " if seen else ""
        advice = f'Did you mean "{guess}"?' if guess else f"The built-in recipes are {', '.join(built_in)}."
        raise UnfitError(f'{where}"{name}" is neither a built-in recipe nor a file.\n{advice}')
    if path.resolve() in seen:
        raise UnfitError(f"{seen[-1]}: extends leads back to {path}. Remove one of the links.")
    content = path.read_text(encoding="utf-8") if name in built_in else text.read(path)
    if name not in built_in and (config := importers.translate(content, str(path), their_overrides or {})):
        return [Layer(str(path), config.values | {"name": path.stem}, config.lines, imported=config)]
    values = text.parse(content, str(path))
    if not isinstance(values, dict):
        raise UnfitError(f"{path}: a recipe is a mapping of keys such as model and data. `trainer init` writes one.")
    lines = text.key_lines(content)
    implied = []
    if legacy.recognizes(values):
        values, lines = legacy.convert(values, lines, str(path))
        implied = [Layer(str(path), {"data": legacy.DATA}, built_in=True)]
    parent = values.pop("extends", None)
    if not isinstance(parent, str | None):
        raise UnfitError(f"{path}:{lines.get(('extends',), 1)}: extends takes one built-in name or file.")
    parents = file_layers(parent, path.parent, (*seen, path.resolve()), their_overrides) if parent else []
    if values.get("name") is None:
        values["name"] = path.stem
    return [*parents, *implied, Layer(name if name in built_in else str(path), values, lines, name in built_in)]


def override_layers(overrides: Sequence[str]) -> list[Layer]:
    layers = []
    for override in overrides:
        key, equals, written = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UnfitError(f'"{override}" is not an override. Write KEY=VALUE, like training.learning_rate=1e-4.')
        if key == "extends":
            raise UnfitError(f'override "{override}": extends belongs in a file. Name that recipe first instead.')
        value = _override_value(key, written, f'override "{override}"')
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(Layer(f'override "{override}"', value))
    return layers


def _override_value(key: str, written: str, where: str) -> Any:
    """Read an override's value. Text stays as it is typed, though YAML would see a comment, an alias or a key in it."""
    section, _, name = key.partition(".")
    fields = Recipe.model_fields
    entry = getattr(fields[section].annotation, "model_fields", {}).get(name) if name and section in fields else None
    entry = fields.get(key, entry)
    takes_text = name.startswith(("columns.", "special_tokens.")) or (
        entry is not None and entry.annotation in (str, Text | None)
    )
    is_quoted = re.fullmatch(r"""\s*("([^"\\]|\\.)*"|'([^']|'')*')\s*""", written, re.DOTALL) is not None
    if takes_text and not is_quoted and written.strip() not in ("", "~", "null", "Null", "NULL"):
        return written.replace("\\n", "\n") if name.endswith("_format") else written.strip()
    if written.startswith(("*", "#", "&", "@", "%")):  # as globs and names may
        return written
    value = text.parse(written, where)
    return written.strip() if isinstance(value, str) and not is_quoted and " #" in written else value


def build(layers: Sequence[Layer]) -> Recipe:
    values: dict[str, Any] = {}
    for index, layer in enumerate(layers):
        for section, key in _discarded_by(layer, layers[:index], values):
            if isinstance(values.get(section), dict):
                values[section].pop(key, None)
        values = _merged(values, layer.values)
    values = _merged({"model": {}, "data": {}, "output": {"dir": f"runs/{values.get('name')}"}}, values)
    _read_tool_files(values["data"])
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        faults = explain(error, Recipe, if_missing=_IF_MISSING)
        raise UnfitError("\n".join(f"{_place(key, layers)}: {fault}" for key, fault in faults.items())) from error


def _read_tool_files(data: Any) -> None:
    """Put the schemas of a file that `tools` names in its place, so that they stay with the recipe wherever it goes."""
    if not isinstance(data, dict):
        return
    sections: list[Any] = [data]
    for key in ("train", "eval"):
        sections += data[key] if isinstance(data.get(key), list) else [data.get(key)]
    for section in sections:
        if isinstance(section, dict) and isinstance(section.get("tools"), str):
            path = Path(section["tools"]).expanduser()
            if not path.is_file():
                raise UnfitError(f"data.tools: there is no file {path}. Name a JSON file with a list of tool schemas.")
            try:
                tools = json.loads(text.read(path))
            except (ValueError, RecursionError) as error:
                raise UnfitError(f"data.tools: {path} is not valid JSON ({error}). Correct it.") from error
            section["tools"] = tools.get("tools", [tools]) if isinstance(tools, dict) else tools


def _place(key: Key, layers: Sequence[Layer]) -> str:
    """Name the last layer that sets `key`, or else the last file."""
    for layer in reversed(layers):
        if key and (place := layer.place(key)):
            return place
    return next((layer for layer in reversed(layers) if layer.lines), layers[0]).source


def _discarded_by(layer: Layer, earlier: Sequence[Layer], values: dict[str, Any]) -> list[Key]:
    inherited = Layer("", values)

    def changes(key: Key) -> bool:
        return layer.get(key) is not None and layer.get(key) != inherited.get(key)

    def last_set_by(key: Key) -> Layer | None:
        return next((other for other in reversed(earlier) if other.get(key) is not None), None)

    keys = [old for key, olds in _DISCARDS.items() if changes(key) for old in olds]
    if not layer.lines:  # the order of overrides must not matter: one never discards another
        keys = [key for key in keys if (other := last_set_by(key)) and other.lines]
    if changes(("data", "train")) or layer.get(("data", "eval_fraction")):
        names = _WITH_BUILT_IN_DATA if changes(("data", "train")) else ["eval", "eval_split"]
        keys += [("data", name) for name in names if (other := last_set_by(("data", name))) and other.built_in]
    if changes(("objective", "type")) and isinstance(values.get("objective"), dict):
        keys += [("objective", k) for k in values["objective"] if (o := last_set_by(("objective", k))) and o.lines]
    return keys


def _merged(base: dict[str, Any], top: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Sections and the mappings `columns` and `special_tokens` merge key by key; any other value is replaced whole."""
    merged = dict(base)
    for key, value in top.items():
        if isinstance(value, dict) and (depth == 0 or (key in ("columns", "special_tokens") and value)):
            inherited = base.get(key)
            merged[key] = _merged(inherited if isinstance(inherited, dict) else {}, value, depth + 1)
        elif value is not None or depth > 0:  # a section with nothing under it changes nothing
            merged[key] = value
    return merged
