"""Settle `training.resume_from`. A run takes its own copy of the checkpoint, and never writes to the source."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from trainer.batching.schedule import Schedule
from trainer.console import say
from trainer.data.corpus import Corpus
from trainer.errors import UnfitError
from trainer.recipe.schema import Recipe, ResumePoint
from trainer.run import checkpoints, directory, metrics
from trainer.run.best import kept_step
from trainer.run.continuation import KEY, require_carries_over, split_step
from trainer.run.differences import Change, differences
from trainer.run.manifest import Ancestor, Manifest, read_manifest
from trainer.storage import buckets, files
from trainer.sync.bucket import whole_steps

_RECORDS = ("manifest.json", metrics.NAME, *directory.KEPT_INPUTS)


@dataclass(frozen=True)
class Parent:
    """The run from whose checkpoint a new one goes on."""

    name: str  # its absolute path, or its address
    folder: Path  # which has its records: the run itself, or their copy in the cache
    manifest: Manifest
    step: int
    steps: list[int]  # of all its checkpoints

    def lines(self) -> list[metrics.Line]:
        return [line for line in metrics.read_metrics(self.folder) if line["step"] <= self.step]

    def checkpoint(self, step: int) -> Path:
        if buckets.is_url(self.name):
            return buckets.fetch(f"{self.name}/{checkpoints.name(step)}", KEY)[0]
        return checkpoints.folder(self.folder, step)


def records_folder(value: str) -> Path:
    """Return the folder with the records of the run that the key's `value` names, once `find_parent` has opened it."""
    name = split_step(value)[0]
    return buckets.Folder(name, KEY).cache if buckets.is_url(name) else Path(name).expanduser().resolve()


def find_parent(value: str, step: int | None = None) -> Parent:
    """Open the run that the key's `value` names, at the checkpoint that it names, or else `step`, or the newest."""
    name, named_step = split_step(value)
    folder = records_folder(value)
    if buckets.is_url(name):
        steps = whole_steps(buckets.fetch(name, KEY, lambda file: file in _RECORDS)[1])
    else:
        name, steps = str(folder), checkpoints.steps(folder)
    manifest = read_manifest(folder)
    if manifest is None:
        raise UnfitError(f"{KEY}: {name} is not a run. Name a run's directory, its address, or RUN/checkpoints/step-N.")
    if not steps:
        raise UnfitError(
            f"{KEY}: {name} has no checkpoint. Name a run that has one; a result alone serves as adapter.start_from "
            "or model.name, with a fresh optimizer."
        )
    step = named_step or step or steps[-1]
    if step not in steps:
        raise UnfitError(f"{KEY}: {name} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
    return Parent(name, folder, manifest, step, steps)


def with_resume_point(recipe: Recipe, parent: Parent, corpus: Corpus) -> Recipe:
    """Record where the run goes on: after the parent's last example, or at the beginning of new data."""
    theirs, step = parent.manifest, parent.step
    rates = [line["learning_rate"] for line in parent.lines() if line["step"] == step and "learning_rate" in line]
    if not rates:
        raise UnfitError(f"{KEY}: the {metrics.NAME} of {parent.name} lacks step {step}. Restore that file.")
    is_same_data = corpus.train.digest == theirs.data["train"].hash
    epoch, example = Schedule.of(theirs.recipe, len(corpus.train)).place_after(step) if is_same_data else (0, 0)
    point = ResumePoint(step=step, epoch=epoch, example=example, learning_rate=rates[-1])
    recipe = recipe.changed("training", resumed_at=point)
    if len(corpus.train) and Schedule.of(recipe, len(corpus.train)).steps <= step:
        longer = f"training.max_steps={2 * step}" if recipe.training.max_steps else f"training.epochs={epoch + 1}"
        raise UnfitError(
            f"{KEY}: {parent.name} is at step {step:,} already, and this run would end no later. "
            f"Its length counts from the first run's beginning, so raise it, as with {longer}"
        )
    place = f"in epoch {epoch + 1}, after {example:,} of its examples" if is_same_data else "at the start of new data"
    say(f"Going on from step {step:,} of {parent.name}, {place}")
    return recipe


def lineage_of(asked: Manifest, parent: Parent) -> list[Ancestor]:
    """Return the new run's ancestors, or refuse what cannot carry over from the last of them."""
    theirs = parent.manifest
    changes = differences(theirs, asked)
    if not changes and theirs.trainable_parameters != asked.trainable_parameters:
        counts = f"{theirs.trainable_parameters:,} -> {asked.trainable_parameters:,}"
        changes.append(Change("adapter.targets", f"the trained parameters: {counts}"))
    require_carries_over(parent.name, theirs, changes)
    own = theirs.public().model_copy(update={"lineage": []})
    return [*theirs.lineage, Ancestor(run=parent.name, step=parent.step, changes=list(map(str, changes)), manifest=own)]


def stage_checkpoint(parent: Parent, manifest: Manifest, run: Path) -> list[str]:
    """Gather what the run of `manifest` takes over in its staging folder, and return the names to move in."""
    staging = directory.staging_folder(run)
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        manifest.write(staging)
        files.write_whole(staging / metrics.NAME, "".join(json.dumps(line) + "\n" for line in parent.lines()))
        best = kept_step(staging, [step for step in parent.steps if step <= parent.step])
        steps = sorted({best or parent.step, parent.step})
        for step in steps:
            shutil.copytree(parent.checkpoint(step), checkpoints.folder(staging, step), copy_function=_link_or_copy)
            cause = checkpoints.damage(staging, step)
            if cause:
                raise UnfitError(
                    f"{KEY}: step {step} of {parent.name} is damaged ({cause}). "
                    f"Name an earlier one, as {parent.name}/checkpoints/step-N."
                )
    except (OSError, UnfitError) as error:
        shutil.rmtree(staging, ignore_errors=True)
        if isinstance(error, UnfitError):
            raise
        raise UnfitError(
            f"{KEY}: step {parent.step} of {parent.name} cannot be copied to {run} ({error}).\n"
            "If that run has just pruned it, run the command again."
        ) from error
    return [metrics.NAME, *map(checkpoints.name, steps)]


def _link_or_copy(source: str, target: str) -> None:
    """Share the file where the disk allows it, since a checkpoint's files are never changed in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        files.sync(Path(target))
