"""Keep each of `predict`'s replies as it ends, so that a stop loses none, and only ever add to the output."""

import json
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import IO, Any, Self

from trainer.console import say
from trainer.errors import TrainerError, UnfitError
from trainer.inference.tables import Columns, Table
from trainer.storage import files, outputs


def journal_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


class Journal:
    """A hidden file beside `output`: a line on what is being answered and how, and then a line for each reply.

    The output must be the start of what those replies make, byte for byte, or it is not touched. Once it is whole, its
    digest takes the replies' place.
    """

    def __init__(self, output: Path, about: dict[str, Any], table: Table) -> None:
        self._output, self._path, self._about, self._table = output, journal_of(output), about, table
        self._replies: dict[int, Columns] = {}
        self._written, self._was_finished, self._held = 0, False, ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(outputs.exclusive(self._output, "--output"))
            try:
                rest = self._open()
                if not self._was_finished:
                    self._log = held.enter_context(self._path.open("ab", 0))
                    self._out = held.enter_context(self._output.open("ab", 0))
                    self._write(self._out, rest)
            except OSError as error:
                raise UnfitError(f"--output: {self._output} cannot be written ({error.strerror}).") from error
            self._held = held.pop_all()
        return self

    def _open(self) -> bytes:
        """Take over the replies of an earlier start, and return what the output lacks of them."""
        present = self._output.read_bytes() if self._output.exists() else b""
        header, *records = self._records() or [{}]
        digest = header.pop("digest", None)
        if present and header != self._about:
            changed = [key for key in header if header[key] != self._about.get(key)]
            cause = f"holds other predictions (not the same {', '.join(changed)})" if changed else "exists already"
            raise UnfitError(f"--output: {self._output} {cause}. Remove it, or name another.")
        if present and digest is not None:
            self._require_unchanged(files.file_digest(self._output) == digest, "answers every row again")
            self._was_finished = True
            return b""
        if header == self._about:
            self._replies = dict(records)
        expected = self._next_text()
        self._require_unchanged(expected.startswith(present), "writes it again, with the replies so far")
        self._rewrite(self._about, *self._replies.items())
        return expected[len(present) :]

    def _records(self) -> list[Any]:
        """Read the journal up to a line that a kill has left unfinished."""
        records = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            try:
                records.append(json.loads(line))
            except ValueError:
                break
        return records

    def _rewrite(self, *records: Any) -> None:
        files.write_whole(self._path, "".join(json.dumps(record) + "\n" for record in records))

    def _require_unchanged(self, is_unchanged: bool, afterwards: str) -> None:
        if not is_unchanged:
            raise UnfitError(
                f"--output: {self._output} has been changed since it was written, and is left as it is.\n"
                f"Name another file; or move it away, and the same command {afterwards}."
            )

    def missing(self) -> list[int]:
        return [] if self._was_finished else [at for at in range(len(self._table.rows)) if at not in self._replies]

    def add(self, index: int, reply: Columns) -> None:
        self._write(self._log, json.dumps([index, reply]).encode() + b"\n")
        self._replies[index] = reply
        self._write(self._out, self._next_text())

    def _next_text(self) -> bytes:
        text, self._written = self._table.text(self._replies, self._written)
        return text.encode(errors="backslashreplace")  # half a surrogate pair, as JSON escapes it

    def _write(self, file: IO[bytes], content: bytes) -> None:
        try:
            while content:
                content = content[file.write(content) :]
        except OSError as error:
            raise TrainerError(
                f"{file.name} cannot be written ({error.strerror}). Make room, and the same command goes on."
            ) from error

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        with self._held:
            if kind is None and self._written == len(self._table.rows):
                self._rewrite(self._about | {"digest": files.file_digest(self._output)})
            elif kind is KeyboardInterrupt:
                say(f"Stopped with {len(self._replies):,} replies kept; the same command goes on.")
