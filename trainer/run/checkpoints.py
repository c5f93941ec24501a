"""Checkpoints on disk, which are whole or absent: listing, sealing, verifying and pruning. Tensors are the engine's."""

import re
import shutil
from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainer.console import warn
from trainer.errors import UnfitError
from trainer.run.manifest import FORMAT
from trainer.storage import files

STATE = "state.json"


class State(BaseModel):
    format: int = FORMAT
    step: int
    checksums: dict[str, str]  # XXH3-128 of each safetensors file


def name(step: int) -> str:
    """Return a checkpoint's path within its run."""
    return f"checkpoints/step-{step}"


def folder(run: Path, step: int) -> Path:
    return run / name(step)


def steps(run: Path) -> list[int]:
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "checkpoints").glob("step-*"))
    return sorted(int(match[1]) for match in found if match)


def newest_step(run: Path) -> int:
    return max(steps(run), default=0)


def seal(partial: Path, step: int) -> None:
    checksums = {path.name: files.file_digest(path) for path in sorted(partial.glob("*.safetensors"))}
    (partial / STATE).write_text(State(step=step, checksums=checksums).model_dump_json(indent=2) + "\n")


def read_state(checkpoint: Path) -> State:
    return State.model_validate_json((checkpoint / STATE).read_bytes())


def damage(run: Path, step: int) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it passes its checksums."""
    checkpoint = folder(run, step)
    try:
        state = read_state(checkpoint)
        if state.format > FORMAT:
            raise UnfitError(f"{checkpoint} has format {state.format}, from a later recipe-trainer. Upgrade.")
        if state.step != step or not state.checksums:
            return f"{STATE} does not describe step {step}"
        wrong = [file for file, checksum in state.checksums.items() if files.file_digest(checkpoint / file) != checksum]
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).name} is missing"
    except ValidationError:
        return f"{STATE} cannot be read"
    return f"{wrong[0]} does not match its checksum" if wrong else None


def newest_good_step(run: Path) -> int:
    """Return the step of the newest whole checkpoint, or 0.

    A damaged one is renamed, so that it is neither lost nor in the way. What a kill has left half written is removed.
    """
    for leftover in [files.aside(run / "final"), *(run / "checkpoints").glob(f".*{files.PARTIAL}")]:
        shutil.rmtree(leftover, ignore_errors=True)
    for step in reversed(steps(run)):
        cause = damage(run, step)
        if cause is None:
            return step
        set_aside(run, step, cause)
    return 0


def set_aside(run: Path, step: int, cause: str) -> None:
    kept = folder(run, step).with_name(f"damaged-{step}")
    if kept.exists():
        files.remove_folder(kept)
    folder(run, step).rename(kept)
    warn(f"{folder(run, step)} is damaged ({cause}). It is passed over, and kept as {kept.name}.")


def prune(run: Path, keep: int | None, spared: int | None = None) -> None:
    for step in steps(run)[:-keep] if keep else []:
        if step != spared:
            files.remove_folder(folder(run, step))
