"""Upload a run to the Hub, or one of its checkpoints as the repository's model."""

from pathlib import Path

from trainer.console import say, size
from trainer.errors import RetryableError, TrainerError, UnfitError
from trainer.run import checkpoints
from trainer.run.location import locate
from trainer.run.manifest import require_manifest
from trainer.sync.hub import HubStore
from trainer.sync.hub_files import Upload
from trainer.workflows.results import open_result


def push(
    path: Path, step: int | str | None, repo: str | None, private: bool | None, replace: bool, trust_code: bool = False
) -> str:
    """Return the repository's address."""
    location = locate(path, step)
    if location.step is None and location.folder != location.run:
        return _upload(location.run, repo, private, replace)
    result = open_result(location.run, step=location.step, trust_code=trust_code)
    return _upload(location.run, repo, private, replace, model=result.final)


def _upload(run: Path, repo: str | None, private: bool | None, replace: bool, model: Path | None = None) -> str:
    """Upload the run, or with `model` that folder as its result."""
    manifest = require_manifest(run)
    output, step = manifest.recipe.output, checkpoints.newest_step(run)
    name = repo or output.hub_repo
    if manifest.smoke:
        raise UnfitError(f"{run} is a smoke run on random weights, and those are never uploaded.")
    if name is None:
        raise UnfitError(f"{run} has no output.hub_repo. Name a repository with --repo NAME.")
    if manifest.status != "finished" and not step:
        raise UnfitError(f"{run} has neither a result nor a checkpoint yet, so there is nothing to upload.")
    store = HubStore(run, name, output.hub_private if private is None else private, "--repo")
    try:
        upload = Upload.of(run, 0 if model else step, model)
        store.look()
        what = "the result" if upload.is_finished else f"the checkpoint of step {step:,}, as the run is not finished"
        say(f"Uploading {what} ({size(upload.size)})")
        store.send(upload, replace)
    except (RetryableError, OSError) as error:
        raise TrainerError(f"The upload failed: {error}\nNothing is lost; the same command tries again.") from None
    return store.url
