"""The learning rate of each step."""

from collections.abc import Callable

import torch
from transformers import get_scheduler

from trainer.batching.schedule import Schedule
from trainer.recipe.schema import Training

_NAMES = {"constant": "constant_with_warmup", "wsd": "warmup_stable_decay"}


def learning_rate_factor(training: Training, schedule: Schedule) -> Callable[[int], float]:
    """Return transformers' schedule as a function of the steps already taken. The warm-up starts from 0 in any case."""
    warmup, options = schedule.warmup_steps(training.warmup), {}
    if training.schedule == "wsd":
        options = {"num_decay_steps": schedule.decay_steps(training), "decay_type": training.decay_shape}
    name, unused = _NAMES.get(training.schedule, training.schedule), torch.optim.SGD([torch.zeros(1)])
    factor = get_scheduler(name, unused, warmup, schedule.steps, options).lr_lambdas[0]
    floor = training.min_learning_rate and training.min_learning_rate / training.learning_rate
    return lambda taken: factor(taken) if taken < warmup else floor + (1 - floor) * factor(taken)
