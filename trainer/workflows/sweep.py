"""Train a recipe at every point of a grid, one run after another, and rank the runs."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel

from trainer.console import complain, quietly, say
from trainer.data.corpus import Split
from trainer.errors import StoppedError, TrainerError, UnfitError
from trainer.launch.child import run_in_child
from trainer.launch.topology import find_topology
from trainer.plan.machine import this_machine
from trainer.recipe import text
from trainer.recipe.schema import Recipe
from trainer.report import write_report
from trainer.run.best import Criterion, definition, is_loss
from trainer.run.differences import differences, listed
from trainer.run.final import has_whole_result
from trainer.run.location import final_step
from trainer.run.manifest import read_manifest
from trainer.run.metrics import read_metrics
from trainer.storage.files import value_digest
from trainer.workflows.preflight.check import preflight, require_fit_data
from trainer.workflows.preflight.pins import pinned
from trainer.workflows.recipes import runnable_recipe
from trainer.workflows.record import manifest_of

MOST_RUNS = 256
_BY_A_TASK_METRIC = "A task metric ranks any runs: add evaluation.metrics=[rouge_l] evaluation.best=eval_rouge_l."
_PLAIN = re.compile(r"[A-Za-z0-9_.,=+-]{1,100}")


class Entry(BaseModel):
    run: Path
    values: dict[str, Any]
    score: float | None = None  # of the weights in its final/
    step: int | None = None
    error: str | None = None


class Sweep(BaseModel):
    figure: str
    higher_is_better: bool
    runs: list[Entry]  # the best first
    report: Path | None

    def table(self) -> list[list[str]]:
        rows = [["", self.figure, "step", *self.runs[0].values, "run"]]
        for place, entry in enumerate(self.runs, 1):
            score = "failed" if entry.error else "none" if entry.score is None else f"{entry.score:.4f}"
            rows.append(
                [str(place), score, str(entry.step or ""), *map(_written, entry.values.values()), str(entry.run)]
            )
        return rows


@dataclass(frozen=True)
class _Point:
    entry: Entry
    overrides: list[str]
    recipe: Recipe


@dataclass(frozen=True)
class _Checked:
    is_finished: bool
    targets: str  # a hash of the held-out tokens that the loss is over


def sweep(name: str, overrides: Sequence[str], over: Sequence[str], nproc: int | None, smoke: bool) -> Sweep:
    """Check every run before the first starts. A run that fails is listed as such, and the others go on."""
    grid = _grid(over)
    base = runnable_recipe(name, overrides, smoke)
    root = Path(base.output.dir).expanduser()
    if (root / "manifest.json").exists():
        raise UnfitError(f"{root} holds a run, and a sweep needs a folder of its own. Add output.dir={root}-sweep.")
    if base.output.hub_repo is not None:
        raise UnfitError(
            "A repository holds one run. Add output.hub_repo=null, and `trainer push` the best afterwards."
        )
    combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    points = [_point(name, overrides, values, base, smoke) for values in combinations]
    criterion = _common_criterion([point.recipe for point in points])

    checked = [_check(point, nproc, smoke) for point in points]
    if is_loss(criterion.metric) and len({each.targets for each in checked}) > 1:
        raise UnfitError(
            f"--over: the runs' held-out targets are not the same tokens, so their {criterion.metric} cannot be "
            f"ranked.\nGive them one data.eval, tokenizer and length limit. {_BY_A_TASK_METRIC}"
        )
    unfinished = [point for point, each in zip(points, checked, strict=True) if not each.is_finished]
    say(f"Sweep: {len(points)} runs, of which {len(points) - len(unfinished)} are finished already and skipped")
    flags = [f"--config={name}"]
    if nproc:
        flags.append(f"--nproc={nproc}")
    if smoke:
        flags.append("--smoke")
    for number, point in enumerate(unfinished, 1):
        say(f"Run {number} of {len(unfinished)}: {point.entry.run}")
        try:
            run_in_child(["train", *flags, "--", *point.overrides])
        except StoppedError:
            raise
        except TrainerError as error:
            complain(f"{point.entry.run} has failed, and the sweep goes on: {error}")
            point.entry.error = str(error)
    return _ranked([point.entry for point in points], criterion, root)


def _common_criterion(recipes: list[Recipe]) -> Criterion:
    """Return what ranks the runs, which must measure the same thing in each."""
    criterion, *others = {Criterion.of(recipe) for recipe in recipes}
    if others:
        raise UnfitError("--over: all runs must be ranked by the same metric. Give evaluation.best one value.")
    if len({definition(recipe, criterion.metric) for recipe in recipes}) > 1:
        accuracies = {definition(recipe, "reward_accuracy") for recipe in recipes}
        has_accuracy = len(accuracies) == 1 and recipes[0].objective.kind.judges_answers
        raise UnfitError(
            f"--over: these values change what {criterion.metric} measures, so it cannot rank the runs.\n"
            + ("Add evaluation.best=eval_reward_accuracy. " if has_accuracy else "")
            + _BY_A_TASK_METRIC
        )
    return criterion


def _grid(over: Sequence[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for word in over:
        key, _, written = word.partition("=")
        values = text.parse(written, f'--over "{word}"')
        if not isinstance(values, list) or not values:
            raise UnfitError(f"--over \"{word}\" lists no values. Write it like --over 'adapter.rank=[8,16]'.")
        if key in grid or len(set(map(_written, values))) < len(values):
            raise UnfitError(f'--over "{word}" repeats a key or a value. Name each once.')
        if key in ("output", "output.dir"):
            raise UnfitError(f"--over: {key} cannot vary, since the sweep names each run's folder.")
        grid[key] = values
    runs = math.prod(map(len, grid.values()))
    if runs > MOST_RUNS:
        raise UnfitError(f"--over: these values make {runs:,} runs, and a sweep has at most {MOST_RUNS:,}. Give fewer.")
    return grid


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _point(name: str, overrides: Sequence[str], values: dict[str, Any], base: Recipe, smoke: bool) -> _Point:
    """Name the run's folder by its values alone, so that a wider grid finds the runs of a narrower one."""
    label = ",".join(f"{key.rpartition('.')[2]}={_written(values[key])}" for key in sorted(values))
    if not _PLAIN.fullmatch(label):
        label = f"{re.sub(r'[^A-Za-z0-9_.,=+-]+', '-', label)[:90].strip('-')}-{value_digest(values)[:6]}"
    run, output = Path(base.output.dir).expanduser() / label, base.output
    own = values | {"output.dir": str(run), "output.tracker_run": f"{output.tracker_run or base.name}-{label}"}
    if output.remote is not None:
        own["output.remote"] = f"{output.remote.rstrip('/')}/{label}"
    words = [*overrides, *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in own.items())]
    with quietly():  # what loading says has been said of the base
        return _Point(Entry(run=run, values=values), words, runnable_recipe(name, words, smoke))


