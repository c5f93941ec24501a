"""Send the metrics to TensorBoard, W&B, Trackio and MLflow. A tracker's trouble never ends or stalls a run."""

import html
import importlib
import os
import queue
import re
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from trainer.console import warn
from trainer.errors import UnfitError
from trainer.run.manifest import Manifest
from trainer.run.metrics import SAMPLES, Line, is_evaluation

FINISH_SECONDS = 30
STOP_SECONDS = 3


class _Tracker(Protocol):
    def log(self, values: dict[str, float], step: int) -> None: ...
    def log_samples(self, tag: str, markdown: str, step: int) -> None: ...
    def finish(self) -> None: ...


class _TensorBoard:
    def __init__(self, run: Path, manifest: Manifest, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(run / "tensorboard"), flush_secs=10)
        # Tells readers to forget what an earlier start logged past the checkpoint.
        self._writer.add_event(Event(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START)))

    def log(self, values: dict[str, float], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def log_samples(self, tag: str, markdown: str, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=text_pb(tag, markdown)))

    def finish(self) -> None:
        self._writer.close()


def _names(manifest: Manifest) -> dict[str, Any]:
    output = manifest.recipe.output
    return {
        "project": output.tracker_project or manifest.recipe.name,
        "name": output.tracker_run or f"{manifest.recipe.name}-{manifest.id[:6]}",
        "config": manifest.public().recipe.model_dump(mode="json"),
        "resume": "allow",
    }


class _Wandb:
    def __init__(self, run: Path, manifest: Manifest, step: int) -> None:
        import wandb

        # Without a key, `init` would ask for one on the terminal.
        if wandb.setup().settings.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
            raise UnfitError("it has no key. Set WANDB_API_KEY, or run `wandb login`")
        entity = manifest.recipe.output.tracker_entity
        settings = wandb.Settings(console="off", quiet=True)
        self._run = wandb.init(id=manifest.id, entity=entity, dir=run, settings=settings, **_names(manifest))
        # Its own step counter may not go back, and a resumed run does.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values | {"step": step})

    def log_samples(self, tag: str, markdown: str, step: int) -> None:
        import wandb

        self._run.log({tag: wandb.Html(f"<pre>{html.escape(markdown)}</pre>"), "step": step})

    def finish(self) -> None:
        self._run.finish()


class _Trackio:
    def __init__(self, run: Path, manifest: Manifest, step: int) -> None:
        import trackio

        self._run = trackio.init(**_names(manifest))

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values, step=step)

    def log_samples(self, tag: str, markdown: str, step: int) -> None:
        import trackio

        self._run.log({tag: trackio.Markdown(markdown)}, step=step)

    def finish(self) -> None:
        self._run.finish()


