"""A process's view of its own end: the signals that it gets, its supervisor's life, and its own progress."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from trainer import errors
from trainer.console import complain, log
from trainer.launch.outcome import Mailbox, Outcome, is_running
from trainer.launch.supervisor import STOP_SIGNALS, SUPERVISOR, heeded_signals

_TICK_SECONDS = 0.1
_FROZEN_SECONDS = 5  # between two ticks
_BUSY_SECONDS = 0.001  # of the main thread's CPU time in a tick; one that waits uses none
BUSY_LIMITS = 10  # a rank that only keeps its CPU busy is given this many times the limit, since it may loop for ever


class Watch:
    """Ends the process on a signal, with its supervisor, or when no rank has made progress for too long.

    Until `defer_signals`, a signal ends the process at once: there is nothing to save yet.
    """

    def __init__(self, last: Callable[[], None] = lambda: None) -> None:
        self.mailbox, self._last = Mailbox.of_this_rank(), last
        self.signal = 0
        self.on_exit: Callable[[int], int] = lambda code: code  # may record the code, and change it
        self.on_end: Callable[[Outcome], int] = lambda outcome: outcome.code  # likewise, once the message is printed
        self._rank = os.environ.get("RANK", "0")
        self._deferring, self._exiting = False, threading.RLock()
        self._limit: float | None = None
        self._doing = ""
        self._progress_at = self._own_progress_at = time.monotonic()
        self.signs_of_life = 0  # counts this rank's own, for the other ranks to see
        self.computes_on_cpu = False  # on a GPU a busy thread shows nothing, since it spins while it waits

    def start(self) -> "Watch":
        for number in heeded_signals():
            signal.signal(number, self._on_signal)
        if self.mailbox is not None:
            self._hear_signals_in_a_thread()
            self.mailbox.register(self._rank)
            self._start_thread()
        return self

    def _hear_signals_in_a_thread(self) -> None:
        """Python runs no handler while torch waits for the other ranks, which may be hours."""
        heard, written = os.pipe()
        os.set_blocking(written, False)
        signal.set_wakeup_fd(written, warn_on_full_buffer=False)

        def listen() -> None:
            while True:
                if (number := os.read(heard, 1)[0]) in STOP_SIGNALS:
                    self._on_signal(number, None)

        threading.Thread(target=listen, daemon=True).start()

    def _on_signal(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        if not self._deferring:
            self.exit(Outcome(code=128 + number, message=str(errors.StoppedError(number))))

    def defer_signals(self) -> None:
        self._deferring = True

    @contextmanager
    def expecting_progress(self, doing: str, within: float | None) -> Iterator[None]:
        """Inside, the process ends with the retryable code if no rank makes progress for `within` seconds."""
        outer = self._doing, self._limit
        self.progress()
        self._doing, self._limit = doing, within
        self._start_thread()
        try:
            yield
        finally:
            self.progress()
            self._doing, self._limit = outer

    @property
    def expects_progress(self) -> bool:
        return self._limit is not None

    def progress(self) -> None:
        """Note that this rank has finished a piece of work."""
        self._progress_at = self._own_progress_at = time.monotonic()
        self.signs_of_life += 1

    def others_progressed(self) -> None:
        """Note that another rank is at work, so that this one is right to wait for it."""
        self._progress_at = time.monotonic()

    def _start_thread(self) -> None:
        if not hasattr(self, "_thread"):
            self._thread = threading.Thread(target=self._keep_watch, daemon=True)
            self._thread.start()

    def _keep_watch(self) -> None:
        supervisor = self.mailbox.pids().get(SUPERVISOR, 0) if self.mailbox else None
        while True:
            before, computed = time.monotonic(), _main_thread_seconds()
            time.sleep(_TICK_SECONDS)
            if supervisor is not None and not (supervisor and is_running(supervisor)):
                os._exit(0)  # the run's lock went with it; 0 keeps the launcher quiet
            if time.monotonic() - before > _FROZEN_SECONDS:  # this process itself was frozen, as on a laptop that slept
                self.progress()
            limit = self._limit
            if limit is None:
                continue
            is_busy = self.computes_on_cpu and _main_thread_seconds() - computed > _BUSY_SECONDS
            if is_busy and time.monotonic() - self._own_progress_at < BUSY_LIMITS * limit:
                self._progress_at = time.monotonic()
                self.signs_of_life += 1
            if time.monotonic() - self._progress_at > limit:
                message = (
                    f"Rank {self._rank} saw no progress on any rank in {limit:g} s of {self._doing}: one hangs or is "
                    "lost.\nThe same command resumes. If the work does take this long, raise execution.timeout_seconds."
                )
                self.exit(Outcome(code=errors.RETRYABLE, message=message))

    def exit(self, outcome: Outcome) -> NoReturn:
        """Record the outcome and exit, without the interpreter's clean-up, which can block on a broken group."""
        self._exiting.acquire()
        self._deferring, code = True, outcome.code
        try:
            if self.mailbox is not None:
                self.mailbox.report(self._rank, outcome)
                code = 0  # the supervisor has the truth; any other code makes the launcher kill ranks that are saving
            else:
                code = self.on_exit(code)
                if outcome.message:
                    log(logging.ERROR if code else logging.INFO, outcome.message)
                code = self.on_end(Outcome(code=code, message=outcome.message))
        except BaseException as error:
            code = code or errors.FAILED
            complain(f"{outcome.message}\nThe run's end could not be recorded: {error}".strip())
        finally:
            with suppress(OSError, ValueError, RuntimeError):
                sys.stdout.flush()
                self._last()
            os._exit(code)


def _main_thread_seconds() -> float:
    """Return the main thread's CPU time, or the process's on macOS, which has no clock for another thread."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
