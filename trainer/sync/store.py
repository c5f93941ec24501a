"""What a place that keeps a copy of a run must be able to do. A bucket and the Hub are the two kinds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import UnfitError
from trainer.run import metrics
from trainer.run.manifest import Manifest

RECORDS = (metrics.NAME, "recipe.yaml", "manifest.json")  # the manifest is last, since it makes a folder a run


@dataclass(frozen=True)
class StoredRun:
    """What a store holds."""

    manifest: Manifest | None
    steps: list[int]  # of its whole checkpoints, in order

    @property
    def is_finished(self) -> bool:
        return self.manifest is not None and self.manifest.status == "finished"

    def is_of(self, run_id: str) -> bool:
        return self.manifest is not None and self.manifest.id == run_id


class RunStore(ABC):
    """Keeps the run of one directory. Its methods raise UnfitError for a refusal, and RetryableError for trouble."""

    key: str  # of the recipe
    name: str
    is_required: bool  # it may hold the only copy of the run and of its logs, so a start fails unless they arrive

    def __init__(self, run: Path) -> None:
        self.run = run

    @abstractmethod
    def look(self, patient: bool = False) -> StoredRun:
        """Check the right to write, and tell what is there. Downloads are of what the last look found."""

    @abstractmethod
    def overwrite_error(self, stored: StoredRun, run_id: str | None, restart: bool) -> UnfitError | None:
        """Return an error if uploading the run `run_id`, or a new one, would replace something else."""

    @abstractmethod
    def download(self, name: str, folder: Path) -> None:
        """Copy a file or folder of the stored run, by its name in a run directory, into `folder` if it is there."""

    @abstractmethod
    def pass_over(self, step: int, cause: str) -> None:
        """Deal with a damaged checkpoint, so that the one before it can be tried."""

    @abstractmethod
    def set_aside(self) -> None:
        """Get the stored run out of a new one's way, for --restart."""

    @abstractmethod
    def is_behind(self) -> bool:
        """Tell whether the directory has something to upload."""

    @abstractmethod
    def upload(self, last: bool) -> None:
        """Upload what is new. `last` says that the start has ended."""

    @abstractmethod
    def failure_message(self, cause: str, last: bool) -> str:
        """Say what a failed upload means, and what happens next."""

    def download_logs(self) -> None:  # noqa: B027
        """Bring the logs and the count of deaths to an empty disk, if the store keeps them."""

    def upload_logs(self) -> None:  # noqa: B027
        """Upload the logs and the count of deaths, if the store keeps them."""

    def last_upload_seconds(self) -> float | None:
        """Return how long the end of a start waits for its upload. None is as long as it takes."""
        return None

    def close(self) -> None:  # noqa: B027
        """Remove what an unfinished upload has left on this disk."""
