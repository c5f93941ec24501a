"""Open a run directory for one start: begin it, or resume it if nothing that shapes the result has changed."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainer import errors
from trainer.console import say, warn
from trainer.errors import UnfitError
from trainer.recipe import credentials
from trainer.recipe.rewards import placeless
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints, reference
from trainer.run.manifest import Manifest, Memory, Start, read_manifest, require_manifest
from trainer.storage import files

STARTS_WITHOUT_PROGRESS = 5
START = "start.safetensors"  # the run's copy of the adapter that it starts from
SAMPLER = "vllm"  # the folder of the adapter that a server samples with
START_DECIDES = ("type", "rank", "alpha", "rslora", "targets", "layers", "train_modules")  # keys under `adapter`
_OURS = ("manifest.json", "recipe.yaml", "metrics.jsonl", "checkpoints", "final", START)
_EXTRAS = ("tensorboard", "wandb", "report.html", "examples.json", "eval.json", reference.NAME, SAMPLER)
# Where the models, the data and the template lie is free to change; what they hold is compared by hash.
_FREE = {
    "model": {"name", "revision", "trust_remote_code"},
    "objective": {"teacher", "teacher_revision"},
    "data": {
        "train",
        "eval",
        "revision",
        "chat_template",
        "template_date",
        "on_bad_row",
        "ignore",
        "transform",
        "on_changed_tokens",
    },
    "training": {"max_loss", "max_loss_patience"},  # which end a run, and change no step
}


def on_ranks(recipe: Recipe, ranks: int) -> Recipe:
    """Turn a batch size for each rank, in examples or in tokens, into one for all `ranks`."""
    for key in ("batch_size", "batch_tokens"):
        if (own := getattr(recipe.training, f"{key}_per_rank")) is not None:
            recipe = recipe.changed("training", **{key: own * ranks, f"{key}_per_rank": None})
    return recipe


def with_batch_of(recipe: Recipe, stored: Recipe) -> Recipe:
    """Replace a batch size for each rank by the one that the first start of a stored run has fixed."""
    for key in ("batch_size", "batch_tokens"):
        if getattr(recipe.training, f"{key}_per_rank") is not None:
            recipe = recipe.changed("training", **{key: getattr(stored.training, key), f"{key}_per_rank": None})
    return recipe


def recipe_differences(before: Recipe, now: Recipe) -> list[str]:
    before, now = credentials.without_credentials(before), credentials.without_credentials(now)
    lines, free = [], _FREE
    if before.adapter.start_from and now.adapter.start_from:  # which is compared by hash too
        free = _FREE | {"adapter": {"start_from", *START_DECIDES}}
    if before.training.batch_tokens and now.training.batch_tokens:  # which the first start has turned into examples
        free = free | {"training": {"batch_size", *_FREE["training"]}}
    for section in ("model", "adapter", "objective", "data", "training"):
        old, new = (getattr(recipe, section).model_dump(exclude=free.get(section)) for recipe in (before, now))
        if section == "objective" and before.objective.scored_by and now.objective.scored_by:
            # Where their files lie is free too. What those hold is compared by hash.
            old["rewards"], new["rewards"] = (placeless(recipe.objective.scored_by) for recipe in (before, now))
        lines += [
            f"{section}.{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)
        ]
    return lines


def differences(before: Manifest, now: Manifest) -> list[str]:
    """Everything that would make a resumed run another run."""
    lines = recipe_differences(before.recipe, now.recipe)
    if before.model.hash != now.model.hash:
        lines.append("the base model: " + " -> ".join(f"{m.name} ({m.hash[:12]})" for m in (before.model, now.model)))
    if before.teacher and now.teacher and before.teacher.hash != now.teacher.hash:
        lines.append("the teacher: " + " -> ".join(f"{m.name} ({m.hash[:12]})" for m in (before.teacher, now.teacher)))
    if before.start_hash and now.start_hash and before.start_hash != now.start_hash:
        lines.append(f"adapter.start_from: {now.recipe.adapter.start_from} is not the adapter that the run began with")
    # After a failure the code may change, or a fault in it could be mended only by giving up the checkpoints.
    if before.objective_hash and before.objective_hash != now.objective_hash and before.status != "failed":
        lines.append(f"the objective's code has changed: {', '.join(_changed_plugins(before, now) or before.plugins)}")
    for split in before.data | now.data:
        old, new = before.data.get(split), now.data.get(split)
        if old is None or new is None or old.hash != new.hash:
            old_files, new_files = (pin.files if pin else {} for pin in (old, new))
            changed = [name for name in old_files | new_files if old_files.get(name) != new_files.get(name)]
            cause = ", ".join(changed[:4]) or "the same files give other tokens (see data.chat_template)"
            lines.append(f"the {'training' if split == 'train' else 'held-out'} data has changed: {cause}")
    return lines


def _changed_plugins(before: Manifest, now: Manifest) -> list[str]:
    return [place for place, digest in now.plugins.items() if digest not in before.plugins.values()]


def refusal(run: Path, lines: list[str]) -> UnfitError:
    listed = "".join(f"  {line}\n" for line in lines)
    return UnfitError(
        f"{run} holds a run that differs from this one:\n{listed}"
        f"To resume it, go back to its values: trainer train {run / 'recipe.yaml'}\n"
        f"To start a new run beside it, add output.dir={_unused(run, '-')}\n"
        "To start again here, add --restart, which moves the old run aside."
    )


def _unused(run: Path, joint: str) -> Path:
    run = run if run.name else run.absolute()
    return next(path for n in itertools.count(2) if not (path := run.with_name(f"{run.name}{joint}{n}")).exists())


class InUseError(UnfitError):
    """Another process holds the run's lock."""


