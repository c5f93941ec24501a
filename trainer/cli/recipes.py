"""Commands that list, show and start recipes."""

import json
from pathlib import Path
from typing import Any

import click

from trainer import console
from trainer.cli.common import json_option, recipe_and_overrides, recipe_arguments
from trainer.console import say
from trainer.recipe.catalog import built_in_recipes


@click.command()
@json_option
def recipes(as_json: bool) -> None:
    """List the built-in recipes."""
    found = built_in_recipes()
    if as_json:
        console.show(json.dumps([{"name": name, "description": text} for name, text in found.items()]))
        return
    for name, text in found.items():
        console.show(f"{name:<{max(map(len, found))}}  {text}")


@click.command()
@recipe_arguments
@json_option
def show(words: tuple[str, ...], config: str | None, as_json: bool) -> None:
    """Print a recipe with every key resolved."""
    from trainer.recipe import text
    from trainer.recipe.load import load_recipe

    values = load_recipe(*recipe_and_overrides(words, config)).model_dump(mode="json")
    console.show(json.dumps(values) if as_json else text.dump(values).rstrip())


_STARTER = """\
# What is left out comes from {parent}. `trainer show {file}` prints every key.
# `trainer check` looks for faults, `trainer preview` shows what is trained, and `trainer train` trains.
{extends}
# model.name is a Hub id or a folder. data.train is a file, folder, glob or Hub id: put yours there, and either
# name held-out data as data.eval or set data.eval_fraction.
{values}"""


@click.command()
@click.option("--from", "parent", default="quickstart", metavar="RECIPE", help="The recipe to start from.")
@click.argument("file", type=click.Path(path_type=Path))
def init(parent: str, file: Path) -> None:
    """Write a recipe of your own to FILE."""
    from trainer.recipe import text
    from trainer.recipe.load import load_recipe
    from trainer.storage import outputs

    recipe = load_recipe(parent)
    shown = {
        "model": {"name"},
        "adapter": {"type", "rank", "targets"},
        "data": {"train", "eval_fraction", "max_length"},
        "training": {"epochs", "batch_size", "learning_rate"},
    }
    extends = parent if parent in built_in_recipes() else str(Path(parent).expanduser().absolute())
    values: dict[str, Any] = {"name": file.stem} | recipe.model_dump(mode="json", include=shown)
    if recipe.training.batch_size_per_rank or recipe.training.batch_tokens or recipe.training.batch_tokens_per_rank:
        del values["training"]["batch_size"]
    if recipe.output.dir != f"runs/{recipe.name}":
        values["output"] = {"dir": f"runs/{file.stem}"}
    starter = _STARTER.format(
        parent=parent, file=file, extends=text.dump({"extends": extends}), values=text.dump(values)
    )
    outputs.create(file, starter, "FILE")
    say(f"Wrote {file}. Point data.train at your data, then: trainer check {file}")
