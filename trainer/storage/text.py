"""Open a file as text: xopen undoes its compression, and its byte-order mark or a given encoding decodes it."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainer.errors import UnfitError

COMPRESSIONS = (".gz", ".zst", ".xz", ".bz2")
UNDECODED = "\udcff"  # stands for bytes that the encoding lacks, so that their line can be named; no text holds it
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # which begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
codecs.register_error("trainer.undecoded", lambda error: (UNDECODED, error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that may be compressed. xopen is given no name, so that it goes by the content."""
    from xopen import xopen

    with (
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as raw,
        xopen(raw, "rb", threads=0) as file,
    ):
        yield file


def _as_text(file: IO[bytes], encoding: str, newline: str | None) -> IO[str]:
    start = file.read(4)
    file.seek(0)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    return io.TextIOWrapper(file, marked or encoding, "trainer.undecoded", newline)


@contextmanager
def open_text(path: Path, encoding: str = "utf-8", newline: str | None = None) -> Iterator[IO[str]]:
    """Open a file as text. `encoding` holds where it has no byte-order mark. Callers look for `UNDECODED`."""
    with open_bytes(path) as file:
        yield _as_text(file, encoding, newline)


def read_text(path: Path) -> str:
    """Return the whole of a recipe, a template or another small file, which must be Unicode."""
    try:
        text = _as_text(io.BytesIO(path.read_bytes()), "utf-8", "").read()
    except OSError as error:
        raise UnfitError(f"{path}: {error.strerror or error}.") from error
    if faults := [text.index(character) for character in (UNDECODED, "\0") if character in text]:
        line = text.count("\n", 0, min(faults)) + 1
        raise UnfitError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text
