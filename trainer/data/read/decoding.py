"""Open a data file as text, and name what cannot be decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainer.errors import UnfitError
from trainer.storage import text

_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive. Save it as .xlsx or CSV, or unpack it",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@contextmanager
def open_data(path: Path, name: str, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """Open a data file as text, or refuse one that is something else."""
    with text.open_bytes(path) as raw:
        start = raw.read(32)
    for marks, what in _NOT_TEXT.items():
        if start.startswith(marks):
            raise UnfitError(f"{name}: this is {what}.")
    with text.open_text(path, encoding, newline) as file:
        if file.read(8).count("\0") > 2:  # which is valid UTF-8, and would be trained
            raise UnfitError(f"{name}:1: {undecodable(file, 'utf-16-le')}.")
        file.seek(0)
        yield file


def undecodable(file: IO[str], example: str = "cp1252") -> str:
    """Say that a line of this file is not in the encoding in which it is read, and what to do."""
    encoding = getattr(file, "encoding", "utf-8").upper().removesuffix("-SIG")
    return (
        f"the line holds bytes that are not {encoding} text. Save the file as UTF-8, or name its encoding, like "
        f"data.encoding={example}"
    )
