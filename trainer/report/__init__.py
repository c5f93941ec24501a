"""One HTML file about one run or several."""

from collections.abc import Sequence
from pathlib import Path

from trainer.console import warn
from trainer.errors import UnfitError
from trainer.storage import outputs
from trainer.storage.files import write_whole


def write_report(runs: Sequence[Path], output: Path) -> None:
    from trainer.report.record import read_records

    records = read_records(runs)
    if output.suffix.lower() not in (".html", ".htm"):
        raise UnfitError(f"--output: {output} does not end in .html. Name a file like report.html.")
    outputs.require_replaceable(output, "--output", is_ours=is_report)
    from trainer.report.page import page  # matplotlib is slow to import

    html = page(records)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_whole(output, html)
    except OSError as error:
        raise UnfitError(f"{output} cannot be written ({error.strerror}). Name another with --output.") from error


def is_report(path: Path) -> bool:
    """Recognize a report by its title. It needs no receipt, and so can travel with its run."""
    with path.open("rb") as file:
        return b": training report</title>\n<style>" in file.read(1 << 20)


def write_after_run(run: Path) -> None:
    """Called on the first rank once a run has finished and its manifest says so. Never raises."""
    try:
        write_report([run], run / "report.html")
    except Exception as error:  # the result is whole, whatever becomes of its report
        warn(f"the report was not written ({error}). `trainer report {run}` tries again.")
