"""Settle `adapter.start_from`. A run keeps its own copy, and so resumes whatever becomes of the source."""

import shutil
import uuid
from pathlib import Path

from trainer.console import say
from trainer.errors import UnfitError
from trainer.recipe.schema import Recipe
from trainer.run.differences import as_started
from trainer.run.directory import START, disk_message
from trainer.run.manifest import Manifest
from trainer.storage import files


def with_start(
    recipe: Recipe, earlier: Manifest | None = None, folder: Path | None = None
) -> tuple[Recipe, Path | None]:
    """Return the recipe with the starting adapter's settings, tokens and template, and a file of its tensors.

    `folder` is that of the run `earlier`, where it is not output.dir.
    """
    name = recipe.adapter.start_from
    if name is None:
        return recipe, None
    own = (folder or Path(recipe.output.dir).expanduser().absolute()) / START
    if (
        earlier
        and earlier.recipe.adapter.start_from in (name, str(Path(name).expanduser().absolute()))
        and own.is_file()
    ):
        say(f"Starting from the run's own copy of {name}")
        return as_started(recipe, earlier.recipe), own
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from trainer.engine.checkpoint.start_from import read_start

    start = read_start(recipe, earlier.model.revision if earlier else None)
    say(f"Starting from {name}, with its rank ({start.recipe.adapter.rank}), alpha and targets")
    partial = files.cache_folder() / "adapters" / f".{uuid.uuid4().hex}{files.PARTIAL}"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        save_file(start.tensors, partial)
        path = partial.replace(partial.with_name(f"{files.file_digest(partial)}.safetensors"))
    except (OSError, SafetensorError) as error:
        raise UnfitError(f"{partial.parent} cannot be written to ({error}). Set TRAINER_CACHE.") from error
    return start.recipe, path


def keep_start(start: Path | None, run: Path) -> None:
    if start is not None and not (run / START).is_file():
        try:
            files.sync(shutil.copyfile(start, files.aside(run / START)))
            files.aside(run / START).replace(run / START)
        except OSError as error:
            raise UnfitError(disk_message(error, run)) from error
