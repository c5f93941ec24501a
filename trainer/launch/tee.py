"""Copy all that a process and its children write to standard error into a log.

A small process of its own does the copying, so the last words of a crash arrive too, and a closed terminal or a full
disk never reaches the run. As a script, this module is that process.
"""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import tty
from contextlib import suppress
from pathlib import Path

from trainer.console import RELAY_MARK, redact, warn

_END = b"\0end of log\0"  # since a library's helper process may hold the pipe open for ever
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Tee:
    """Copies standard error into `log`, after a heading, until it is closed."""

    def __init__(self, log: Path, heading: str) -> None:
        with log.open("a", encoding="utf-8") as file:
            file.write(f"{heading}\n")
        if os.isatty(2):  # then standard error must stay a terminal, for the progress bar
            source, sink = pty.openpty()
            tty.setraw(sink)
            termios.tcsetwinsize(sink, termios.tcgetwinsize(2))
        else:
            source, sink = os.pipe()
        sys.stderr.flush()
        self._original: int | None = None
        try:
            self._process = _start_copying(source, log)
            self._original = os.dup(2)
            os.dup2(sink, 2)
        except OSError as error:
            warn(f"this start's output is not kept in {log}: {error}.")
        finally:
            os.close(source)
            os.close(sink)

    def close(self) -> None:
        """Give standard error back, once all that was written has been copied."""
        if self._original is None:
            return
        with suppress(OSError, RuntimeError):
            sys.stderr.flush()
        with suppress(OSError, subprocess.TimeoutExpired):
            os.write(2, _END)
            self._process.wait(30)
        os.dup2(self._original, 2)
        os.close(self._original)
        self._original = None


def _start_copying(source: int, log: Path) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, log.absolute()],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=source,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout is not None
    with process.stdout as ready:
        if not ready.read(1):
            raise ChildProcessError(f"the process that writes it ended with code {process.wait()}")
    return process


def _as_read(line: bytes) -> str:
    """Return a line as a terminal would be left showing it, and a message for the Python API as its text."""
    text = _ESCAPES.sub("", line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
    other, _, record = text.partition(RELAY_MARK)
    with suppress(ValueError):
        text = other + json.loads(record)[1]
    return redact(text) + "\n"


def _copy(log: Path) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # Slurm signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    os.write(1, b"!")
    rest, ended = b"", False
    while not ended:
        try:
            chunk = os.read(0, 2**20)
        except OSError:  # a terminal's way to end
            chunk = b""
        ended = not chunk or _END in rest + chunk
        shown = chunk.replace(_END, b"")
        *lines, rest = (rest + chunk).replace(_END, b"").split(b"\n")
        rest = rest[max(0, rest.rfind(b"\r", 0, -1)) :]  # a progress bar redraws its line without end
        if ended and rest:
            lines.append(rest)
        with suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write("".join(map(_as_read, lines)))
        with suppress(OSError):
            while shown:
                shown = shown[os.write(2, shown) :]


if __name__ == "__main__":
    _copy(Path(sys.argv[1]))
