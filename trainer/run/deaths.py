"""Count the starts that die with no new checkpoint, and end a loop of restarts.

A start that is killed records nothing, so each one is counted as it begins, and taken back if it ends in good order.
Every node keeps its own count, and under a user's launcher every rank, since the others may never notice.
"""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainer import errors
from trainer.console import complain, redact
from trainer.run import checkpoints, logs
from trainer.storage.files import write_whole

STARTS_WITHOUT_PROGRESS = 5
PEER_SECONDS = 3  # for the other ranks and nodes to read their counts, and refuse too
_KILLED = "was killed without a word, as when the host's memory runs out or the node is lost."


class Count(BaseModel):
    starts: int = 0
    step: int = 0  # of the newest checkpoint when they began
    log: str | None = None  # of the last one
    offset: int = 0  # at which it began to write there
    cause: str | None = None  # of its death


class Deaths:
    """The count of one node or rank, in a file among the logs."""

    def __init__(self, run: Path, who: str) -> None:
        self._run, self.path = run, run / logs.FOLDER / f"deaths-{who}.json"
        self._count: Count | None = None

    def begin(self, log: Path | None, afresh: bool = False, has_peers: bool = False) -> None:
        """Count this start, or refuse it. A refusal clears every count, so that a person's next start resumes."""
        before, step = Count(), checkpoints.newest_step(self._run)
        with suppress(FileNotFoundError, ValidationError):
            before = Count.model_validate_json(self.path.read_bytes())
        starts = before.starts if before.step == step and not afresh else 0
        if starts >= STARTS_WITHOUT_PROGRESS:
            if has_peers:
                time.sleep(PEER_SECONDS)
            for path in self.path.parent.glob("deaths-*.json"):
                path.unlink(missing_ok=True)
            raise errors.TrainerError(
                f"{starts} starts in a row have died with no new checkpoint, so this one asks for no further restart.\n"
                f"{self._account(before)}\nMend the cause, and the same command resumes."
            )
        if before.cause:
            complain(self._account(before))
        self._count = Count(starts=starts + 1, step=step, cause=_KILLED)
        if log is not None:
            self._count.log, self._count.offset = log.name, log.stat().st_size
        write_whole(self.path, self._count.model_dump_json())

    def _account(self, count: Count) -> str:
        """Say on one line how the last start died, with the line of its log that tells most."""
        if count.log is None:
            return f"{logs.EARLIER_START} {count.cause}"
        log = self.path.with_name(count.log)
        line = logs.telling_line(log, count.offset, or_last=count.cause == _KILLED)
        quoted = f' It printed: "{line}".' if line and line not in str(count.cause) else ""
        return f"{logs.EARLIER_START} {count.cause}{quoted} Its log is {log}"

    def end(self, code: int, message: str) -> None:
        """Record the end. A stop on a signal does not count, and a final code brings a person, who starts from 0."""
        count = self._count
        if count is None:
            return
        if code == errors.RETRYABLE:
            count.cause = f"ended with code {code}: {' '.join(redact(message).split())[:1000]}"
        elif code in errors.STOPPED:
            count.starts, count.cause = count.starts - 1, None
        else:
            count.starts, count.cause = 0, None
        self._count = None
        with suppress(OSError):  # a full disk must not hide the error that it caused
            if count.starts:
                write_whole(self.path, count.model_dump_json())
            else:
                self.path.unlink()
