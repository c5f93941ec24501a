"""Distillation: bring the model's prediction at each target close to a teacher's, over the whole vocabulary."""

import torch
from torch import Tensor

from trainer.model.scorer import Batch, Scorer
from trainer.objectives.base import Metric, Objective
from trainer.recipe import objectives


class Distill(Objective):
    def __init__(self, settings: objectives.Distill) -> None:
        super().__init__(settings)
        self.metrics = {"divergence": Metric("target_tokens", 1.0), "entropy": Metric("target_tokens")}

    def frozen_passes(self, scorer: Scorer, batch: Batch, device: torch.device) -> None:
        assert scorer.frozen is not None
        scorer.frozen.run_prefixes(batch, device)

    def sums(self, scorer: Scorer, batch: Batch, device: torch.device) -> tuple[dict[str, Tensor], Tensor | None]:
        divergence, entropy, balancing = scorer.divergence(batch, device, self.settings.beta, self.settings.temperature)
        return {"divergence": divergence, "entropy": entropy}, balancing
