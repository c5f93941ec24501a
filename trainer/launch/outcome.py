"""How a rank tells its supervisor that it is alive, and how it ended. Launchers lose both exit codes and messages."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import BaseModel, Field

from trainer.storage.files import write_whole

VARIABLE = "TRAINER_SUPERVISOR"


class Outcome(BaseModel):
    """The exit code and the last message of a rank or a start."""

    code: int
    message: str = ""
    is_cause: bool = False  # of a retryable end, which is otherwise taken to follow from another rank's
    time: float = Field(default_factory=time.time)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass(frozen=True)
class Mailbox:
    """A temporary folder on this node, with the job, and a file or two from each rank."""

    folder: Path

    @classmethod
    def of_this_rank(cls) -> "Mailbox | None":
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    @property
    def job(self) -> Path:
        return self.folder / "job.json"

    def register(self, name: str) -> None:
        write_whole(self.folder / f"{name}.pid", str(os.getpid()))

    def report(self, name: str, outcome: Outcome) -> None:
        write_whole(self.folder / f"{name}.outcome", outcome.model_dump_json())

    def pids(self) -> dict[str, int]:
        return {path.stem: int(path.read_text()) for path in self.folder.glob("*.pid")}

    def outcomes(self) -> dict[str, Outcome]:
        return {path.stem: Outcome.model_validate_json(path.read_bytes()) for path in self.folder.glob("*.outcome")}
