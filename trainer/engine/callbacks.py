"""Code that the step loop calls after steps, evaluations and saves. It can add to their lines, and stop the run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from trainer.engine.distributed.world import World
from trainer.engine.job import Job
from trainer.engine.learner import Learner
from trainer.engine.strategies.base import Strategy
from trainer.errors import AgreedError, TrainerError
from trainer.launch.control import RunControl
from trainer.recipe import user_code
from trainer.rollout.policy import Policy
from trainer.rollout.source import ExampleSource
from trainer.run.metrics import Line


class LoopView(Protocol):
    """What a callback sees of the step loop."""

    run: Path
    job: Job
    world: World
    learner: Learner
    strategy: Strategy
    control: RunControl
    policy: Policy
    source: ExampleSource

    @property
    def step(self) -> int: ...

    @property
    def last_step(self) -> int: ...

    def save(self) -> None:
        """Write a checkpoint of the step just taken. Every rank must call it."""

    def stop(self, reason: str = ...) -> None:
        """Make the step just taken the run's last. Any one rank may call it."""


class Callback:
    """Override any of the methods. Each gets the loop, and may call `loop.stop(reason)`.

    A checkpoint holds nothing of a callback's, so one that needs the past reads it from metrics.jsonl in `on_start`.
    """

    every_rank = False
    """By default only the first rank calls it. Running the model, `strategy.value` and `loop.save` need every rank."""

    def on_start(self, loop: LoopView) -> None:
        """Called once in each start, when the model is ready. After a resume, `loop.step` is above zero."""

    def on_step(self, loop: LoopView, line: Line) -> None:
        """Called after an update, with its line before that is written. What the first rank adds to it is kept."""

    def on_evaluation(self, loop: LoopView, line: Line) -> None:
        """Called after an evaluation, with its line as in `on_step`. The model is in eval mode, without gradients."""

    def on_save(self, loop: LoopView, checkpoint: Path) -> None:
        """Called once a checkpoint is whole."""

    def on_finish(self, loop: LoopView) -> None:
        """Called after the last checkpoint and evaluation, before final/ is written from the model's weights."""


def call(callbacks: Sequence[Callback], event: str, loop: LoopView, *arguments: Any) -> str | None:
    """Call the method named `event` of each callback, in order, and describe the first fault in a user's code.

    The later callbacks are still called after such a fault, since one may stop the run, or meet the other ranks.
    A callback that runs on every one of several ranks raises instead, since the others may be waiting inside it.
    """
    first_fault = None
    for callback in callbacks:
        alone = loop.world.size == 1 or not callback.every_rank
        if alone and not loop.world.is_main:
            continue
        try:
            getattr(callback, event)(loop, *arguments)
        except (Exception, SystemExit) as error:
            if first_fault and isinstance(error, AgreedError):  # it may only lack what the faulty one would have added
                raise AgreedError(f"plugins: {first_fault}\n{error}") from error
            fault = user_code.fault(error) if alone else None
            if not fault:
                raise
            first_fault = first_fault or fault
            continue
        for line in (argument for argument in arguments if isinstance(argument, dict)):
            _require_json(line, getattr(callback, event))
    return first_fault


def _require_json(line: Line, method: Any) -> None:
    try:
        json.dumps(line)
    except (TypeError, ValueError) as error:
        place = f"{method.__code__.co_filename}:{method.__code__.co_firstlineno}"
        raise TrainerError(
            f"{place}: {method.__qualname__} added what metrics.jsonl cannot hold ({error}). Add plain numbers or text."
        ) from error
