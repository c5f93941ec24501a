"""Run a `trainer` command in a child process, with its messages logged here and its failure raised here.

Training takes over signals, process groups and a GPU's memory, and must be able to end without the interpreter's
clean-up. In a child, none of that touches the program or notebook that asked for it.
"""

import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainer import console, errors
from trainer.launch.supervisor import STOP_SIGNALS

MODULE = "trainer.cli.child"
CALL_VARIABLE = "TRAINER_CALL"  # keeps apart the runs of one script, whose ranks all meet in its launcher's one store
_calls = itertools.count(1)


def run_in_child(words: Sequence[str]) -> None:
    """Run `trainer` with these arguments, and raise the error that matches its exit code."""
    environment = os.environ | {
        console.RELAY_VARIABLE: "1",
        CALL_VARIABLE: str(next(_calls)),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "PYTHONSAFEPATH": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    # In a session of its own, the child gets each signal once, from here. It stops when its standard input closes.
    with (
        subprocess.Popen(
            [sys.executable, "-m", MODULE, *words],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as child,
        _forwarding_signals(child),
    ):
        complaints = _relay(child.stdout or [])
        code = child.wait()
    if code:
        raise _error(code, "\n".join(complaints))
    for complaint in complaints:
        console.complain(complaint)


def stop_with_parent() -> None:
    """Make this child save and stop, as on SIGTERM, once its parent has gone."""

    def wait() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()


def _relay(lines: Iterable[str]) -> list[str]:
    """Log the child's messages, pass its other output on, and return its errors."""
    complaints = []
    for line in lines:
        other, _, record = line.partition(console.RELAY_MARK)
        try:
            level, text = json.loads(record)
        except ValueError:  # what a library or a plug-in has printed
            sys.stderr.write(line)
            continue
        sys.stderr.write(other)
        if level >= logging.ERROR:
            complaints.append(text)
        else:
            console.log(level, text)
    return complaints


@contextmanager
def _forwarding_signals(child: "subprocess.Popen[str]") -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in STOP_SIGNALS if in_main_thread and signal.getsignal(n) not in (None, signal.SIG_IGN)]
    earlier = {number: signal.signal(number, lambda number, _: child.send_signal(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _error(code: int, message: str) -> errors.TrainerError:
    """Return the error for a child's exit code, which is negative for a signal, with the child's own message if any."""
    number = -code if code < 0 else code - 128
    error: errors.TrainerError
    if number in STOP_SIGNALS:
        error = errors.StoppedError(number)
        error.exit_code = 128 + number
    elif code < 0:
        cause = f"The training process was ended by {signal.Signals(number).name}, as when memory runs out."
        error = errors.RetryableError(f"{cause} The same call resumes.")
    else:
        kind = {errors.UNFIT: errors.UnfitError, errors.RETRYABLE: errors.RetryableError}.get(code, errors.TrainerError)
        error = kind(f"The training process ended with code {code}; its output is above.")
        error.exit_code = code
    if message:
        error.args = (message,)
    return error
