"""Print results and messages. Neither can steer a terminal, and messages never hold a credential.

Results go to standard output. Messages go to the logger "trainer", or to standard error.
"""

import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console

RELAY_VARIABLE, RELAY_MARK = "TRAINER_RELAY", "\x1e"  # a child of the Python API marks its messages for its parent

_logger = logging.getLogger("trainer")
_in_api_call = ContextVar("in_api_call", default=False)
_results: list[TextIO] = []  # the real standard output, while `results_only` holds it
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HIDDEN_VARIABLE = "TRAINER_HIDDEN_VARIABLES"
_LABELS = "TOKEN|SECRET|PASSWORD|API_?KEY|ACCESS_KEY"
_SECRET_NAME = re.compile(
    rf"({_LABELS}|PASSWD|PASSPHRASE|AUTHORIZATION|(API|SECRET|PRIVATE|AUTH|OPENAI|ANTHROPIC)[_-]?KEYS?)$", re.IGNORECASE
)
# A tokenizer's tokens are named like credentials.
_VOCABULARY_NAME = re.compile(r"(^|_)(BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL)_?TOKEN$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_WORD = re.compile(r"[A-Za-z][a-z]*(_[a-z]+)?")
_SECRET_SHAPE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")


def is_credential(name: str, value: str) -> bool:
    """Tell by its name whether a variable or an option holds a credential."""
    if not value or _VOCABULARY_NAME.search(name):
        return False
    if name.upper().endswith("TOKEN") and _SPECIAL_TOKEN.fullmatch(value):
        return False
    return _SECRET_NAME.search(name) is not None


def hide_variables(names: Sequence[str]) -> None:
    """Take these environment variables for credentials too, whatever their names, here and in child processes."""
    if names:
        os.environ[_HIDDEN_VARIABLE] = " ".join(names)


def redact(text: str) -> str:
    """Return `text` without Hub tokens, passwords in addresses, or the values of secret environment variables.

    A value that is an ordinary word also names keys, folders and settings, so it goes only where it follows a label
    like `password=`. One of digits alone does not go from within a number.
    """
    hidden = os.environ.get(_HIDDEN_VARIABLE, "").split()
    for name, value in os.environ.items():
        secret = value.strip()
        if len(secret) >= 8 and (name in hidden or is_credential(name, secret)):
            pattern = "|".join(map(re.escape, (json.dumps(secret, ensure_ascii=False)[1:-1], secret)))
            if len(secret) <= 16 and _WORD.fullmatch(secret):
                text = re.sub(rf"((?i:{_LABELS})(?:=|: ))(?:{pattern})\b", r"\1[redacted]", text)
            else:
                text = re.sub(rf"(?<![\d.])(?:{pattern})(?!\d)" if secret.isdigit() else pattern, "[redacted]", text)
    return _SECRET_SHAPE.sub("[redacted]", text)


def printable(text: str) -> str:
    """Spell out each control character but newline and tab, in the form that JSON and YAML read back as it."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def result_stream() -> TextIO:
    return _results[-1] if _results else sys.stdout


def show(text: str, end: str = "\n", raw: bool = False) -> None:
    """Print a result on standard output. `raw` is for a file's exact text, or for colours on `printable` text."""
    stream = result_stream()
    encoding = stream.encoding or "utf-8"  # data may hold what a terminal's encoding lacks
    text = text if raw else printable(text)
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)


@contextmanager
def results_only() -> Iterator[None]:
    """Keep standard output for `show`. What libraries, plug-ins and child processes print goes to standard error."""
    with ExitStack() as undo:
        stream = result_stream()
        if stream is sys.__stdout__:
            stream.flush()
            stream = undo.enter_context(os.fdopen(os.dup(1), "w", encoding=stream.encoding))
            os.dup2(2, 1)  # for good, since libraries print at exit too
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)
        else:
            undo.enter_context(redirect_stdout(sys.stderr))
        _results.append(stream)
        undo.callback(_results.pop)
        yield


def started_by_launcher() -> bool:
    """Kubeflow sets RANK and WORLD_SIZE before any launcher runs, so only LOCAL_RANK tells."""
    return "LOCAL_RANK" in os.environ


def is_first_rank() -> bool:
    return not started_by_launcher() or os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Tell the user something, once however many ranks there are."""
    if is_first_rank():
        log(logging.INFO, text)


def warn(text: str) -> None:
    if is_first_rank():
        log(logging.WARNING, text)


def complain(text: str) -> None:
    """Tell the user of a failure, from whichever rank this is."""
    log(logging.ERROR, text)


def log(level: int, text: str) -> None:
    """Hand a message to `logging` where the program has set that up, and else print it on standard error."""
    text = printable(redact(text))
    if RELAY_VARIABLE in os.environ:
        with suppress(BrokenPipeError):  # a run whose caller has gone must still save
            print(f"{RELAY_MARK}{json.dumps([level, text])}\n", end="", file=sys.stderr, flush=True)
    elif _logger.handlers or (_in_api_call.get() and _logger.hasHandlers()):
        _logger.log(level, "%s", text)
    elif level >= _logger.level:
        with suppress(OSError):  # likewise one whose terminal has
            print(f"Warning: {text}" if level == logging.WARNING else text, file=sys.stderr, flush=True)


@contextmanager
def through_logging() -> Iterator[None]:
    """Let the root logger's handlers have the messages too. A command does not, since libraries add handlers there."""
    token = _in_api_call.set(True)
    try:
        yield
    finally:
        _in_api_call.reset(token)


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back all but warnings and errors."""
    level = _logger.level
    _logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        _logger.setLevel(level)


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
            line = printable(f"{self._title}: {detail}")
            if self._live:
                print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            else:
                log(logging.INFO, line)

    def __exit__(self, *_: object) -> None:
        if self._needs_clearing:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
