"""Read one sheet of an Excel workbook as a table. Every value becomes text, as in CSV."""

import warnings
from collections.abc import Callable, Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from trainer.data.read.limits import require_few_bytes
from trainer.data.read.tables import Cells, header_of, under_header
from trainer.errors import RowError, UnfitError

_MAX_ROWS = 1_048_576  # as in Excel
_MAX_CELLS = 20_000_000  # up to the last cell of each row, the empty ones too
_ERROR = "\0"  # starts the text of a cell that shows an error, such as #N/A; a workbook cannot hold this character


def sheet_rows(
    path: Path, name: str, is_known_column: Callable[[str], bool], note: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str] | RowError]]:
    """Yield the rows of the first visible sheet whose header names a known column."""
    import openpyxl

    def texts(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # some programs record wrong ones, and openpyxl would stop there
        return _texts(sheet.iter_rows(), name, lambda text: note(f"{name}: {text}"))

    try:
        with path.open("rb") as file:
            with ZipFile(file) as archive:
                require_few_bytes(sum(member.file_size for member in archive.infolist()), path, name)
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which play no part here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            headers = {sheet: header_of(texts(sheet), is_known_column) for sheet in book.worksheets}
            sheet = max(headers, key=lambda s: (s.sheet_state == "visible", headers[s][1] > 0, headers[s][2] > 0))
            if others := [other.title for other in headers if other is not sheet and headers[other][2]]:
                note(f'{name}: the sheet "{sheet.title}" is read, and not {", ".join(others)}')
            records = enumerate(_padded(texts(sheet), headers[sheet][0], name), 1)
            for line, row in under_header(records, headers[sheet][0], name, note, "give each column a name"):
                errors = [(key, cell) for key, cell in row.items() if cell[:1] == _ERROR] if type(row) is dict else []
                yield line, RowError(f'"{errors[0][0]}" shows the error {errors[0][1][1:]}') if errors else row
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise UnfitError(f"{name}: this is not a whole .xlsx workbook ({error}). Save it again, or as CSV.") from error


def _too_many_cells(name: str) -> UnfitError:
    return UnfitError(
        f"{name}: the sheet spans more than the limit of {_MAX_CELLS:,} cells.\n"
        "Delete the columns to the right of the data, or save it as CSV."
    )


def _texts(rows: Iterator[tuple[Any, ...]], name: str, note: Callable[[str], None]) -> Iterator[Cells]:
    """Yield the text of each row's cells, up to the last that has a value. A cell may hold a format alone."""
    cells = 0
    for number, row in enumerate(rows, 1):
        cells += len(row)
        if cells > _MAX_CELLS:
            raise _too_many_cells(name)
        if number > _MAX_ROWS:
            raise UnfitError(
                f"{name}: the sheet has a row beyond the limit of {_MAX_ROWS:,}. Save it again, or as CSV."
            )
        filled = [(column, cell) for column, cell in enumerate(row) if cell.value is not None]
        texts = [""] * (filled[-1][0] + 1 if filled else 0)
        for column, cell in filled:
            texts[column] = _text(cell, note)
        yield texts


def _padded(rows: Iterator[Cells], header_row: int, name: str) -> Iterator[Cells]:
    """Give each row with a value the header's width, since a workbook does not store the empty cells at a row's end."""
    width = padding = 0
    for index, cells in enumerate(rows):
        if index == header_row:
            width = len(cells)
        if cells and len(cells) < width:
            padding += width - len(cells)
            if padding > _MAX_CELLS:
                raise _too_many_cells(name)
            cells += [""] * (width - len(cells))
        yield cells


def _text(cell: Any, note: Callable[[str], None]) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return f"{_ERROR}{value}"
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if cell.number_format not in ("General", "0", "@"):
        note("numbers and dates are read without their cell's format (0.5 for 50%, and dates as 2024-01-31)")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return f"{value:.15g}" if isinstance(value, float) else str(value)
