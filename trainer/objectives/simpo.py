"""SimPO (Meng, Xia and Chen, 2024): an answer's reward is its mean log-probability, so there is no reference."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data.examples import StepItem
from trainer.model.scorer import Batch, Scorer
from trainer.objectives.base import REWARDS, Metric, Objective, per_sequence, reward_sums
from trainer.recipe import objectives


class Simpo(Objective):
    def __init__(self, settings: objectives.Simpo) -> None:
        super().__init__(settings)
        losses = {"simpo_loss": Metric("examples", 1.0), "nll_loss": Metric("chosen_tokens", settings.nll_weight)}
        self.metrics = losses | REWARDS

    def counts(self, examples: Sequence[StepItem]) -> dict[str, int]:
        return super().counts(examples) | {"chosen_tokens": sum(chosen.targets for chosen, _ in examples)}

    def sums(self, scorer: Scorer, batch: Batch, device: torch.device) -> tuple[dict[str, Tensor], Tensor | None]:
        log_probabilities, balancing = scorer(batch, device)
        totals = per_sequence(log_probabilities, batch)
        rewards = self.settings.beta * totals / per_sequence(torch.ones_like(log_probabilities), batch)
        chosen, rejected = rewards[0::2], rewards[1::2]
        losses = {
            "simpo_loss": -F.logsigmoid(chosen - rejected - self.settings.gamma).sum(),
            "nll_loss": -totals[0::2].sum(),
        }
        return losses | reward_sums(chosen, rejected), balancing
