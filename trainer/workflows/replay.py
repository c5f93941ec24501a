"""Run a recorded run again, and compare the two."""

from pathlib import Path

from trainer import errors
from trainer.errors import UnfitError
from trainer.launch.outcome import Outcome
from trainer.plan.machine import Machine
from trainer.recipe.schema import Recipe
from trainer.run.differences import differences, listed
from trainer.run.manifest import Manifest, this_environment
from trainer.run.metrics import losses, read_metrics

TOLERANCE = 1e-4


def replay_recipe(manifest: Manifest, run: Path, output: Path) -> Recipe:
    if output.resolve() == run.resolve():
        raise UnfitError(f"--output is the run itself. Name another folder, like {run}-replay.")
    if not losses(read_metrics(run)):
        raise UnfitError(f"{run} has taken no step, so there is nothing to compare with.")
    return manifest.recipe.changed("output", dir=str(output), trackers=[], hub_repo=None, remote=None)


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


def compare(run: Path, output: Path) -> Outcome:
    before, now = losses(read_metrics(run)), losses(read_metrics(output))
    gaps = {step: abs(now[step] - loss) / max(1.0, abs(loss)) for step, loss in before.items()}
    if apart := [step for step, gap in gaps.items() if gap > TOLERANCE]:
        step = apart[0]
        first = f"first in step {step}: {before[step]:.6f} then, {now[step]:.6f} now"
        message = f"The losses differ in {len(apart)} of {len(gaps)} steps, {first}."
        return Outcome(code=errors.FAILED, message=message)
    closeness = f"to {max(gaps.values()):.1e}" if any(gaps.values()) else "exactly"
    return Outcome(code=errors.FINISHED, message=f"The losses match {closeness}, in all {len(gaps)} steps.")
