"""Read CSV and TSV as spreadsheets, scripts and people write them. Every value stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any

from trainer.data.read.decoding import undecodable
from trainer.data.read.strict_json import MAX_ROW_CHARACTERS, TOO_LARGE
from trainer.errors import RowError, UnfitError
from trainer.storage.text import UNDECODED

HEADER_WITHIN_ROWS = 20
_SAMPLE_CHARACTERS = 1 << 16

Cells = list[str]


def table_rows(
    file: IO[str], name: str, is_known_column: Callable[[str], bool], note: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str] | RowError]]:
    """Yield each row's first line and its values by column, or what is wrong with it."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = file.read(_SAMPLE_CHARACTERS)
    sample = io.StringIO(head, newline="").readlines()
    file.seek(0)
    if "\n" not in head.replace("\r\n", "") and isinstance(file, io.TextIOWrapper):
        file.reconfigure(newline=None)  # the file was converted to CRLF as a whole, inside its values too
    delimiter, header_row = _delimiter_and_header(sample, ".tsv" in name.lower(), is_known_column)
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if _is_spaced(sample, delimiter, header_row):
        dialect["skipinitialspace"] = True
        note(f"{name}: the space after each {delimiter!r} is not read as part of the value")
    if delimiter == "\t" and _quotes_are_text(file, header_row):
        dialect["quoting"] = csv.QUOTE_NONE
        note(f"{name}: its quotes do not enclose cells, so all are kept as text")
    file.seek(0)
    advice = f"a value that holds {delimiter!r} or a line break needs quotes"
    for line, cells in islice(_records(file, name, dialect, note), header_row, header_row + 1):
        if UNDECODED in "".join(cells):
            raise UnfitError(f"{name}:{line}: {undecodable(file)}.")
    file.seek(0)
    for line, row in under_header(_records(file, name, dialect, note), header_row, name, note, advice):
        is_garbled = isinstance(row, dict) and UNDECODED in "".join(row.values())
        yield line, RowError(undecodable(file)) if is_garbled else row


def under_header(
    records: Iterable[tuple[int, Cells]], header_row: int, name: str, note: Callable[[str], None], advice: str
) -> Iterator[tuple[int, dict[str, str] | RowError]]:
    """Yield the records after the header, with its names for their cells. `advice` is for a row of another width."""
    header: Cells = []
    width, repeated = 0, 0
    for index, (line, cells) in enumerate(records):
        if not "".join(cells).strip():
            continue
        if index < header_row:
            note(f"{name}: what stands above the header is not read as data")
        elif index == header_row:
            header = [cell.strip() for cell in cells]
            if twice := [cell for cell, count in Counter(header).items() if cell and count > 1]:
                raise UnfitError(f'{name}:{line}: the header names "{twice[0]}" twice. Rename one column.')
            width = max(at + 1 for at, cell in enumerate(header) if cell)
        elif width > 1 and len(cells) == len(header) and [cell.strip().lstrip("\ufeff") for cell in cells] == header:
            repeated = repeated or line
        elif cells[0].strip() == "```" and len(cells) < width:
            yield line, RowError("the table is between ``` lines, as in a chat or a README; remove both")
        elif len(cells) < width or _filled(cells[width:]):
            count = f"{len(cells)} {'cell' if len(cells) == 1 else 'cells'}"
            yield line, RowError(f"the row has {count} and the header {width}; {advice}")
        else:
            yield line, {column: cell for column, cell in zip(header, cells, strict=False) if column}
    if repeated:
        note(f"{name}: the header is repeated (first on line {repeated}), and is not read as data")


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_of(rows: Iterable[Cells], is_known_column: Callable[[str], bool]) -> tuple[int, int, int]:
    """Return the header's row, and how many of its cells are known columns and how many are filled.

    It is the first row that names a known column, or else the first of the widest. Only a title can stand above it:
    rows that are narrower, or that an empty row sets apart. So no data row can take its place.
    """
    found, widest = (0, 0, 0), 0
    for index, cells in enumerate(islice(rows, HEADER_WITHIN_ROWS)):
        filled = _filled(cells)
        if filled > widest and (known := sum(map(is_known_column, cells))):
            return index, known, filled
        if filled > found[2]:
            found = (index, 0, filled)
        widest = max(widest, filled) if filled else 0
    return found


