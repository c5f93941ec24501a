"""Where a step's examples come from. The step loop asks a source, and never reads the corpus for them itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.batching.schedule import Schedule
from trainer.data.corpus import Split
from trainer.data.examples import Example, StepItem


class ExampleSource(Protocol):
    """Gives the examples of step n, counted from 1, and the same ones on every rank."""

    @property
    def on_policy(self) -> bool:
        """Whether the examples depend on the weights, as sampled replies do.

        Such a source is asked in the main thread, after the step before. Any other is asked a step ahead, in a thread.
        """

    def examples(self, step: int) -> Sequence[StepItem]: ...

    def figures(self) -> dict[str, Any]:
        """Return what the step's line should say of the examples that were given last."""

    def origins(self, step: int) -> list[str]:
        """Return the file and line of each row behind the step, for messages."""


@dataclass(frozen=True)
class CorpusSource:
    """Reads prepared examples in the schedule's order."""

    split: Split
    schedule: Schedule
    on_policy = False

    def examples(self, step: int) -> list[Example]:
        return [self.split[position] for position in self.schedule.positions(step)]

    def figures(self) -> dict[str, Any]:
        return {}

    def origins(self, step: int) -> list[str]:
        return [self.split.source(position) for position in sorted(self.schedule.positions(step))]
