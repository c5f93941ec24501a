"""What several commands share."""

import os
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from trainer import environment, errors
from trainer.console import show
from trainer.errors import UnfitError

if TYPE_CHECKING:
    from trainer.recipe.schema import Recipe

F = TypeVar("F", bound=Callable[..., Any])

smoke_option = click.option("--smoke", is_flag=True, help="Use a random-weight miniature and bundled data, on the CPU.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on standard output.")


def unexpected(error: Exception) -> tuple[int, str]:
    """Return the exit code and the message for an error that nothing has explained: a disk's, or else a bug."""
    from trainer.storage import files

    if files.is_unwritable(error):
        return errors.UNFIT, files.unwritable_message(error)
    return errors.FAILED, "".join(traceback.format_exception(error)).rstrip()


def set_library_defaults() -> None:
    """Turn off the libraries' telemetry and chatter. The user's own settings win."""
    os.environ.update(environment.missing_defaults())


def recipe_arguments(command: F) -> F:
    command = click.option("--config", metavar="FILE", help="The recipe, in place of RECIPE.")(command)
    return click.argument("words", nargs=-1, metavar="RECIPE [KEY=VALUE]...")(command)


def recipe_and_overrides(words: tuple[str, ...], config: str | None) -> tuple[str, tuple[str, ...]]:
    if config is None and (not words or ("=" in words[0] and not os.path.isfile(words[0]))):  # noqa: PTH113
        raise UnfitError(
            "Name a recipe first, like `quickstart` or a YAML file. `trainer recipes` lists the built-in ones."
        )
    return (words[0], words[1:]) if config is None else (config, words)


def load(words: tuple[str, ...], config: str | None, smoke: bool = False) -> "Recipe":
    """Load the recipe of a command that runs it. This imports its plug-ins."""
    name, overrides = recipe_and_overrides(words, config)
    from trainer.workflows.recipes import runnable_recipe

    if smoke:
        use_cpu_only()
    return runnable_recipe(name, overrides, smoke)


def use_cpu_only() -> None:
    os.environ.update(environment.CPU_ONLY)


def echo_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print rows in columns, with those in `right` aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        show("  ".join(cells).rstrip())
