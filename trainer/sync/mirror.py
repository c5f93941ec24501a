"""Keep a run directory and a store in step: fetch the run where the disk lacks it, and upload it as it grows."""

import shutil
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from trainer import errors
from trainer.console import say, warn
from trainer.errors import RetryableError, TrainerError
from trainer.run import checkpoints, directory
from trainer.run.best import kept_step
from trainer.run.manifest import Manifest, read_manifest
from trainer.sync.store import RECORDS, RunStore, StoredRun

POLL_SECONDS = 1
LOG_SECONDS = 60  # between uploads of the logs and metrics alone
RETRY_SECONDS = 20  # after a failed upload, and the most between two other attempts
OPEN_ATTEMPTS = 18  # which outlast five minutes of trouble
LAST_ATTEMPTS = 3


def _first_line(error: BaseException | None) -> str:
    return str(error).partition("\n")[0]


def _retrying(attempts: int) -> Retrying:
    def announce(state: RetryCallState) -> None:
        assert state.outcome is not None
        warn(f"{_first_line(state.outcome.exception())} Trying again in {state.upcoming_sleep:g} s.")

    return Retrying(
        retry=retry_if_exception_type(RetryableError),
        stop=stop_after_attempt(attempts),
        wait=wait_exponential(multiplier=4, max=RETRY_SECONDS),
        before_sleep=announce,
        reraise=True,
    )


class Mirror:
    """Works from a thread of the leading process, which holds the run's lock, and so never holds up a step."""

    def __init__(self, store: RunStore) -> None:
        self.store, self._run = store, store.run
        self._is_open = self._has_begun = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name=store.key, daemon=True)
        self._last_error: Exception | None = None

    def open(self, restart: bool, require_same: Callable[[RunStore, StoredRun], None]) -> None:
        """Check the rights, and fetch what the store has and this disk lacks, unless `require_same` refuses it.

        Without a run on the disk the store must answer, since starting afresh would repeat a run that is there.
        """
        local = None if restart else read_manifest(self._run)
        if local is None and self.store.is_required:
            try:
                _retrying(OPEN_ATTEMPTS)(self._open, local, restart, require_same)
            except RetryableError as error:  # the count of deaths is in the store, so nothing else would end restarts
                raise TrainerError(
                    f"{_first_line(error)}\nIt may hold a run to resume, so nothing was started. "
                    "Once it answers, run the same command."
                ) from error
        else:
            try:
                self._open(local, restart, require_same)
            except RetryableError as error:
                if local is None and not restart:
                    raise RetryableError(
                        f"{_first_line(error)}\nIt may hold a run to resume, so nothing was started. "
                        "The same command tries again; --restart starts afresh."
                    ) from None
                warn(f"{_first_line(error)} The run goes on from this disk, and its uploads try again.")
        self._is_open = True

    def _open(self, local: Manifest | None, restart: bool, require_same: Callable[[RunStore, StoredRun], None]) -> None:
        stored = self.store.look(patient=local is None and not restart)
        error = self.store.overwrite_error(stored, local.id if local else None, restart)
        if error:
            raise error
        if restart:
            return
        if local is None:
            self.store.download_logs()
        if stored.manifest is None:
            return
        newer = [step for step in stored.steps if step > checkpoints.newest_step(self._run)]
        if local is None or (stored.is_of(local.id) and local.status != "finished" and (newer or stored.is_finished)):
            require_same(self.store, stored)
            self._fetch(stored, newer)

    def _fetch(self, stored: StoredRun, newer: list[int]) -> None:
        """Fetch the records, the newest good checkpoint, the best one and the result."""
        staging = directory.staging_folder(self._run)
        if not staging.exists():  # or what is in the way is from a fetch that was interrupted
            directory.require_run_or_free(self._run)
        say(f"Fetching the run in {self.store.name}, at step {max(newer, default=0):,}")
        staging.mkdir(exist_ok=True)
        names = ["final"] if stored.is_finished else []
        names += [*directory.KEPT_INPUTS, *RECORDS]
        for name in names:
            self.store.download(name, staging)
        for step in reversed(newer):
            self.store.download(checkpoints.name(step), staging)
            cause = checkpoints.damage(staging, step)
            if cause is None:
                names.insert(0, checkpoints.name(step))
                break
            shutil.rmtree(checkpoints.folder(staging, step))
            self.store.pass_over(step, cause)
        best = kept_step(staging, stored.steps)
        if best and best not in [*checkpoints.steps(self._run), *checkpoints.steps(staging)]:
            self.store.download(checkpoints.name(best), staging)
            names.insert(0, checkpoints.name(best))
        directory.move_in(self._run, names)

    def start(self) -> None:
        """Begin with the logs. The count of starts goes up at once, before anything can kill this one."""
        with suppress(RetryableError, OSError):
            self.store.upload_logs()
        self._thread.start()

    def begin(self) -> None:
        """Upload the run too from now on, since the directory holds the run that was asked for."""
        self._has_begun = True

    def _upload(self, last: bool) -> None:
        if self._has_begun:
            self.store.upload(last)
        self.store.upload_logs()

    def _work(self) -> None:
        uploaded_at, wait = time.monotonic(), POLL_SECONDS
        while not self._stopping.wait(wait):
            wait = POLL_SECONDS
            try:
                if (self._has_begun and self.store.is_behind()) or time.monotonic() - uploaded_at > LOG_SECONDS:
                    uploaded_at = time.monotonic()
                    self._upload(last=False)
            except (TrainerError, OSError) as error:
                warn(self.store.failure_message(_first_line(error), last=False))
                wait = RETRY_SECONDS

    def finish(self, code: int) -> int:
        """Upload what is left, and return the start's exit code. That is 0 only if a required store has the result."""
        self._stopping.set()
        if not self._is_open:
            return code
        seconds = self.store.last_upload_seconds()
        thread = threading.Thread(target=self._upload_the_rest, name=self.store.key, daemon=True)
        thread.start()
        _wait_for(thread, seconds, heed_signals=seconds is not None and code == errors.FINISHED)
        error = TrainerError("its upload did not end in time.") if thread.is_alive() else self._last_error
        self.store.close()
        if error is None:
            return code
        warn(self.store.failure_message(str(error), last=True))
        if code or not self.store.is_required:
            return code
        return errors.RETRYABLE if isinstance(error, RetryableError) else errors.FAILED

    def _upload_the_rest(self) -> None:
        if self._thread.is_alive():
            self._thread.join()
        try:
            _retrying(LAST_ATTEMPTS if self.store.is_required else 1)(self._upload, last=True)
        except Exception as error:  # an upload must never pass for done
            self._last_error = error


def _wait_for(thread: threading.Thread, seconds: float | None, heed_signals: bool) -> None:
    """Wait until the thread ends, the time is up or a signal comes. All is safe on the disk by now."""
    signalled = threading.Event()
    began = time.monotonic()
    with ExitStack() as undo:
        if heed_signals and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: signalled.set()))
        while thread.is_alive() and not signalled.is_set() and (seconds is None or time.monotonic() - began < seconds):
            thread.join(0.05)
