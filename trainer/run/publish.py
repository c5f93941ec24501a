"""Upload to the Hub."""

from pathlib import Path

from trainer.recipe.schema import Recipe


def before_start(recipe: Recipe, run: Path, restart: bool) -> None:
    """Called by the leading process before the manifest is read. With `restart`, nothing is to be fetched."""


class Publisher:
    """Lives in the first rank. `finish(True)` comes after final/, the report and the status "finished" are written."""

    def __init__(self, run: Path, recipe: Recipe) -> None: ...

    def checkpoint(self, step: int) -> None: ...

    def finish(self, finished: bool) -> None: ...
