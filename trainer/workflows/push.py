"""Upload a run to the Hub, or one of its checkpoints as the repository's model."""

from pathlib import Path

from trainer.run.location import locate
from trainer.sync import publish
from trainer.workflows.results import open_result


def push(
    path: Path, step: int | str | None, repo: str | None, private: bool | None, replace: bool, trust_code: bool = False
) -> str:
    """Return the repository's address."""
    location = locate(path, step)
    if location.step is None and location.folder != location.run:
        return publish.push(location.run, repo, private, replace)
    result = open_result(location.run, step=location.step, trust_code=trust_code)
    return publish.push(location.run, repo, private, replace, model=result.final)
