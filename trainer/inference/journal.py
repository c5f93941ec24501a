"""Write predictions in the rows' order as they come in any order, so that a stop loses no finished reply."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout

from trainer.console import say
from trainer.errors import TrainerError, UnfitError


class Journal:
    """Beside `output` lies a hidden file: a line on what is being answered and how, then the replies that are early.

    `line` makes the output's line from a row's index and its reply.
    """

    def __init__(self, output: Path, about: dict[str, Any], rows: int, line: Callable[[int, str | None], str]) -> None:
        self._output, self._about, self._rows, self._line = output, about, rows, line
        self._path, self._held = output.with_name(f".{output.name}.journal"), ExitStack()
        self._early: dict[int, str | None] = {}
        self._written = 0

    def __enter__(self) -> Self:
        with ExitStack() as held:
            try:
                self._output.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self._path.with_suffix(".lock")).acquire(timeout=0))
                self._open()
                self._out, self._log = (held.enter_context(p.open("ab", 0)) for p in (self._output, self._path))
            except Timeout as error:
                raise UnfitError(f"--output: another command is writing {self._output}.") from error
            except OSError as error:
                raise UnfitError(f"--output: {self._output} cannot be written ({error.strerror}).") from error
            self._flush()
            self._held = held.pop_all()
        return self

    def _open(self) -> None:
        header = json.dumps(self._about).encode() + b"\n"
        records = _whole_lines(self._path) if self._output.exists() else []
        has_lines = self._output.exists() and self._output.stat().st_size > 0
        if records[:1] != [header] and has_lines:
            theirs = {}
            with suppress(IndexError, ValueError):
                theirs = json.loads(records[0])
            changed = [key for key in theirs if theirs[key] != self._about.get(key)]
            cause = f"holds other predictions (not the same {', '.join(changed)})" if changed else "exists already"
            raise UnfitError(f"--output: {self._output} {cause}. Remove it, or name another.")
        if records[:1] != [header]:
            self._path.write_bytes(header)
            return
        _cut_to(self._path, records)
        _cut_to(self._output, lines := _whole_lines(self._output))
        self._written = len(lines)
        self._early = {index: reply for index, reply in map(json.loads, records[1:]) if index >= self._written}

    def missing(self) -> list[int]:
        return [index for index in range(self._written, self._rows) if index not in self._early]

    def add(self, index: int, reply: str | None) -> None:
        self._early[index] = reply
        if index > self._written:
            self._write(self._log, json.dumps([index, reply]))
        self._flush()

    def _flush(self) -> None:
        while self._written in self._early:
            self._write(self._out, self._line(self._written, self._early.pop(self._written)))
            self._written += 1

    def _write(self, file: Any, text: str) -> None:
        try:
            content = (text + "\n").encode(errors="backslashreplace")  # half a surrogate pair, as JSON escapes it
            while content:
                content = content[file.write(content) :]
        except OSError as error:
            raise TrainerError(
                f"{file.name} cannot be written ({error.strerror}). Make room, and the same command goes on."
            ) from error

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        with self._held:
            if self._written >= self._rows:
                _cut_to(self._path, _whole_lines(self._path)[:1])
            elif kind is KeyboardInterrupt:
                say(f"Stopped with {self._written + len(self._early):,} replies kept; the same command goes on.")


def _whole_lines(path: Path) -> list[bytes]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [line for line in file if line.endswith(b"\n")]


def _cut_to(path: Path, lines: list[bytes]) -> None:
    with path.open("r+b") as file:
        file.truncate(sum(map(len, lines)))
