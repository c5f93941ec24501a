"""Every rank holds everything, and gradients are added up once a step.

torch's DDP wrapper reduces inside a step's last backward pass. With the reduction outside, ranks may run different
numbers of micro-batches, or none, and can give a step up at any boundary.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.engine.distributed.world import World
from trainer.engine.job import Job
from trainer.engine.learner import Learner
from trainer.engine.strategies.base import Strategy


class Ddp(Strategy):
    name = "ddp"

    def __init__(self, learner: Learner, job: Job, world: World) -> None:
        super().__init__(learner, job, world)
        self.module, self.optimizer = learner, self.new_optimizer()
        parameters = list(self.parameters.values())
        # One buffer, each gradient at a multiple of 16 bytes, which the fused optimizer's fast path needs.
        room = [-(-parameter.numel() // 4) * 4 for parameter in parameters]
        self._gradients = torch.zeros(sum(room), device=world.device)
        for parameter, part in zip(parameters, self._gradients.split(room), strict=True):
            parameter.data = parameter.data.contiguous()
            parameter.grad = part[: parameter.numel()].view_as(parameter)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def _update(self) -> float:
        if self.world.size > 1:
            dist.all_reduce(self._gradients)
        norm = self._clip_and_step()
        self._gradients.zero_()
        return norm

    def set_moment(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)
