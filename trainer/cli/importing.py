"""The command that writes another trainer's config as a recipe."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainer.console import quietly, say, show
from trainer.errors import UnfitError

if TYPE_CHECKING:
    from trainer.recipe.schema import Recipe


def _worth_writing(recipe: "Recipe") -> dict[str, Any]:
    """Return the keys that differ from their defaults, and those that a reader looks for in any recipe."""
    values = recipe.model_dump(mode="json", exclude_defaults=True)
    adapter = {"type"} if recipe.adapter.type == "none" else {"type", "rank", "alpha"}
    main = {"adapter": adapter, "data": {"max_length"}, "training": {"epochs", "learning_rate", "schedule"}}
    for section, keys in main.items():
        whole = getattr(recipe, section).model_dump(mode="json")
        given = {key: whole[key] for key in keys} | values.get(section, {})
        values[section] = {key: given[key] for key in whole if key in given}
    return {section: values[section] for section in type(recipe).model_fields if section in values}


@click.command("import")
@click.argument("file")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--output", type=click.Path(path_type=Path), help="The recipe's file.  [default: standard output]")
def import_(file: str, overrides: tuple[str, ...], output: Path | None) -> None:
    """Write an Axolotl or LLaMA-Factory config as a recipe, with comments on what differs."""
    from trainer.recipe import text
    from trainer.recipe.load import build, layers_of
    from trainer.storage import outputs

    with quietly():  # the notes become comments
        files, top = layers_of(file, overrides)
    if (config := files[-1].imported) is None:
        raise UnfitError(
            f"{file} is a config neither of Axolotl (with base_model and datasets) nor of LLaMA-Factory (with "
            f"model_name_or_path).\nTo see a recipe with every key resolved: trainer show {file}"
        )
    values = _worth_writing(build([*files, *top]))
    comments = [
        f"# {line}\n"
        for note in [f"From {Path(file).name}, a config of {config.trainer}.", *config.notes()]
        for line in textwrap.wrap(" ".join(note.splitlines()), 118, subsequent_indent="    ", break_on_hyphens=False)
    ]
    recipe = "".join(comments) + text.dump(values)
    if output is None:
        show(recipe, end="", raw=True)
        return
    outputs.create(output, recipe, "--output")
    say("\n".join([*config.notes(), f"Wrote {output}. Next: trainer check {output}"]))
