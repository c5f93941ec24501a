"""How weights, gradients and optimizer state are spread over ranks. No strategy changes the result."""

from pkgutil import resolve_name

from trainer.engine.distributed.world import World
from trainer.engine.job import Job
from trainer.engine.learner import Learner
from trainer.engine.strategies.base import Strategy
from trainer.plan.strategies import sharding_of


def apply_strategy(learner: Learner, job: Job, world: World) -> Strategy:
    return resolve_name(sharding_of(job.choices.strategy).implementation)(learner, job, world)
