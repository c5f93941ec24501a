"""Read the rows of one file, each with its line, with no value changed on the way."""

import lzma
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from backports.zstd import ZstdError
from isal.igzip_lib import IsalError

from trainer.data.read import strict_json
from trainer.data.read.columnar import columnar_rows
from trainer.data.read.decoding import open_data
from trainer.data.read.json_rows import json_rows
from trainer.data.read.limits import require_modest_text
from trainer.data.read.lines import numbered_lines
from trainer.data.read.sheets import sheet_rows
from trainer.data.read.strict_json import MAX_ROW_CHARACTERS, TOO_LARGE
from trainer.data.read.tables import table_rows
from trainer.errors import RowError, UnfitError
from trainer.storage.text import COMPRESSIONS

Row = tuple[int, str | dict[str, Any] | RowError]
"""A line (for Parquet and Arrow, a row number from 1), and JSON text, a row's values, or what is wrong with it."""

FORMATS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson", ".traj"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "sheet",
}


@dataclass(frozen=True)
class ReadOptions:
    text_unit: str = "line"
    is_known_column: Callable[[str], bool] = lambda name: False
    note: Callable[[str], None] = lambda text: None
    is_turn: Callable[[Any], bool] = lambda item: False  # whether a list of such items is one conversation
    encoding: str = "utf-8"  # of a text file without a byte-order mark


def parsed(row: str | dict[str, Any] | RowError) -> Any:
    """Return the values of a row as a reader gave it, or raise RowError."""
    if isinstance(row, RowError):
        raise row
    return strict_json.loads(row) if isinstance(row, str) else row


def uncompressed(name: str) -> str:
    """Return a file's name without the ending of its compression."""
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSIONS) else name


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(uncompressed(name).lower()).suffix)


def read_rows(path: Path, name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield a file's rows. `name` is how the file is shown, and its ending gives the format."""
    kind = format_of(name)
    try:
        if kind in ("parquet", "arrow"):
            yield from columnar_rows(path, name, kind)
        elif kind == "sheet":
            yield from sheet_rows(path, name, options.is_known_column, options.note)
        else:
            yield from _rows_of_text(path, name, kind, options)
    except (OSError, EOFError, UnicodeError, IsalError, ZstdError, lzma.LZMAError) as error:  # type: ignore[misc]
        raise UnfitError(f"{name}: the file cannot be read to its end ({error}). Copy or save it again.") from error


def _rows_of_text(path: Path, name: str, kind: str | None, options: ReadOptions) -> Iterator[Row]:
    require_modest_text(path, name)
    with open_data(path, name, options.encoding, newline="" if kind == "table" else None) as file:
        if kind == "json":
            yield from json_rows(file, name, options.is_turn)
        elif kind == "table":
            yield from table_rows(file, name, options.is_known_column, options.note)
        else:
            yield from _text_rows(file, name, options.text_unit)


def _text_rows(file: IO[str], name: str, unit: str) -> Iterator[Row]:
    """Yield a document for each line or paragraph, or for the whole file. A bad line spoils its document."""
    held: list[str] = []
    first = size = 0
    fault: Row | None = None

    def document() -> Row:
        return fault or (first, {"text": "\n".join(held).rstrip("\n")})

    for number, line in numbered_lines(file, name):
        blank = isinstance(line, str) and not line.strip()
        if not blank or (first and unit == "file"):
            first = first or number
            if isinstance(line, RowError):
                fault = fault or (number, line)
            elif (size := size + len(line) + 1) > MAX_ROW_CHARACTERS:
                fault = fault or (first, RowError(TOO_LARGE))
            else:
                held.append(line)
        if first and (unit == "line" or (blank and unit == "paragraph")):
            yield document()
            held, first, size, fault = [], 0, 0, None
    if first:
        yield document()
