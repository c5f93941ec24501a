"""Find the weights that a user means by RUN: a run's final/, one of its checkpoints, or a final/ that was copied."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainer.console import say, warn
from trainer.errors import UnfitError
from trainer.run import checkpoints
from trainer.run.best import Criterion, best_saved, lines_to_rank
from trainer.run.manifest import read_manifest, require_manifest


@dataclass(frozen=True)
class Location:
    run: Path  # the folder with the manifest
    step: int | None = None  # of a checkpoint; None for the result

    @property
    def folder(self) -> Path:
        if self.step is not None:
            return checkpoints.folder(self.run, self.step)
        return self.run if _is_result(self.run) else self.run / "final"


def _is_result(folder: Path) -> bool:
    return (folder / "generation_config.json").is_file() and not (folder / "final").is_dir()


def final_step(run: Path) -> int:
    """Return the step whose weights final/ has. Its own manifest tells; results of earlier releases have none."""
    return (read_manifest(run / "final") or require_manifest(run)).steps


def locate(path: Path, step: int | str | None = None) -> Location:
    """`step` is a number, "best", or None for what `path` itself names."""
    named = re.fullmatch(r"step-(\d+)", path.name) if path.absolute().parent.name == "checkpoints" else None
    if named and step is not None:
        raise UnfitError(f"{path} is a checkpoint already. Leave --step out, or name the run.")
    if named:
        path, step = (path.parents[1] if len(path.parents) > 1 else path.absolute().parents[1]), int(named[1])
    elif path.name == "final" and (path.parent / "manifest.json").is_file():
        path = path.parent
    elif _is_result(path) and not (path / "manifest.json").is_file():
        raise UnfitError(
            f"{path} holds a model but no manifest.json. If it is a run's final/, copy that run's manifest.json in."
        )
    require_manifest(path)
    if step is None:
        return Location(path)
    if step == "best":
        step = _best(path)
    if not str(step).isdecimal():
        raise UnfitError(f'--step: "{step}" is neither a step\'s number nor "best".')
    if Location(path).folder.is_dir() and int(step) == final_step(path):
        return Location(path)
    if int(step) not in checkpoints.steps(path):
        raise UnfitError(f"{path} has no checkpoint of step {step}. {saved_steps(path)}")
    if cause := checkpoints.damage(path, int(step)):
        raise UnfitError(f"{checkpoints.folder(path, int(step))} is damaged ({cause}). {saved_steps(path)}")
    return Location(path, int(step))


def saved_steps(run: Path) -> str:
    steps = ", ".join(map(str, checkpoints.steps(run)))
    return f"For a checkpoint, add --step with one of {steps}." if steps else "It has no checkpoint."


def _best(run: Path) -> int:
    recipe = require_manifest(run).recipe
    if recipe.evaluation.best and Location(run).folder.is_dir():
        return final_step(run)
    criterion = Criterion.of(recipe)
    if (saved := best_saved(run, criterion)) is None:
        raise UnfitError(f"--step best: no checkpoint of {run} has been evaluated. {saved_steps(run)}")
    if (best := criterion.ranked(lines_to_rank(run, criterion))[0])["step"] != saved["step"]:
        warn(f"step {best['step']} was better, but has no checkpoint. A run with evaluation.best keeps its best.")
    say(f"The best checkpoint is that of step {saved['step']}: {criterion.metric} {saved[criterion.metric]:.4f}")
    return int(saved["step"])
