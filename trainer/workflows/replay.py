"""Run a recorded run again, and compare the two."""

import math
from dataclasses import dataclass
from pathlib import Path

from trainer import errors
from trainer.errors import UnfitError
from trainer.launch.outcome import Outcome
from trainer.plan.machine import Machine
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints
from trainer.run.differences import differences, listed
from trainer.run.manifest import Manifest, this_environment
from trainer.run.metrics import losses, read_metrics

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Stage:
    """One run to repeat: the one that was asked for, or an ancestor, up to the step where the next took over."""

    manifest: Manifest
    recipe: Recipe
    output: Path
    last_step: int | None


def stage_of(manifest: Manifest, run: Path, output: Path, ancestor: int | None = None) -> Stage:
    """Plan the replay of `run`, or of one of its ancestors, counted from 0. Each goes on from the replay before it."""
    if output.resolve() == run.resolve():
        raise UnfitError(f"--output is the run itself. Name another folder, like {run}-replay.")
    if not losses(read_metrics(run)):
        raise UnfitError(f"{run} has taken no step, so there is nothing to compare with.")
    folder, last_step = output, None
    if ancestor is not None:
        own = manifest.lineage[ancestor]
        manifest = own.manifest.model_copy(update={"lineage": manifest.lineage[:ancestor]})
        folder, last_step = output / f"ancestor-{ancestor + 1}", own.step
    recipe = manifest.recipe.changed("output", dir=str(folder), trackers=[], hub_repo=None, remote=None)
    if manifest.lineage:
        before = checkpoints.folder(output / f"ancestor-{len(manifest.lineage)}", manifest.lineage[-1].step)
        recipe = recipe.changed("training", resume_from=str(before))
    return Stage(manifest, recipe, folder, last_step)


def require_replayable(recorded: Manifest, asked: Manifest) -> None:
    changes = differences(recorded, asked)
    if changes:
        raise UnfitError(f"The run cannot be replayed:\n{listed(changes)}Restore them.")


def replay_ranks(manifest: Manifest, machine: Machine) -> int:
    """Choose as many ranks as the run first had, as far as this machine goes, since dropout is drawn by rank."""
    return min(manifest.starts[0].world_size, len(machine.gpus) or machine.cores)


def environment_differences(manifest: Manifest, machine: Machine, ranks: int) -> list[str]:
    now = this_environment()
    current = now.versions | {"lock hash": now.lock_hash, "image": now.image, "ranks": ranks} | machine.model_dump()
    lines = []
    for start in manifest.starts:
        then = (
            start.versions
            | {"lock hash": start.lock_hash, "image": start.image, "ranks": start.world_size}
            | start.hardware
        )
        lines += [f"{key}: {then.get(key)} -> {value}" for key, value in current.items() if then.get(key) != value]
    return list(dict.fromkeys(lines))


def compare(run: Path, stage: Stage) -> Outcome:
    lines = [line for line in read_metrics(run) if stage.last_step is None or line["step"] <= stage.last_step]
    before, now = losses(lines), losses(read_metrics(stage.output))
    gaps = {step: abs(now.get(step, math.inf) - loss) / max(1.0, abs(loss)) for step, loss in before.items()}
    apart = [step for step, gap in gaps.items() if gap > TOLERANCE]
    if apart:
        step = apart[0]
        first = f"first in step {step}: {before[step]:.6f} then, {now.get(step, math.nan):.6f} now"
        message = f"The losses differ in {len(apart)} of {len(gaps)} steps, {first}."
        return Outcome(code=errors.FAILED, message=message)
    closeness = f"to {max(gaps.values()):.1e}" if any(gaps.values()) else "exactly"
    return Outcome(code=errors.FINISHED, message=f"The losses match {closeness}, in all {len(gaps)} steps.")
