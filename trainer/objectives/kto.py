"""KTO (Ethayarajh and others, 2024): raise good answers above a baseline, and push bad ones below it.

The baseline estimates the KL divergence from the reference. The engine measures it over the whole step.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.batching.mismatch import mismatched
from trainer.data.examples import StepItem
from trainer.launch.control import RunControl
from trainer.model.scorer import Batch, Scorer, to_device
from trainer.objectives.base import MeasureAll, Metric, Objective, log_ratios, run_reference_prefixes
from trainer.recipe import objectives


class Kto(Objective):
    examples_interact = True

    def __init__(self, settings: objectives.Kto) -> None:
        super().__init__(settings)
        self.metrics = {
            "kto_loss": Metric("examples", 1.0),
            "kl": Metric("examples"),
            "reward_accuracy": Metric("examples"),
            "reward_chosen": Metric("good_answers"),
            "reward_rejected": Metric("bad_answers"),
        }
        self.baseline = 0.0  # the mean log-ratio to the reference of the step's mismatched answers

    def join_run(self, control: RunControl) -> None:
        self._world, self._max_length = control.world, control.recipe.data.max_length

    def before_step(self, examples: Sequence[StepItem], measure: MeasureAll) -> None:
        """Measure the baseline, on the step's prompts with each other's answers, over all ranks."""
        mixed = mismatched(examples, self._max_length)
        own = measure(mixed, lambda scorer, batch, device: log_ratios(scorer, batch, device)[0].double().sum())
        (total,) = self._world.total([float(sum(value for _, value in own))])
        self.baseline = total / len(mixed)

    def counts(self, examples: Sequence[StepItem]) -> dict[str, int]:
        bad = sum(not sequence.desirable for (sequence,) in examples)
        return super().counts(examples) | {"good_answers": len(examples) - bad, "bad_answers": bad}

    def frozen_passes(self, scorer: Scorer, batch: Batch, device: torch.device) -> None:
        run_reference_prefixes(scorer, batch, device)

    def sums(self, scorer: Scorer, batch: Batch, device: torch.device) -> tuple[dict[str, Tensor], Tensor | None]:
        settings, kl = self.settings, max(self.baseline, 0.0)
        ratios, balancing = log_ratios(scorer, batch, device)
        is_bad = to_device(np.array([not sequence.desirable for sequence in batch.given]), device)
        sign = torch.where(is_bad, -1.0, 1.0)
        weight = torch.where(is_bad, settings.undesirable_weight, settings.desirable_weight)
        rewards = settings.beta * ratios.detach()
        return {
            "kto_loss": (weight * torch.sigmoid(-sign * settings.beta * (ratios - kl))).sum(),
            "kl": rewards.new_full((), kl * batch.sequences),
            "reward_accuracy": (sign * rewards > 0).sum(),
            "reward_chosen": (rewards * ~is_bad).sum(),
            "reward_rejected": (rewards * is_bad).sum(),
        }, balancing
