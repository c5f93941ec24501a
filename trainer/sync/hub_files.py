"""Which of a run's files go to the Hub, and under which names. No text of the data and no credential is among them."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainer.recipe import credentials
from trainer.report.card import with_evaluation
from trainer.run import checkpoints, directory, metrics
from trainer.run.best import kept_step
from trainer.run.evaluation import read_evaluation
from trainer.run.manifest import Manifest, read_manifest, require_manifest

FOLDER = "run"
_STATE = re.compile(rf"{FOLDER}/checkpoints/step-(\d+)/{re.escape(checkpoints.STATE)}")


def checkpoint_steps(names: list[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_STATE.fullmatch, names) if match)


def is_checkpoint_file(name: str) -> bool:
    """Tell whether a file is needed only to resume, and so stays off the main branch."""
    return name.startswith(f"{FOLDER}/checkpoints/") or name in [f"{FOLDER}/{kept}" for kept in directory.KEPT_INPUTS]


@dataclass(frozen=True)
class Upload:
    """A run's files at one moment, by their names in the repository."""

    run_id: str
    step: int  # of the checkpoint; 0 without one
    is_finished: bool
    contents: dict[str, Path | bytes]

    @classmethod
    def of(cls, run: Path, step: int, model: Path | None = None) -> "Upload":
        """Gather the run as it is now, with `model` in place of final/."""
        manifest = require_manifest(run).public()
        is_finished = manifest.status == "finished" or model is not None
        contents: dict[str, Path | bytes] = {
            f"{FOLDER}/manifest.json": manifest.text().encode(),
            f"{FOLDER}/recipe.yaml": manifest.recipe_text().encode(),
            f"{FOLDER}/{metrics.NAME}": metrics.without_text(run),
        }
        if step:
            contents |= {f"{FOLDER}/{path.relative_to(run).as_posix()}": path for path in _to_resume(run, step)}
        if is_finished:
            contents |= _result(run, manifest, model)
        return cls(manifest.id, step, is_finished, contents)

    @property
    def size(self) -> int:
        return sum(len(item) if isinstance(item, bytes) else item.stat().st_size for item in self.contents.values())


def _to_resume(run: Path, step: int) -> list[Path]:
    paths = list(checkpoints.folder(run, step).iterdir())
    best = kept_step(run)
    if best and best < step:  # final/ is made of it
        paths += checkpoints.folder(run, best).iterdir()
    return paths + [run / name for name in directory.KEPT_INPUTS if (run / name).is_file()]


def _result(run: Path, manifest: Manifest, model: Path | None) -> dict[str, Path | bytes]:
    final = model or run / "final"
    found = {path.relative_to(final).as_posix(): path for path in final.rglob("*") if path.is_file()}
    contents: dict[str, Path | bytes] = {name: path for name, path in found.items() if not name.startswith(".")}
    card = (final / "README.md").read_text(encoding="utf-8")
    own = read_manifest(final)
    if own is not None:  # an earlier release wrote it with quotes of rows
        contents["manifest.json"] = own.public().text().encode()
    for secret in credentials.typed_in(require_manifest(run).recipe):  # and its card with the options as typed
        card = card.replace(secret, "[redacted]")
    evaluation = None if model else read_evaluation(run, manifest)
    if evaluation is not None:
        evaluation = evaluation.model_copy(update={"notes": []})  # they can quote rows
    contents["README.md"] = with_evaluation(card, evaluation).encode()
    return contents
