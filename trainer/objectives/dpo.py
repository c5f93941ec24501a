"""DPO (Rafailov and others, 2023), with the model as it was before training as its reference."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.launch.control import RunControl
from trainer.model.scorer import Batch, Scorer
from trainer.objectives.base import (
    REWARDS,
    MeasureAll,
    Metric,
    Objective,
    log_ratios,
    reward_sums,
    run_reference_prefixes,
)
from trainer.objectives.reference import CachedReference
from trainer.recipe import objectives


class Dpo(Objective):
    def __init__(self, settings: objectives.Dpo) -> None:
        super().__init__(settings)
        self.metrics = {"dpo_loss": Metric("examples", 1.0)} | REWARDS
        self._cached: CachedReference | None = None

    def join_run(self, control: RunControl) -> None:
        if control.recipe.caches_reference:
            self._cached = CachedReference(control)
            self.needs_base_copy = self._cached.needs_copy

    def before_training(self, measure: MeasureAll) -> None:
        if self._cached:
            self._cached.complete(measure)

    def write_cache(self, checkpoint: Path) -> None:
        if self._cached:
            self._cached.cache.write(checkpoint)

    def frozen_passes(self, scorer: Scorer, batch: Batch, device: torch.device) -> None:
        if not self._cached:
            run_reference_prefixes(scorer, batch, device)

    def sums(self, scorer: Scorer, batch: Batch, device: torch.device) -> tuple[dict[str, Tensor], Tensor | None]:
        if self._cached:
            ratios, balancing = self._cached.log_ratios(scorer, batch, device)
        else:
            ratios, balancing = log_ratios(scorer, batch, device)
        rewards = self.settings.beta * ratios
        chosen, rejected = rewards[0::2], rewards[1::2]
        return {"dpo_loss": -F.logsigmoid(chosen - rejected).sum()} | reward_sums(chosen, rejected), balancing
