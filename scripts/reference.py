"""Write the manual's lists of recipe keys and of commands (`make reference`). A test keeps them current."""

import ast
import inspect
import json
from collections.abc import Iterator
from datetime import date
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from trainer.cli.main import cli
from trainer.recipe.objectives import OBJECTIVES
from trainer.recipe.schema import Data, Recipe, Source

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "reference"
WRITTEN = "<!-- Written by `make reference`, from {source}. -->"
SCALARS = {bool: "true or false", int: "whole number", float: "number", str: "text", date: "date", NoneType: "null"}
# Keys that the schema requires and the loader fills in.
FILLED_IN = {"name": "the file's name", "output.dir": "`runs/NAME`"}


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def descriptions(section: type[BaseModel]) -> dict[str, str]:
    """Read the docstring under each field. pydantic could, but would then parse the source at every start."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for field, after in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            found[ast.unparse(field.target)] = " ".join(str(after.value.value).split())
    return found


def alternatives(annotation: Any) -> Iterator[str]:
    """Name each kind of value that a type allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from alternatives(arguments[0])
    elif origin in (Union, UnionType):
        for member in arguments:
            yield from alternatives(member)
    elif origin is Literal:
        yield from (f"`{value}`" for value in arguments)
    elif origin is list:
        is_choice = get_origin(arguments[0]) is Literal
        yield f"list of {', '.join(alternatives(arguments[0]))}" if is_choice else "list"
    elif origin is dict or issubclass(annotation, BaseModel):
        yield "mapping"
    else:
        yield SCALARS[annotation]


def default_of(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return FILLED_IN.get(key, "required")
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def keys_table(section: type[BaseModel], prefix: str, names: list[str]) -> str:
    described, rows = descriptions(section), []
    for name in names:
        if name not in described:
            raise ValueError(f"{section.__name__}.{name} needs a docstring under its field.")
        field = section.model_fields[name]
        takes = ", ".join(dict.fromkeys(alternatives(field.annotation)))
        rows.append([f"`{prefix}{name}`", takes, default_of(prefix + name, field), described[name]])
    return table(["key", "takes", "default", "meaning"], rows)


def objective_parts() -> Iterator[str]:
    names = ", ".join(f"`{name}`" for name in OBJECTIVES)
    yield f"`objective.type` is one of {names}, or [a plug-in's](../guides/plugins.md). The default is `sft`."
    for name, entry in OBJECTIVES.items():
        keys = [key for key in entry.settings.model_fields if key != "type"]
        if keys:
            yield f"### `type: {name}`"
            yield keys_table(entry.settings, "objective.", keys)


def source_parts() -> Iterator[str]:
    described = descriptions(Source)
    shared = [name for name in Source.model_fields if name in Data.model_fields and name not in described]
    yield "### A source"
    yield "An entry of `data.train` or `data.eval` is a path, or a mapping with these keys."
    yield keys_table(Source, "", [name for name in Source.model_fields if name not in shared])
    yield f"It can also have its own {', '.join(f'`{name}`' for name in shared)}. Otherwise those under `data` hold."


def recipe_keys() -> str:
    own = list(descriptions(Recipe))
    parts = [
        "# Recipe keys",
        WRITTEN.format(source="trainer/recipe/schema.py and objectives.py"),
        "[Recipes](recipes.md) says how to write and override these. `trainer show RECIPE` prints a recipe's values.",
        keys_table(Recipe, "", own),
    ]
    for name, field in Recipe.model_fields.items():
        if name in own:
            continue
        parts.append(f"## {name}")
        if name == "objective":
            parts += objective_parts()
            continue
        section: Any = field.annotation
        parts.append(keys_table(section, f"{name}.", list(section.model_fields)))
        if section is Data:
            parts += source_parts()
    return "\n\n".join(parts) + "\n"


def as_markdown(text: str) -> str:
    """Keep help text as text, where Markdown would take `<` for a tag. Code spans stay as they are."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [piece.replace("<", "&lt;").replace("*", "\\*") for piece in pieces[::2]]
    return "`".join(pieces)


def help_parts(command: click.Command) -> Iterator[str]:
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for lines that are not wrapped
            yield "```\n" + inspect.cleandoc(paragraph.removeprefix("\b")) + "\n```"
        else:
            yield as_markdown(paragraph)


def command_parts(command: click.Command, parent: click.Context | None, name: str) -> Iterator[str]:
    context = click.Context(command, parent, name)
    if parent:
        yield f"## {context.command_path}"
        yield f"```\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from help_parts(command)
    records = [option.get_help_record(context) for option in command.params if isinstance(option, click.Option)]
    rows = [[f"`{flags.replace('|', ',')}`", as_markdown(meaning)] for flags, meaning in filter(None, records)]
    if rows:
        yield table(["option", "meaning"], rows)
    if isinstance(command, click.Group):
        for child_name, child in command.commands.items():
            if not child.hidden:
                yield from command_parts(child, context, child_name)


def command_line() -> str:
    parts = ["# Command line", WRITTEN.format(source="trainer/cli"), *command_parts(cli, None, "trainer")]
    return "\n\n".join(parts) + "\n"


PAGES = {"recipe-keys.md": recipe_keys, "cli.md": command_line}

if __name__ == "__main__":
    for file_name, content in PAGES.items():
        (FOLDER / file_name).write_text(content(), encoding="utf-8")
