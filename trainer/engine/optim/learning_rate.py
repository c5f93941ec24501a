"""The learning rate of each step."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from trainer.batching.schedule import Schedule
from trainer.recipe.schema import Training

_LEAST_WARMUP = 0.1  # of the steps that are left, after a change
_NAMES = {"constant": "constant_with_warmup", "wsd": "warmup_stable_decay"}


def learning_rate_factor(training: Training, schedule: Schedule) -> Callable[[int], float]:
    """Return transformers' schedule as a function of the steps already taken. The warm-up starts from 0 in any case."""
    warmup, options = schedule.warmup_steps(training.warmup), {}
    if training.schedule == "wsd":
        options = {"num_decay_steps": schedule.decay_steps(training), "decay_type": training.decay_shape}
    name, unused = _NAMES.get(training.schedule, training.schedule), torch.optim.SGD([torch.zeros(1)])
    factor = get_scheduler(name, unused, warmup, schedule.steps, options).lr_lambdas[0]
    floor = training.min_learning_rate and training.min_learning_rate / training.learning_rate

    def scheduled(taken: int) -> float:
        return float(factor(taken) if taken < warmup else floor + (1 - floor) * factor(taken))

    return _without_jump(scheduled, training, schedule)


def _without_jump(scheduled: Callable[[int], float], training: Training, schedule: Schedule) -> Callable[[int], float]:
    """Warm up from the last rate of the run that this one goes on from, where the new schedule lies above that."""
    origin = schedule.origin
    if not origin.step or training.learning_rate * scheduled(origin.step - 1) <= origin.learning_rate:
        return scheduled
    left, last = schedule.steps - origin.step, origin.learning_rate / training.learning_rate
    steps = max(schedule.warmup_steps(training.warmup), math.ceil(_LEAST_WARMUP * left))
    steps = min(steps, math.ceil(left / 2))

    def warmed_up(taken: int) -> float:
        share = (taken - origin.step + 1) / (steps + 1)
        if share >= 1 or scheduled(taken) <= last:
            return scheduled(taken)
        return last + share * (scheduled(taken) - last)

    return warmed_up