def _delimiter_and_header(sample: list[str], is_tsv: bool, is_known_column: Callable[[str], bool]) -> tuple[str, int]:
    """Return the delimiter that gives the earliest header with a known column, or else the widest, and its row."""
    headers = {
        delimiter: header_of(csv.reader(sample, delimiter=delimiter, skipinitialspace=True), is_known_column)
        for delimiter in ("\t,;|" if is_tsv else ",;\t|")
    }
    ranks = {
        delimiter: (bool(known), filled > 1 or bool(known), -row, known, filled)
        for delimiter, (row, known, filled) in headers.items()
    }
    best = max(ranks, key=ranks.__getitem__)
    return best, headers[best][0]


def _is_spaced(sample: list[str], delimiter: str, header_row: int) -> bool:
    """Whether the header and every row put a space after the delimiter, as people who type a table do."""
    seen = [line for line in sample[header_row:] if line.strip()]
    if not seen or not re.fullmatch(rf"[^{delimiter}]*(?:[{delimiter}] [^{delimiter}]*)+", seen[0]):
        return False
    unquoted = re.sub(r'"[^"]*("|$)', "", "".join(seen))
    return re.search(rf"[{delimiter}][^\s{delimiter}]", unquoted) is None


def _quotes_are_text(file: IO[str], header_row: int) -> bool:
    """TSV is often written with no quoting at all. Then its lines are equally wide, and it breaks CSV's rules."""
    file.seek(0)
    tabs = {line.count("\t") for line in islice(_lines(file), header_row, None) if line.strip()}
    if len(tabs) > 1:
        return False
    file.seek(0)
    try:
        reader = csv.reader(_lines(file), delimiter="\t", strict=True)
        return sum(1 for _ in reader) != reader.line_num and tabs != {0}
    except csv.Error:
        return True


def _lines(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_ROW_CHARACTERS + 3), "")


def _records(
    file: IO[str], name: str, dialect: dict[str, Any], note: Callable[[str], None]
) -> Iterator[tuple[int, Cells]]:
    """Yield each record's first line and its cells."""
    line, held, size, mended = 1, [], 0, False

    def lines() -> Iterator[str]:
        nonlocal size
        for text in _lines(file):
            held.append(text)
            if (size := size + len(text)) > MAX_ROW_CHARACTERS + 2:
                raise UnfitError(f"{name}:{line}: {TOO_LARGE}, or a quote is left open.\nMend or remove the row.")
            yield text

    reader = csv.reader(lines(), strict=True, **dialect)
    while True:
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _with_inner_quotes(held[0], dialect["delimiter"]) if len(held) == 1 else None
            if cells is None:
                raise UnfitError(
                    f"{name}:{line}: a quote is left open, or stands in mid-value.\n"
                    'Quote the whole value, and write each " in it as "".'
                ) from error
            if not mended:
                note(f"{name}: quotes that are not doubled inside a value (first on line {line}) are kept as text")
            mended = True
            yield line, cells
        line, size = line + len(held), 0
        held.clear()


def _with_inner_quotes(line: str, delimiter: str) -> list[str] | None:
    """The cells of a line like `"say "hi" now",ok`, where only a quote before the delimiter closes a value."""
    cell = re.compile(rf'"((?:[^"]|""|"(?![{delimiter}]|$))*+)"(?=[{delimiter}]|$)|(?!")([^{delimiter}]*)')
    line, cells, at = line.rstrip("\r\n"), [], 0
    while at <= len(line):
        found = cell.match(line, at)
        if found is None or (found[1] or "").count('"') % 2:
            return None
        cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
        at = found.end() + 1
    return cells
