"""Code that the step loop calls after steps, evaluations and saves. It can add to their lines, and stop the run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import TrainerError
from trainer.recipe import user_code
from trainer.run.metrics import Line

if TYPE_CHECKING:
    from trainer.engine.loop import Loop


class Callback:
    """Override any of the methods. Each gets the loop, and may call `loop.stop(reason)`.

    The loop has `step`, `last_step`, `run`, `job`, `learner`, `strategy` and `world`. A checkpoint holds nothing of a
    callback's, so one that needs the past reads it from metrics.jsonl in `on_start`.
    """

    every_rank = False
    """By default only the first rank calls it. Running the model, `strategy.value` and `loop.save` need every rank."""

    def on_start(self, loop: "Loop") -> None:
        """Called once in each start, when the model is ready. After a resume, `loop.step` is above zero."""

    def on_step(self, loop: "Loop", line: Line) -> None:
        """Called after an update, with its line before that is written. What the first rank adds to it is kept."""

    def on_evaluation(self, loop: "Loop", line: Line) -> None:
        """Called after an evaluation, with its line as in `on_step`. The model is in eval mode, without gradients."""

    def on_save(self, loop: "Loop", checkpoint: Path) -> None:
        """Called once a checkpoint is whole."""

    def on_finish(self, loop: "Loop") -> None:
        """Called after the last checkpoint and evaluation, before final/ is written from the model's weights."""


def call(callbacks: Sequence[Callback], event: str, loop: "Loop", *arguments: Any) -> str | None:
    """Call the method named `event` of each callback, in order, and describe the first fault in a user's code.

    A callback that runs on every rank raises instead, since the other ranks may be waiting inside it.
    """
    for callback in callbacks:
        alone = loop.world.size == 1 or not callback.every_rank
        if alone and not loop.world.is_main:
            continue
        try:
            getattr(callback, event)(loop, *arguments)
        except (Exception, SystemExit) as error:
            if alone and (fault := user_code.fault(error)):
                return fault
            raise
        for line in (argument for argument in arguments if isinstance(argument, dict)):
            _require_json(line, getattr(callback, event))
    return None


def _require_json(line: Line, method: Any) -> None:
    try:
        json.dumps(line)
    except (TypeError, ValueError) as error:
        place = f"{method.__code__.co_filename}:{method.__code__.co_firstlineno}"
        raise TrainerError(
            f"{place}: {method.__qualname__} added what metrics.jsonl cannot hold ({error}). Add plain numbers or text."
        ) from error
