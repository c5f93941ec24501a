"""Read the rows of one file, each with its line, with no value changed on the way."""

import csv
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from trainer.data import decoding
from trainer.data.strict_json import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE
from trainer.errors import RowError, UnfitError

Row = tuple[int, str | dict[str, Any] | RowError]
"""A line (for Parquet and Arrow, a row number from 1), and JSON text, a row's values, or what is wrong with it."""

FORMATS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}


@dataclass(frozen=True)
class ReadOptions:
    text_unit: str = "line"
    is_known_column: Callable[[str], bool] = lambda name: False
    note: Callable[[str], None] = lambda text: None


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix)


def read_rows(path: Path, name: str, options: ReadOptions) -> Iterator[Row]:
    """`name` is how the file is shown, and its ending gives the format."""
    kind = format_of(name)
    try:
        if kind in ("parquet", "arrow"):
            yield from _columnar_rows(path, name, kind)
            return
        text = decoding.detect(path, name)
        if not text.encoding.startswith("utf-8"):
            options.note(f"{name} is read as {'Windows-1252' if text.encoding == 'cp1252' else text.encoding.upper()}")
        keep_newlines = kind == "table" and text.has_bare_newlines
        with decoding.open_text(path, text.encoding, newline="" if keep_newlines else None) as file:
            if kind == "json":
                yield from _json_rows(file, name)
            elif kind == "table":
                yield from _table_rows(file, name, options)
            else:
                yield from _text_rows(file, options.text_unit)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UnfitError(f"{name}: the file cannot be read to its end ({error}). Copy or save it again.") from error


def _lines(file: IO[str]) -> Iterator[tuple[int, str | RowError]]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_ROW_CHARACTERS or line.endswith("\n"):
            yield number, line.removesuffix("\n")
            continue
        yield number, RowError(TOO_LARGE)
        while line and not line.endswith("\n"):
            line = file.readline(1 << 20)


def _json_rows(file: IO[str], name: str) -> Iterator[Row]:
    """The content tells JSON Lines from an array or an object, whatever the file's ending."""
    head = [line.strip() for line in file.read(1 << 20).split("\n") if line.strip()]
    file.seek(0)
    opens_array = bool(head) and re.match(r"\[\s*($|\{|\]$)", head[0]) is not None
    spans_lines = len(head) > 1 and head[0].startswith("{") and not head[0].endswith("}") and head[1][0] != "{"
    if opens_array or spans_lines or (len(head) > 1 and head[0].startswith("{") and head[0].endswith("[")):
        yield from _json_values(file, name)
        return
    for number, line in _lines(file):
        # Files that were joined with `cat` have a byte order mark in mid-file.
        if isinstance(line, RowError) or (line := line.lstrip("\ufeff").strip(" \t")).strip():
            yield number, line


_BLANK = re.compile(r"[ \t\r\n]*")


def _json_values(file: IO[str], name: str) -> Iterator[Row]:
    """The items of an array, or objects one after another, holding little more than one in memory."""
    decoder, buffer, at, line = json.JSONDecoder(), "", 0, 1

    def move(to: int) -> None:
        nonlocal at, line
        line, at = line + buffer.count("\n", at, to), to

    def read_more() -> bool:
        nonlocal buffer, at
        block = file.read(max(1 << 16, len(buffer) - at))
        buffer, at = buffer[at:] + block, 0
        return bool(block)

    def peek() -> str:
        while True:
            move(_BLANK.match(buffer, at).end())  # type: ignore[union-attr]
            if at < len(buffer) or not read_more():
                return buffer[at : at + 1]

    def broken(cause: str, further: int = 0) -> UnfitError:
        return UnfitError(f"{name}:{line + further}: {cause}.\nMend the file; rows after this cannot be told apart.")

    def value() -> Row:
        peek()
        while True:
            try:
                end = decoder.raw_decode(buffer, at)[1]
                break
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(buffer) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(buffer) - at > MAX_ROW_CHARACTERS:
                    raise broken(TOO_LARGE) from error
                further = buffer.count("\n", at, error.pos)
                if not cut_off or not read_more():
                    raise broken(f"this is not valid JSON ({error.msg.removesuffix(' at')})", further) from error
            except (RecursionError, ValueError) as error:
                raise broken(TOO_DEEP if isinstance(error, RecursionError) else str(error)) from error
        row: Row = (line, buffer[at:end] if end - at <= MAX_ROW_CHARACTERS else RowError(TOO_LARGE))
        move(end)
        return row

    while opening := peek():
        if opening != "[":
            yield value()
            continue
        move(at + 1)
        while peek() != "]":
            yield value()
            if peek() == ",":
                move(at + 1)
            elif peek() != "]":
                raise broken("a comma or ] is missing" if peek() else "the file ends before its array does")
        move(at + 1)


