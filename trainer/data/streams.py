"""Stream the rows of a source's files, within its slice and its `max_examples`."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import Any

from trainer.data.formats.logs.conversations import LogRow
from trainer.data.formats.logs.rows import LogReader, Rows, log_of
from trainer.data.formats.normalize import is_known_column
from trainer.data.formats.row import Shaping
from trainer.data.formats.turn_lists import is_part_of_a_conversation
from trainer.data.read.readers import ReadOptions, Row, read_rows
from trainer.data.read.readers import parsed as parsed
from trainer.data.secrets import PLACEHOLDER, Masker, holds_secret
from trainer.data.sources import DataFile, Found
from trainer.data.transform import row_transform
from trainer.errors import RowError
from trainer.recipe.schema import Source
from trainer.recipe.splits import parse_split

_ANY_COUNT = 2**62


def source_rows(
    files: Sequence[DataFile], source: Source, text_unit: str, note: Callable[[int, str], None]
) -> Iterator[tuple[int, Row]]:
    """Yield each row with the index of its file. `note` takes that index and a remark on the file.

    The rows of an agent's log are its conversations.
    """
    is_known = partial(is_known_column, columns=source.column_names, shaping=Shaping.of(source))

    def rows_of(indexes: Iterable[int]) -> Rows:
        for index in indexes:
            file, row = files[index], None
            encoding = source.encoding_of(file.name)
            options = ReadOptions(text_unit, is_known, partial(note, index), is_part_of_a_conversation, encoding)
            for row in read_rows(file.path, file.name, options):
                yield index, row
            if row is None:
                note(index, f"{file.name} holds no rows")

    def every(logs: LogReader) -> Rows:
        for _, indexes in groupby(range(len(files)), lambda index: log_of(files[index].name)):
            yield from logs.rows(rows_of(indexes))

    part = parse_split(source.split or "train")
    start, stop = part.rows(sum(1 for _ in every(LogReader(source, Masker()))) if part.needs_count else _ANY_COUNT)
    masker = Masker()
    logs = LogReader(source, masker)
    rows: Rows = islice(every(logs), start, min(stop, start + (source.max_examples or _ANY_COUNT)))
    if source.transform:
        rows = _transformed(rows, source.transform)
    if source.secrets == "mask":
        rows = _masked(rows, masker)
    try:
        yield from rows
    finally:  # also where the caller stops early
        for text in logs.notes():
            note(0, text)
        if masker.count:
            note(0, f"credentials replaced by {PLACEHOLDER}: {masker.count:,} (see data.secrets)")


def _masked(rows: Rows, masker: Masker) -> Rows:
    for index, (line, row) in rows:
        with suppress(RowError):  # which whoever reads the row will meet again
            values = parsed(row)
            if isinstance(values, dict | list) and not isinstance(values, LogRow):
                masker.mask([values])
                row = values if isinstance(values, dict) else json.dumps(values)
        yield index, (line, row)


def rows_with_secrets(found: Found, text_unit: str) -> Iterator[str]:
    """Yield the `file:line` of each row whose credentials `data.secrets: auto` leaves in place."""
    if found.source.secrets != "auto":
        return
    for index, (line, row) in source_rows(found.files, found.source, text_unit, lambda index, text: None):
        with suppress(RowError):
            if not isinstance(row, LogRow) and holds_secret(parsed(row)):
                yield f"{found.files[index].name}:{line}"


def _transformed(rows: Iterator[tuple[int, Row]], reference: str) -> Iterator[tuple[int, Row]]:
    transform = row_transform(reference)
    for index, (line, row) in rows:
        try:
            values = parsed(row)
        except RowError as error:
            yield index, (line, error)
        else:
            yield index, (line, transform(values) if isinstance(values, dict) else row)


def values_of(
    found: Found, text_unit: str = "line", note: Callable[[str], None] = lambda text: None
) -> Iterator[tuple[str, Any]]:
    """Yield each row's `file:line` and its values, or the RowError of one that cannot be read."""
    for index, (line, row) in source_rows(found.files, found.source, text_unit, lambda _, text: note(text)):
        try:
            values = parsed(row)
        except RowError as error:
            values = error
        yield f"{found.files[index].name}:{line}", values
