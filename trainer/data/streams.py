"""Stream the rows of a source's files, within its slice and its `max_examples`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from trainer.data.formats.normalize import is_known_column
from trainer.data.formats.row import Shaping
from trainer.data.formats.turn_lists import is_part_of_a_conversation
from trainer.data.read import strict_json
from trainer.data.read.readers import ReadOptions, Row, read_rows
from trainer.data.sources import DataFile, Found
from trainer.data.transform import row_transform
from trainer.errors import RowError, UnfitError
from trainer.recipe.schema import Source
from trainer.recipe.splits import parse_split

_ANY_COUNT = 2**62


def source_rows(
    files: Sequence[DataFile], source: Source, text_unit: str, note: Callable[[int, str], None]
) -> Iterator[tuple[int, Row]]:
    """Yield each row with the index of its file. `note` takes that index and a remark on the file."""
    is_known = partial(is_known_column, columns=source.column_names, shaping=Shaping.of(source))

    def every() -> Iterator[tuple[int, Row]]:
        for index, file in enumerate(files):
            row = None
            encoding = source.encoding_of(file.name)
            options = ReadOptions(text_unit, is_known, partial(note, index), is_part_of_a_conversation, encoding)
            for row in read_rows(file.path, file.name, options):
                yield index, row
            if row is None:
                note(index, f"{file.name} holds no rows")

    part = parse_split(source.split or "train")
    start, stop = part.rows(sum(1 for _ in every()) if part.needs_count else _ANY_COUNT)
    rows = islice(every(), start, min(stop, start + (source.max_examples or _ANY_COUNT)))
    return _transformed(rows, source.transform) if source.transform else rows


def _transformed(rows: Iterator[tuple[int, Row]], reference: str) -> Iterator[tuple[int, Row]]:
    transform = row_transform(reference)
    for index, (line, row) in rows:
        try:
            values = parsed(row)
        except RowError as error:
            yield index, (line, error)
        else:
            yield index, (line, transform(values) if isinstance(values, dict) else row)


def parsed(row: str | dict[str, Any] | RowError) -> Any:
    """Return the values of a row as a reader gave it, or raise RowError."""
    if isinstance(row, RowError):
        raise row
    return strict_json.loads(row) if isinstance(row, str) else row


def values_of(found: Found, text_unit: str = "line") -> Iterator[tuple[str, Any]]:
    """Yield each row's `file:line` and its values, and stop at one that cannot be read."""
    for index, (line, row) in source_rows(found.files, found.source, text_unit, lambda index, text: None):
        place = f"{found.files[index].name}:{line}"
        try:
            yield place, parsed(row)
        except RowError as error:
            raise UnfitError(f"{place}: {error}.") from error
