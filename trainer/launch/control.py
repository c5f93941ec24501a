"""What code inside a run needs of it: the step, the other ranks, and the ways to end the run without losing work."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

from safetensors import SafetensorError

from trainer.batching.schedule import Schedule
from trainer.data.corpus import Corpus
from trainer.errors import FAILED, AgreedError, StoppedError, TrainerError
from trainer.launch.watch import Watch
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints
from trainer.run.directory import disk_message

T = TypeVar("T")
SLOW_SECONDS = 3600  # for what may rightly take long: nodes meeting, loading, and saving


class Ranks(Protocol):
    """The ranks of a run. Every rank must make the same calls in the same order, except to `stop_requested`."""

    rank: int
    size: int

    @property
    def is_main(self) -> bool: ...

    def total(self, values: list[float]) -> list[float]: ...

    def largest(self, value: int) -> int: ...

    def from_main(self, value: T) -> T: ...

    def from_all(self, value: T) -> list[T]: ...

    def stop_requested(self, own_signal: int) -> bool: ...


@dataclass
class RunControl:
    """Says where a run stands, and ends it. The step loop owns it, and lends it to sources and objectives."""

    run: Path
    recipe: Recipe
    corpus: Corpus
    schedule: Schedule
    world: Ranks
    watch: Watch
    save: Callable[[], None]  # writes a checkpoint of `step`, unless there is one
    last_step: int
    step: int = 0  # the last one that was completed
    has_failed: bool = False

    def fail(self, fault: str, exit_code: int = FAILED) -> NoReturn:
        """Save the last completed step, and end the run for a fault outside the trainer. Every rank must call it."""
        self.has_failed = True
        error = AgreedError(f"{fault}\n{self._save_to_end()}; once that is mended, the same command resumes.")
        error.exit_code = exit_code
        raise error

    def end_on_signal(self) -> NoReturn:
        """Save the last completed step, and end the run, once the ranks have agreed that one was signalled."""
        number = self.world.largest(self.watch.signal)
        raise StoppedError(number, f"{self._save_to_end()}; the same command resumes.")

    def _save_to_end(self) -> str:
        """Save the last completed step, and say where it is."""
        self.save()
        folder = checkpoints.folder(self.run, self.step)
        return f"Step {self.step} is saved in {folder}" if self.step else "No step was completed"

    def within(self, seconds: float, doing: str) -> AbstractContextManager[None]:
        """End the run if its ranks make no progress for this long. A single rank waits for nobody, and has no limit."""
        return self.watch.expecting_progress(doing, seconds if self.world.size > 1 else None)

    def slow(self, doing: str) -> AbstractContextManager[None]:
        """Allow an hour without progress, or `execution.timeout_seconds` if that is more."""
        return self.within(max(SLOW_SECONDS, self.recipe.execution.timeout_seconds), doing)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failed write to the run's directory into a message about the disk."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise TrainerError(disk_message(error, self.run)) from error
