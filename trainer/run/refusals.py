"""Word the refusal of a command that differs from the stored run, with each way on."""

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import UnfitError
from trainer.recipe.schema import Recipe
from trainer.run import continuation
from trainer.run.differences import Change, is_corrected, listed, only_tokens_differ
from trainer.run.directory import unused
from trainer.run.manifest import Manifest

_NEW_TOKENS = "data.on_changed_tokens=continue"
_CORRECTION = (
    "The data files are the same, but this version of recipe-trainer prepares them otherwise than the one that started "
    "the run, as it corrects how they were read or rendered."
)


@dataclass(frozen=True)
class Place:
    """A directory or a store that holds a run."""

    key: str  # of the recipe, which names it
    name: str
    manifest: Manifest
    step: int  # of its newest checkpoint


@dataclass(frozen=True)
class Command:
    recipe: Recipe
    words: Sequence[str]  # after `trainer train`


def of_run(place: Place, changes: list[Change], command: Command, asked: Manifest | None = None) -> UnfitError:
    """Refuse the `changes` of a command. With `asked`, new tokens from the same files get an offer of their own."""
    stored = place.manifest
    has_new_tokens = asked is not None and stored.status != "finished" and only_tokens_differ(stored, asked)
    offer = f"To go on from its checkpoint at step {place.step} with the new tokens, add {_NEW_TOKENS}"
    if asked is not None and has_new_tokens and is_corrected(stored, asked):
        old, new = stored.data_summary, asked.data_summary
        lines = [f"The tokens of the run in {place.name} have changed. {_CORRECTION}"]
        for key in ("examples", "tokens", "target_tokens"):
            lines.append(f"  {key.replace('_', ' ')}: {old[key]:,} then, {new[key]:,} now")
        lines += [
            offer,
            "To train on the corrected tokens from the start, add --restart, which moves the old run aside.",
        ]
        return UnfitError("\n".join(lines))
    ways = _ways_on(place)
    if place.step and place.key != "output.hub_repo" and not continuation.fixed(changes):
        going_on = shlex.join(_going_on(place, changes, command))
        ways.insert(0, f"To go on from its step {place.step:,} with the change, as a new run:\n  {going_on}")
    if has_new_tokens:
        ways.append(offer)
    where = place.name if place.key == "output.dir" else f"{place.key}: {place.name}"
    return UnfitError(f"{where} holds a run that differs from this one:\n{listed(changes)}" + "\n".join(ways))


def _going_on(place: Place, changes: list[Change], command: Command) -> list[str]:
    """Write the command again, so that it goes on from the stored run, and keeps its own run elsewhere."""
    output, training = command.recipe.output, command.recipe.training
    values: dict[str, object] = {continuation.KEY: place.name, "output.dir": unused(Path(output.dir).expanduser(), "-")}
    for key, name in (("output.remote", output.remote), ("output.hub_repo", output.hub_repo)):
        if name:
            values[key] = f"{name.rstrip('/')}-step-{place.step}"
    keys = {change.key for change in changes}
    if place.step >= place.manifest.steps:  # no step is left, unless the change makes the run longer
        if training.max_steps and "training.max_steps" not in keys:
            values["training.max_steps"] = 2 * place.step
        elif not training.max_steps and not keys & {"training.epochs", "data.train"}:
            values["training.epochs"] = math.ceil(training.epochs) + 1
    kept = [word for word in command.words if word.partition("=")[0] not in values]
    return ["trainer", "train", *kept, *(f"{key}={value}" for key, value in values.items())]


def _ways_on(place: Place) -> list[str]:
    if place.key != "output.dir":
        return [f"Go back to its values to resume it, name another {place.key}, or add --restart to start again there."]
    run = Path(place.name)
    return [
        f"To resume it, go back to its values: trainer train {run / 'recipe.yaml'}",
        f"To start a new run beside it, add output.dir={unused(run, '-')}",
        "To start again here, add --restart, which moves the old run aside.",
    ]


@contextmanager
def explaining_bad_rows(stored: Manifest | None, asked: Manifest) -> Iterator[None]:
    """Add the cause to a refusal of rows that a stopped run was trained on."""
    try:
        yield
    except UnfitError as error:
        if stored is None or not is_corrected(stored, asked) or not asked.data_summary["problems"]:
            raise
        advice = f"To go on from the run's checkpoint, do as the message says, and add {_NEW_TOKENS}"
        raise UnfitError(f"{error}\n{_CORRECTION}\n{advice}") from error
