"""Messages for people. They go to standard error, and never hold a credential."""

import os
import re
import sys
import time
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|API_?KEY|ACCESS_KEY)$", re.IGNORECASE)
_SECRET_SHAPE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")


def redact(text: str) -> str:
    """`text` without Hub tokens, passwords in addresses, or the values of secret environment variables."""
    for name, value in os.environ.items():
        if len(value.strip()) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value.strip(), "[redacted]")
    return _SECRET_SHAPE.sub("[redacted]", text)


def started_by_launcher() -> bool:
    """Kubeflow sets RANK and WORLD_SIZE before any launcher runs, so only LOCAL_RANK tells."""
    return "LOCAL_RANK" in os.environ


def is_first_rank() -> bool:
    return not started_by_launcher() or os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Tell the user something, once however many ranks there are."""
    if is_first_rank():
        complain(text)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def complain(text: str) -> None:
    """Tell the user something from whichever rank this is."""
    print(redact(text), file=sys.stderr, flush=True)


@cache
def terminal() -> "Console":
    from rich.console import Console

    return Console(stderr=True, highlight=False)


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def nearest(name: str, known: "list[str]") -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0.5)), None)


class Activity:
    """A status line for work of unknown length: live on a terminal, and a line every half minute in a log."""

    def __init__(self, title: str) -> None:
        self._title, self._shown_at, self._live = title, time.monotonic(), sys.stderr.isatty()
        self._needs_clearing = False

    def __enter__(self) -> "Activity":
        return self

    def show(self, detail: str) -> None:
        if time.monotonic() - self._shown_at >= (0.2 if self._live else 30):
            self._shown_at, self._needs_clearing = time.monotonic(), self._live
            line = f"{self._title}: {detail}"
            print(
                f"\r{line}\x1b[K" if self._live else line, end="" if self._live else "\n", file=sys.stderr, flush=True
            )

    def __exit__(self, *_: object) -> None:
        if self._needs_clearing:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