@contextmanager
def writing(run: Path) -> Iterator[None]:
    """Refuse a start whose directory cannot be written to."""
    try:
        yield
    except OSError as error:
        advice = "Make room" if files.is_full(error) else f"Let user {os.getuid()} write there, or name another folder"
        raise UnfitError(f"output.dir: {run} cannot be written to ({error.strerror}). {advice}.") from error


@contextmanager
def locked(run: Path, wait: float = 1) -> Iterator[None]:
    """Hold the run's lock. The kernel releases it when its holder dies, so a dead run never blocks."""
    with writing(run):
        run.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(run / ".lock", thread_local=False).acquire(timeout=wait)
        except Timeout as error:
            raise InUseError(
                f"{run} is in use by a run that is still going.\nStop that one, or set another output.dir."
            ) from error
    with held:
        yield


def set_aside(run: Path) -> None:
    """Move a run's files to a folder beside it, or within it where it is a mount point or its parent is closed.

    The directory itself stays, as it is locked, and so do its logs.
    """
    if (run / "manifest.json").exists():
        target = _unused(run, ".old-")
        if files.mount_point(target.parent) != files.mount_point(run) or not os.access(target.parent, os.W_OK):
            target = _unused(run / "old", "-")
        with writing(run):
            target.mkdir()
            for path in sorted(run.iterdir(), key=lambda path: path.name == "manifest.json"):
                if path.name in (*_OURS, *_EXTRAS):
                    path.rename(target / path.name)
        say(f"The earlier run is now in {target}.")


def clear(run: Path) -> None:
    for name in reversed(_OURS):
        if (run / name).is_dir():
            files.remove_folder(run / name)
        (run / name).unlink(missing_ok=True)


def begin(run: Path, wanted: Manifest, start: dict[str, Any]) -> None:
    """Record a start. The caller holds the lock."""
    manifest = read_manifest(run)
    if manifest is None and (taken := [name for name in _OURS if (run / name).exists()]):
        raise UnfitError(
            f"output.dir: {run} holds {taken[0]} but is not a run, and nothing is overwritten. Name another."
        )
    if manifest is not None and (lines := differences(manifest, wanted)):
        raise refusal(run, lines)
    manifest = manifest or wanted
    if changed := _changed_plugins(manifest, wanted):
        warn(f"{', '.join(changed)} is new or has changed since the last start. The steps to come run the new code.")
    manifest.recipe, manifest.status = wanted.recipe, "running"
    manifest.data_summary = wanted.data_summary  # a run that came from the Hub has lost its text
    manifest.plugins, manifest.objective_hash = wanted.plugins, wanted.objective_hash
    manifest.starts.append(Start(step=checkpoints.newest_step(run), plugins=wanted.plugins, **start))
    try:
        manifest.write(run)
        files.write_whole(run / "recipe.yaml", manifest.recipe_text())
    except OSError as error:
        raise UnfitError(disk_message(error, run)) from error


def record_memory(run: Path, memory: Memory) -> None:
    manifest = require_manifest(run)
    manifest.starts[-1].memory = memory
    manifest.write(run)


def record_last_step(run: Path, step: int, stop_reason: str | None) -> None:
    manifest = require_manifest(run)
    manifest.steps, manifest.stop_reason = step, stop_reason
    manifest.write(run)


def mark_finished(run: Path) -> None:
    """As soon as final/ is whole, so that nothing after it, such as a slow upload, can undo the run."""
    manifest = require_manifest(run)
    manifest.status = "finished"
    manifest.write(run)


def end(run: Path, code: int, record: bool) -> int:
    """Record the start's exit code in the manifest, and return it."""
    manifest = read_manifest(run)
    if manifest is None:
        return code
    if record:
        manifest.starts[-1].exit_code = code
        if manifest.status != "finished":
            manifest.status = "stopped" if code in errors.STOPPED else "failed"
        with suppress(OSError):  # a full disk must not hide the error that it caused
            manifest.write(run)
    return code


def disk_message(error: BaseException, run: Path) -> str:
    cause, advice = "The disk is full", "Make room on the disk"
    if not files.is_full(error):
        cause, advice = f"Writing failed ({getattr(error, 'strerror', None) or error})", "Check the disk and its rights"
    return f"{cause} in {run}. Earlier checkpoints are whole.\n{advice}, and the same command resumes."