def _check(point: _Point, nproc: int | None, smoke: bool) -> _Checked:
    """Check a run as `train` would, which also fills the data cache."""
    machine, run = this_machine(), point.entry.run
    topology, earlier = find_topology(nproc, len(machine.gpus)), read_manifest(run)
    try:
        with quietly():
            recipe, pins = pinned(point.recipe, topology, earlier)
            job = preflight(recipe, topology, machine, pins, must_fit=True)
            require_fit_data(job.summary, recipe)
    except UnfitError as error:
        raise UnfitError(f"No run is started, since {run.name} is unfit: {error}") from error
    if not job.summary.eval_examples:
        raise UnfitError("A sweep ranks its runs on held-out data. Set data.eval, or data.eval_fraction=0.1.")
    changes = differences(earlier, manifest_of(job, smoke)) if earlier else []
    if changes:
        raise UnfitError(f"{run} is from a sweep that differs from this one:\n{listed(changes)}Set another output.dir.")
    return _Checked(earlier is not None and has_whole_result(run, earlier), _targets_digest(job.corpus().held_out))


def _targets_digest(split: Split | None) -> str:
    assert split is not None
    digest = xxhash.xxh3_128()
    for position in range(len(split)):
        for sequence in split[position]:
            digest.update(sequence.ids[sequence.trained].tobytes())
    return digest.hexdigest()


def _ranked(entries: list[Entry], criterion: Criterion, root: Path) -> Sweep:
    for entry in entries:
        if entry.error is None:
            entry.step = final_step(entry.run)
            lines = criterion.ranked(read_metrics(entry.run))
            entry.score = next((line[criterion.metric] for line in lines if line["step"] == entry.step), None)
    scored = [entry for entry in entries if entry.score is not None]
    scored.sort(key=lambda entry: entry.score or 0, reverse=criterion.higher_is_better)
    ranked = scored + [entry for entry in entries if entry.score is None]
    started = [entry.run for entry in ranked if (entry.run / "manifest.json").is_file()]
    if started:
        write_report(started, root / "report.html")
    report = root / "report.html" if started else None
    return Sweep(figure=criterion.metric, higher_is_better=criterion.higher_is_better, runs=ranked, report=report)
