"""What a report reads from a run directory. It takes no lock, so the run may be in progress."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.run.best import Criterion, comparable_lines
from trainer.run.evaluation import Evaluation, read_evaluation
from trainer.run.examples import Shown, read_examples
from trainer.run.location import final_step
from trainer.run.manifest import Manifest, require_manifest
from trainer.run.metrics import Line, read_metrics

# Told apart with any common kind of colour blindness (Okabe and Ito).
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


@dataclass(frozen=True)
class Record:
    name: str
    colour: str
    dashed: bool  # once the colours are used up
    manifest: Manifest
    lines: list[Line]
    examples: list[Shown]
    evaluation: Evaluation | None
    final_step: int | None  # whose weights final/ has, once the run has finished

    @property
    def steps(self) -> list[Line]:
        return [line for line in self.lines if "loss" in line]

    @property
    def best(self) -> Line | None:
        """The best evaluation by the run's criterion, of those that measured the same thing."""
        criterion = Criterion.of(self.manifest.recipe)
        return next(iter(criterion.ranked(comparable_lines(self.manifest, self.lines, criterion.metric))), None)

    @property
    def restarts(self) -> list[int]:
        """The step from which each later start went on."""
        return [start.step for start in self.manifest.starts[1:]]


def read_records(runs: Sequence[Path]) -> list[Record]:
    """Read each run, and name it by as much of its path as tells it from the others."""
    paths = {run.resolve(): run for run in runs}
    common = os.path.commonpath([path.parent for path in paths])
    records = []
    for index, (path, run) in enumerate(paths.items()):
        manifest = require_manifest(run)
        records.append(
            Record(
                name=str(path.relative_to(common)),
                colour=_COLOURS[index % len(_COLOURS)],
                dashed=index // len(_COLOURS) % 2 == 1,
                manifest=manifest,
                lines=read_metrics(run),
                examples=read_examples(run),
                evaluation=read_evaluation(run, manifest),
                final_step=final_step(run) if manifest.status == "finished" else None,
            )
        )
    return records
