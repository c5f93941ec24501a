"""How weights, gradients and optimizer state are spread over ranks. No strategy changes the result."""

from trainer.engine.job import Job
from trainer.engine.learner import Learner
from trainer.engine.strategies.base import Strategy
from trainer.engine.world import World


def apply_strategy(learner: Learner, job: Job, world: World) -> Strategy:
    if job.choices.strategy == "ddp":
        from trainer.engine.strategies.ddp import Ddp

        return Ddp(learner, job, world)
    if job.choices.strategy == "fsdp":
        from trainer.engine.strategies.fsdp import Fsdp

        return Fsdp(learner, job, world)
    from trainer.engine.strategies.zero import Zero

    return Zero(learner, job, world)
