"""One HTML file about one run or several."""

from pathlib import Path


def write_after_run(run: Path) -> None:
    """Called on the first rank once a run has finished and its manifest says so. Never raises."""
