"""The command that prints a run's logs."""

from collections.abc import Iterable

import click

from trainer.console import show


def print_lines(lines: Iterable[bytes]) -> None:
    for line in lines:
        show(line.decode(errors="replace"))


@click.command()
@click.argument("run")
@click.option("--node", type=click.IntRange(min=0), help="Only this node's.  [default: all]")
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the last N logs.")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Only the last N lines of each.")
def logs(run: str, node: int | None, last: int | None, tail: int | None) -> None:
    """Print what each start of RUN has printed. RUN may also be its output.remote."""
    from trainer.run.logs import saved_lines

    print_lines(saved_lines(run, node, last, tail))