class _Mlflow:
    """Logs to MLFLOW_TRACKING_URI. A later start finds its MLflow run again by a tag with the manifest's id."""

    def __init__(self, run: Path, manifest: Manifest, step: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise UnfitError("it has no server. Set MLFLOW_TRACKING_URI")
        self._client, self._folder, names = MlflowClient(), run, _names(manifest)
        found = self._client.get_experiment_by_name(names["project"])
        experiment = found.experiment_id if found else self._client.create_experiment(names["project"])
        earlier = self._client.search_runs([experiment], f"tags.recipe_trainer_id = '{manifest.id}'")
        if earlier:
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
            return
        tags = {"recipe_trainer_id": manifest.id}
        self._id = self._client.create_run(experiment, tags=tags, run_name=names["name"]).info.run_id
        sections = {name: keys for name, keys in names["config"].items() if isinstance(keys, dict)}
        values = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
        self._client.log_batch(self._id, params=[Param(key, str(value)) for key, value in values.items()])

    def log(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        # It refuses other characters, and a file store cannot have both eval/loss and eval/loss/SOURCE.
        named = {re.sub(r"[^\w. -]", "_", key).replace("_", "/", 1): value for key, value in values.items()}
        self._client.log_batch(self._id, [Metric(key, value, now, step) for key, value in named.items()])

    def log_samples(self, tag: str, markdown: str, step: int) -> None:
        self._client.log_text(self._id, markdown, f"{tag.removeprefix('eval/')}/step-{step}.md")

    def finish(self) -> None:
        self._client.set_terminated(self._id, "FINISHED" if (self._folder / "final").is_dir() else "KILLED")


_OPENERS: dict[str, Callable[[Path, Manifest, int], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "trackio": _Trackio,
    "mlflow": _Mlflow,
}


class Trackers:
    """Feeds the recipe's trackers, each from a thread and a queue of its own."""

    def __init__(self, run: Path, manifest: Manifest, step: int) -> None:
        self._feeds: list[tuple[threading.Thread, queue.SimpleQueue[Line | None]]] = []
        for name in dict.fromkeys(manifest.recipe.output.trackers):
            try:  # not in its thread: two threads that import the same modules can leave one half made
                importlib.import_module(name)
            except Exception as error:
                absent = isinstance(error, ModuleNotFoundError) and error.name == name
                cause = "it is not installed. The `trackers` extra has it" if absent else f"its import fails ({error})"
                warn(f"nothing is logged to {name}: {cause}.")
                continue
            lines: queue.SimpleQueue[Line | None] = queue.SimpleQueue()
            thread = threading.Thread(target=_feed, args=(name, run, manifest, step, lines), name=name, daemon=True)
            thread.start()
            self._feeds.append((thread, lines))

    def log(self, line: Line) -> None:
        for thread, lines in self._feeds:
            if thread.is_alive():
                lines.put(line)

    def finish(self, patient: bool) -> None:
        """Wait for the trackers to take the last lines. A run that is being stopped has only seconds."""
        deadline = time.monotonic() + (FINISH_SECONDS if patient else STOP_SECONDS)
        for _, lines in self._feeds:
            lines.put(None)
        for thread, _ in self._feeds:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                warn(f"{thread.name} does not answer, and may lack the last steps. metrics.jsonl has them all.")


def _feed(name: str, run: Path, manifest: Manifest, step: int, lines: "queue.SimpleQueue[Line | None]") -> None:
    try:
        tracker, takes_samples = _OPENERS[name](run, manifest, step), True
        while (line := lines.get()) is not None:
            numbers = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "step"}
            tracker.log({_tag(key): value for key, value in numbers.items()}, step=line["step"])
            if SAMPLES in line and takes_samples:
                takes_samples = _log_samples(name, tracker, line)
        tracker.finish()
    except UnfitError as error:
        warn(f"nothing is logged to {name}: {error}.")
    except Exception as error:  # whatever a client raises
        warn(f"logging to {name} has stopped ({error}). Training goes on, and metrics.jsonl has every step.")


def _log_samples(name: str, tracker: _Tracker, line: Line) -> bool:
    """Log a line's samples, and tell whether that worked. MLflow stores them apart, and may lack a client for that."""
    try:
        tag = "eval/samples" if is_evaluation(line) else "train/samples"
        tracker.log_samples(tag, _as_markdown(line[SAMPLES]), line["step"])
    except Exception as error:  # whatever a client raises
        warn(f"{name} takes no sample replies ({error}). It still gets all numbers, and metrics.jsonl has the samples.")
        return False
    return True


def _tag(key: str) -> str:
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"


def _as_markdown(samples: list[dict[str, Any]]) -> str:
    """Write samples as indented blocks, in which no text is taken for markup."""
    scored = (
        sample | {"scores": ", ".join(f"{n} {v}" for n, v in sample.get("scores", {}).items())} for sample in samples
    )
    parts = (
        (part, sample[part])
        for sample in scored
        for part in ("prompt", "wanted", "reply", "scores")
        if sample[part] or part == "reply"
    )
    return "\n\n".join(f"**{part}**\n\n{textwrap.indent(text, '    ')}" for part, text in parts)
