"""Tell which row of the data each example is from, so that two readings of one file can be matched."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer.data.corpus import Split


class Row(NamedTuple):
    source: str  # file:line
    file: int  # its place among the files, of which two may have one name
    number: int  # among the rows of that line, since a JSON list may have all on one


def rows_of(split: Split) -> list[Row]:
    """Return the row of each example. The windows of a long row have the same one."""
    records = split.store.records
    row_ids = np.cumsum(~records["continues"])
    is_new_line = np.ones(len(records), dtype=bool)
    is_new_line[1:] = (records["file"][1:] != records["file"][:-1]) | (records["line"][1:] != records["line"][:-1])
    numbers = row_ids - np.maximum.accumulate(np.where(is_new_line, row_ids, 0))
    return [Row(split.store.source(at), int(records["file"][at]), int(numbers[at])) for at in split.indexes.tolist()]


def only(split: Split, rows: Collection[Row]) -> Split:
    """Keep the examples of these rows."""
    return replace(split, indexes=split.indexes[np.array([row in rows for row in rows_of(split)], dtype=bool)])