def _text_rows(file: IO[str], unit: str) -> Iterator[Row]:
    held: list[str] = []
    first = size = 0

    def document() -> Row:
        return first, {"text": "\n".join(held).rstrip("\n")} if size <= MAX_ROW_CHARACTERS else RowError(TOO_LARGE)

    for number, line in _lines(file):
        blank = isinstance(line, str) and not line.strip()
        if not blank or (first and unit == "file"):
            first = first or number
            size += len(line) + 1 if isinstance(line, str) else MAX_ROW_CHARACTERS + 1
            if isinstance(line, str) and size <= MAX_ROW_CHARACTERS:
                held.append(line)
        if first and (unit == "line" or (blank and unit == "paragraph")):
            yield document()
            held, first, size = [], 0, 0
    if first:
        yield document()


_HEADER_WITHIN_ROWS = 20


def _find_header(file: IO[str], name: str, options: ReadOptions) -> tuple[str, int]:
    """The delimiter and the header's row: those under which most columns are known, else most cells are filled."""
    head = file.read(1 << 16).splitlines(keepends=True)
    file.seek(0)
    delimiters = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    scored = []
    for delimiter in delimiters:
        for index, cells in enumerate(islice(csv.reader(head, delimiter=delimiter), _HEADER_WITHIN_ROWS)):
            known = sum(map(options.is_known_column, cells))
            names = sum(0 < len(cell.strip()) <= 40 for cell in cells)
            scored.append((min(known, 2), names if not known else 0, -index, known, len(cells), delimiter))
    best = max(scored, key=lambda score: score[:5], default=(0, 0, 0, 0, 0, ","))
    return best[5], -best[2]


def _table_rows(file: IO[str], name: str, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiter, header_row = _find_header(file, name, options)
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    line = 1
    try:
        above = list(islice(reader, header_row))
        if any(cell.strip() for cells in above for cell in cells):
            options.note(f"{name}: the header is on line {reader.line_num + 1}; what stands above it is not data")
        header = [cell.strip() for cell in next(reader, [])]
        if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
            raise UnfitError(f'{name}:{reader.line_num}: the header names "{repeated[0]}" twice. Rename one column.')
        width = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
        line = reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                    cause = f"the row has {len(cells)} cells and the header {width}"
                    yield line, RowError(f"{cause}; a value that holds {delimiter!r} or a line break needs quotes")
                else:
                    yield line, {column: cell for column, cell in zip(header, cells, strict=False) if column}
            line = reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "field limit" in str(error) else f"a quote is left open or stands in mid-value ({error})"
        raise UnfitError(f'{name}:{line}: {cause}.\nQuote the whole value, and write each " in it as "".') from error


def _columnar_rows(path: Path, name: str, kind: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "parquet":
            batches = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20).iter_batches(64, use_threads=False)
        else:
            source = pyarrow.OSFile(str(path))
            if source.read_at(6, 0) == b"ARROW1":
                whole = pyarrow.ipc.open_file(source)
                batches = map(whole.get_batch, range(whole.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(source)
        slices = (batch.slice(start, 64) for batch in batches for start in range(0, len(batch), 64))
        rows = (row for part in slices for row in part.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            yield number, {column: _without_null_fields(value) for column, value in row.items()}
    except (pyarrow.ArrowException, KeyError) as error:
        raise UnfitError(f"{name}: this is not a whole {kind.title()} file ({error}).") from error


def _without_null_fields(value: Any) -> Any:
    """Arrow gives every struct of a column the fields of all of them; those that a row never had are null."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_null_fields(item) for item in value]
    return value
