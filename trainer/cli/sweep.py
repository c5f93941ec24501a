"""The command that trains a grid of runs."""

import shlex

import click

from trainer.cli.common import (
    echo_table,
    json_option,
    recipe_and_overrides,
    recipe_arguments,
    smoke_option,
    use_cpu_only,
)
from trainer.cli.train import nproc_option
from trainer.console import say, show, started_by_launcher
from trainer.errors import TrainerError, UnfitError


@click.command()
@recipe_arguments
@click.option("--over", multiple=True, required=True, metavar="KEY=[A,B]", help="A key and its values. Repeat it.")
@smoke_option
@nproc_option
@json_option
def sweep(
    words: tuple[str, ...], config: str | None, over: tuple[str, ...], smoke: bool, nproc: int | None, as_json: bool
) -> None:
    """Train every combination of some values, and rank the runs. The same command again resumes."""
    if started_by_launcher():
        raise UnfitError("`trainer sweep` starts its own ranks. Run it without a launcher, with --nproc.")
    name, overrides = recipe_and_overrides(words, config)
    if smoke:
        use_cpu_only()
    from trainer.workflows.sweep import sweep

    done = sweep(name, overrides, over, nproc, smoke)
    if as_json:
        show(done.model_dump_json())
    else:
        echo_table(done.table(), right=(0, 1, 2))
    if done.report is not None:
        say(f"Report: {shlex.quote(str(done.report))}")
    if failed := sum(entry.error is not None for entry in done.runs):
        raise TrainerError(f"{failed} of {len(done.runs)} runs failed. The same command tries them again.")
