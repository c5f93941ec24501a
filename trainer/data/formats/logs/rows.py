"""Tell from a file's first rows whether it is an agent's log, and turn its rows into conversations if so."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from trainer.data.formats.logs.claude_code import ClaudeCode
from trainer.data.formats.logs.codex import Codex
from trainer.data.formats.logs.conversations import LogRow, conversations
from trainer.data.formats.logs.log import Log
from trainer.data.formats.logs.openhands import OpenHands, OpenHandsResult
from trainer.data.formats.logs.swe_agent import MiniSweAgent, SweAgent
from trainer.data.formats.row import KNOWN
from trainer.data.read.readers import Row, parsed
from trainer.data.secrets import Masker
from trainer.errors import RowError
from trainer.recipe.schema import Source

Rows = Iterator[tuple[int, Row]]
"""Rows, each with the index of its file."""

_READERS = (Codex, ClaudeCode, OpenHands, OpenHandsResult, SweAgent, MiniSweAgent)
_ROWS_LOOKED_AT = 8
_EVENT_FILE = re.compile(r"(.*)event-\d+-[\w-]+\.json")


def log_of(file_name: str) -> str:
    """Return a name that the files of one log share. The OpenHands SDK writes a file for each event."""
    found = _EVENT_FILE.fullmatch(file_name)
    return found[1] if found else file_name


class LogReader:
    """Read the logs among a source's files, and keep count of what they lack and what is left out."""

    def __init__(self, source: Source, masker: Masker) -> None:
        self._source, self._masker = source, masker
        self._left_out: Counter[str] = Counter()
        self._without_system = self._without_tools = 0

    def rows(self, rows: Rows) -> Rows:
        """Yield the conversations of one log. The rows of any other file pass as they are."""
        first: list[tuple[int, Row]] = []
        source = self._source
        is_described = source.columns or source.prompt_format or source.transform
        reader = None if is_described else _reader_of(rows, first)
        if reader is None:
            return chain(first, rows)
        if reader.spans_records:
            return self._read(reader, chain(first, rows))
        return chain.from_iterable(self._read(reader, iter([row])) for row in chain(first, rows))

    def _read(self, reader: type[Log], rows: Rows) -> Rows:
        log = reader(self._left_out)
        broken = None  # the line before, if it is no JSON
        for index, (line, row) in rows:
            if broken:
                yield broken
            log.place, broken = (index, line), None
            try:
                log.read(parsed(row))
            except RowError as error:
                broken = index, (line, error)
            except (KeyError, TypeError, AttributeError, IndexError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value has another type"
                yield index, (line, RowError(f"this is not as in any known {reader.name}: {cause}"))
                if not reader.spans_records:
                    return
        if broken and reader.spans_records:
            self._left_out["last lines that were still being written"] += 1
        elif broken:
            yield broken
        yield from self._finished(log)

    def _finished(self, log: Log) -> Rows:
        made = list(conversations(log))
        if self._source.secrets != "keep":
            self._masker.mask([row for _, row in made])
        for (index, line), row in made:
            self._count_gaps(row)
            yield index, (line, row)

    def _count_gaps(self, row: LogRow) -> None:
        messages = row["messages"]
        if messages[0]["role"] != "system" and not (self._source.system or row.get("system")):
            self._without_system += 1
        if any("tool_calls" in message for message in messages) and not (self._source.tools or row.get("tools")):
            self._without_tools += 1

    def notes(self) -> list[str]:
        notes = []
        if counts := [f"{what}: {count:,}" for what, count in sorted(self._left_out.items()) if count]:
            notes.append(f"left out of the agents' logs: {'; '.join(counts)}")
        if self._without_system:
            notes.append(f"conversations whose log has no system prompt: {self._without_system:,}. Set data.system")
        if self._without_tools:
            notes.append(f"conversations whose log has no tool schemas: {self._without_tools:,}. Set data.tools")
        return notes


def _reader_of(rows: Rows, read: list[tuple[int, Row]]) -> type[Log] | None:
    """Go by the first row, or by a later one where a log begins with bookkeeping lines of unknown types.

    The rows that it takes are added to `read`.
    """
    for index, (line, row) in islice(rows, _ROWS_LOOKED_AT):
        read.append((index, (line, row)))
        try:
            record = parsed(row)
        except RowError:
            return None
        if not isinstance(record, dict):
            return None
        reader = next((reader for reader in _READERS if reader.recognizes(record)), None)
        if reader or "type" not in record or record.keys() & KNOWN:
            return reader
    return None
