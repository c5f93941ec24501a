"""Lock a run directory, and record a start and its end in it, without touching a file that is not the run's."""

import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer import errors
from trainer.console import say, warn
from trainer.errors import UnfitError
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints, reference
from trainer.run.manifest import Manifest, Memory, Start, read_manifest, require_manifest
from trainer.storage import files

START = "start.safetensors"  # the run's copy of the adapter that it starts from
SAMPLER = "vllm"  # the folder of the adapter that a server samples with
# The keys under `adapter` that the adapter which a run starts from decides.
START_DECIDES = (
    "type",
    "rank",
    "alpha",
    "rank_pattern",
    "alpha_pattern",
    "rslora",
    "targets",
    "layers",
    "train_modules",
)
KEPT_INPUTS = (START, "trained_rows.npy")  # a start writes these, and they travel with the checkpoints
# What a run writes, replaces or removes. The manifest, which makes the folder a run, comes last.
_OWN = (
    *("final", "checkpoints", *KEPT_INPUTS, reference.NAME, SAMPLER),
    *("report.html", "examples.json", "eval.json", "metrics.jsonl", "recipe.yaml", "manifest.json"),
)
MOVED_BY_RESTART = ("tensorboard", "wandb", *_OWN)  # trackers only add to their folders


def on_ranks(recipe: Recipe, ranks: int) -> Recipe:
    """Turn a batch size for each rank, in examples or in tokens, into one for all `ranks`."""
    for key in ("batch_size", "batch_tokens"):
        own = getattr(recipe.training, f"{key}_per_rank")
        if own is not None:
            recipe = recipe.changed("training", **{key: own * ranks, f"{key}_per_rank": None})
    return recipe


def with_batch_of(recipe: Recipe, stored: Recipe) -> Recipe:
    """Replace a batch size for each rank by the one that the first start of a stored run has fixed."""
    for key in ("batch_size", "batch_tokens"):
        if getattr(recipe.training, f"{key}_per_rank") is not None:
            recipe = recipe.changed("training", **{key: getattr(stored.training, key), f"{key}_per_rank": None})
    return recipe


def unused(run: Path, joint: str) -> Path:
    """Return the first of NAME-2, NAME-3 and so on that does not exist, with `joint` for the hyphen."""
    run = run if run.name else run.absolute()
    paths = (run.with_name(f"{run.name}{joint}{number}") for number in itertools.count(2))
    return next(path for path in paths if not path.exists())


class InUseError(UnfitError):
    """Another process holds the run's lock."""


@contextmanager
def writing(run: Path) -> Iterator[None]:
    """Refuse a start whose directory cannot be written to."""
    try:
        yield
    except OSError as error:
        advice = "Make room" if files.is_full(error) else f"Let user {os.getuid()} write there, or name another folder"
        message = f"output.dir: {run} cannot be written to ({error.strerror}). {advice}."
        raise UnfitError(message + files.docker_user_advice(error)) from error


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
        target = unused(run, ".old-")
        if files.mount_point(target.parent) != files.mount_point(run) or not os.access(target.parent, os.W_OK):
            target = unused(run / "old", "-")
        with writing(run):
            target.mkdir()
            for name in MOVED_BY_RESTART:
                if os.path.lexists(run / name):
                    (run / name).rename(target / name)
        say(f"The earlier run is now in {target}.")


def clear(run: Path) -> None:
    """Remove a run that is there to be replaced."""
    for name in _OWN:
        if (run / name).is_dir():
            files.remove_folder(run / name)
        (run / name).unlink(missing_ok=True)


def require_run_or_free(run: Path) -> None:
    """Refuse a folder that is not a run, and has a file of a name that a run would write."""
    taken = [name for name in _OWN if os.path.lexists(run / name)]
    if taken and "manifest.json" not in taken:
        raise UnfitError(
            f"output.dir: {run} holds {taken[0]} but is not a run, and nothing is overwritten. "
            f"Name another, like output.dir={run / 'run'}"
        )


def staging_folder(run: Path) -> Path:
    """Return the hidden folder in which files from elsewhere are gathered, until they are whole."""
    return files.aside(run / "fetched")


def move_in(run: Path, names: Sequence[str]) -> None:
    """Move those of `names` that the staging folder has into the run, in order, and remove that folder."""
    staging = staging_folder(run)
    for name in names:
        if (staging / name).exists():
            shutil.rmtree(run / name, ignore_errors=True)  # from a move that was interrupted
            (run / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(run / name)
    shutil.rmtree(staging)


def begin(run: Path, asked: Manifest, start: Start) -> None:
    """Record a start of the run that the directory holds, or else of `asked`. The caller holds the lock."""
    manifest = read_manifest(run) or asked
    changed = manifest.changed_plugins(asked)
    if changed:
        warn(f"{', '.join(changed)} is new or has changed since the last start. The steps to come run the new code.")
    manifest.recipe, manifest.status = asked.recipe, "running"
    manifest.data_summary = asked.data_summary  # a run that came from the Hub has lost its text
    manifest.plugins, manifest.objective_hash = asked.plugins, asked.objective_hash
    manifest.starts.append(start)
    try:
        manifest.write(run)
        files.write_whole(run / "recipe.yaml", manifest.recipe_text())
        if os.path.lexists(run / "final"):  # it is written anew, and may hold what someone has added
            kept = (run / "final").rename(unused(run / "final", ".old-"))
            say(f"The earlier final/ is now {kept}.")
    except OSError as error:
        raise UnfitError(disk_message(error, run)) from error


def record_new_tokens(run: Path, asked: Manifest) -> None:
    """Let the stored run take the tokens that its files give now."""
    manifest, step = require_manifest(run), checkpoints.newest_step(run)
    warn(f"the run goes on from step {step} with other tokens than before, so it cannot be replayed.")
    manifest.data, manifest.steps = asked.data, asked.steps
    manifest.tokens_changed_at.append(step)
    manifest.write(run)


def record_memory(run: Path, memory: Memory) -> None:
    manifest = require_manifest(run)
    manifest.starts[-1].memory = memory
    manifest.write(run)


def record_last_step(run: Path, step: int, stop_reason: str | None) -> None:
    manifest = require_manifest(run)
    manifest.steps, manifest.stop_reason = step, stop_reason
    manifest.write(run)


def mark_finished(run: Path) -> None:
    """Call the run finished as soon as final/ is whole, so that nothing after it, like a slow upload, can undo it."""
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
