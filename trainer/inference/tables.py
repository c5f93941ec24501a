"""Write rows with their replies as text: JSON Lines, or CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Columns = dict[str, Any]
DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Table:
    rows: list[Columns]
    delimiter: str | None = None  # None for JSON Lines

    def text(self, replies: Mapping[int, Columns], start: int) -> tuple[str, int]:
        """Return the text of as many rows from `start` on as can be written now, and the index after the last."""
        if self.delimiter is not None:  # the header depends on every reply
            is_due = start == 0 and len(replies) == len(self.rows)
            return (self._delimited(replies, self.delimiter), len(self.rows)) if is_due else ("", start)
        end = start
        while end in replies:
            end += 1
        return "".join(_as_json(self.rows[at] | replies[at]) + "\n" for at in range(start, end)), end

    def _delimited(self, replies: Mapping[int, Columns], delimiter: str) -> str:
        added = [replies[at] for at in range(len(self.rows))]
        names = list(dict.fromkeys(name for row in [*self.rows, *added] for name in row))
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(map(_cell, names))
        for row, reply in zip(self.rows, added, strict=True):
            whole = row | reply
            writer.writerow(_cell(whole.get(name)) for name in names)
        # Excel reads UTF-8 only after a byte-order mark, which plain ASCII can do without.
        return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def _cell(value: Any) -> str:
    """Write a value as text, with an apostrophe before what a spreadsheet would run as a formula."""
    value = _finite(value)
    if value is None:
        return ""
    text = _as_json(value) if isinstance(value, dict | list | bool) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """Replace a table's NaN and infinities, which JSON lacks, by null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
