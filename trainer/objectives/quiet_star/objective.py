"""Quiet-STaR (Zelikman and others, 2024): learn to think after every token, rewarded by the text that follows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batching.forest import Forest
from trainer.console import say
from trainer.data.examples import StepItem, Tokens
from trainer.model.attention.kernels import to_device
from trainer.model.loading.source import ModelSource
from trainer.model.scorer import Batch, Scorer
from trainer.objectives.base import Metric, Objective
from trainer.objectives.quiet_star import thought_parts
from trainer.objectives.quiet_star.thought_parts import Vocabulary
from trainer.objectives.quiet_star.thoughts import Predictions, Thinker
from trainer.recipe import schema

POLICY_TEMPERATURE = 3.0
_SHOWN_THOUGHTS, _SHOWN_CONTEXT = 4, 16


class QuietStar(Objective):
    thinker: Thinker

    def __init__(self, settings: schema.QuietStar) -> None:
        super().__init__()
        self.settings = settings
        self.metrics = {
            "base_loss": Metric("target_tokens", 0.5),
            "thought_loss": Metric("predictions", 0.5),
            "next_token_thought_loss": Metric("target_tokens"),
            "reward": Metric("horizons"),
            "mixing_weight": Metric("predictions"),
        }
        if settings.include_policy_loss and settings.sampled_tokens:
            # It grows with the advantages, so it says nothing of how well held-out text is predicted.
            self.metrics["policy_loss"] = Metric("horizons", settings.beta, in_eval_loss=False)
        self._shown: list[tuple[dict[str, list[int]], dict[str, float]]] = []

    def attach(self, model: Any, source: ModelSource) -> None:
        only_sizes = torch.get_default_device().type == "meta"  # as for a plan, which has no tokenizer
        vocabulary = Vocabulary() if only_sizes else Vocabulary.of(source.tokenizer(), model)
        self.thinker = Thinker(self.settings, model, vocabulary)
        if not model.get_input_embeddings().weight.is_meta and (parts := thought_parts.read_parts(source)):
            thought_parts.restore(self.thinker, parts, f"model.name: {source.name}")
            say(f"The markers and the mixing head start from those of {source.name}.")

    def final_files(self, values: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        stored = {thought_parts.stored_name(name.removeprefix("thinker.")): value for name, value in values.items()}
        return {thought_parts.FILE: stored}

    def counts(self, examples: Sequence[StepItem]) -> dict[str, int]:
        horizon, predictions, horizons = self.settings.n_ahead_talk, 0, 0
        for sequence in (sequence for example in examples for sequence in example):
            targets = np.flatnonzero(sequence.trained)
            predictions += int(np.minimum(targets, horizon).sum())
            horizons += int((np.convolve(sequence.trained, np.ones(horizon, dtype=np.int64)) == horizon).sum())
        return super().counts(examples) | {"predictions": predictions, "horizons": horizons}

    def score_all(self, sequences: Sequence[Tokens]) -> list[bool]:
        return [True] * len(sequences)

    def sums(self, scorer: Scorer, batch: Batch, device: torch.device) -> tuple[dict[str, Tensor], Tensor | None]:
        [forest] = batch.forests
        predictions = self.thinker(scorer, forest, batch.seed, device)
        if not self.training and not self._shown:
            self._keep_some_thoughts(forest, predictions)
        return self.sums_of(scorer, predictions), None

    def sums_of(self, scorer: Scorer, predictions: Predictions) -> dict[str, Tensor]:
        rewards = rewards_of(predictions)
        values = {  # [branches, passes]
            "base_loss": predictions.base_loss[:, :, 0],
            "thought_loss": predictions.thought_loss.sum(2),
            "next_token_thought_loss": predictions.thought_loss[:, :, 0].detach(),
            "reward": rewards,
            "mixing_weight": predictions.weight.detach().abs().sum(2),
        }
        if "policy_loss" in self.metrics:
            values["policy_loss"] = self._policy_losses(scorer, predictions, advantages_of(rewards).clamp(min=0))
        copies = to_device(predictions.branches.copies, rewards.device)
        return {name: (value.mean(1) * copies).sum() for name, value in values.items()}

    def _policy_losses(self, scorer: Scorer, predictions: Predictions, advantages: Tensor) -> Tensor:
        scored = advantages > 0
        scored[0, 0] = True  # sharded ranks must all pass through the head, forwards and backwards
        at = scored.nonzero(as_tuple=True)
        log_probabilities = self.thinker.log_probabilities(
            scorer,
            predictions.before_thoughts[at],
            predictions.thoughts[at],
            POLICY_TEMPERATURE,
            self.thinker.sampler.banned,
        )
        return torch.zeros_like(advantages).index_put(at, -advantages[at] * log_probabilities.mean(1))

    def _keep_some_thoughts(self, forest: Forest, predictions: Predictions) -> None:
        branches = predictions.branches
        gains = (predictions.base_loss - predictions.thought_loss).sum(2)
        starts, ends = np.cumsum([0, *forest.key_lengths]), np.cumsum(forest.query_lengths)
        paths = forest.ids if forest.keys is None else forest.ids[forest.keys]
        for branch in np.unique(np.linspace(0, len(branches.root), _SHOWN_THOUGHTS + 2)[1:-1].astype(int)):
            root = branches.root[branch]
            context = paths[starts[np.searchsorted(ends, root, side="right")] :][: forest.positions[root] + 1]
            ids = {
                "context": context[-_SHOWN_CONTEXT:].tolist(),
                "thought": predictions.thoughts[branch, 0].tolist(),
                "targets": forest.score_token[branches.ahead[branch, branches.trained[branch]]].tolist(),
            }
            self._shown.append((ids, {"gain": float(gains[branch, 0])}))

    def evaluation_notes(self, source: ModelSource) -> dict[str, Any]:
        shown, self._shown, tokenizer = self._shown, [], source.tokenizer()
        return {
            "thoughts": [{name: tokenizer.decode(part) for name, part in ids.items()} | gain for ids, gain in shown]
        }


def rewards_of(predictions: Predictions) -> Tensor:
    """Return each thought's reward, [branches, passes]; zero where its horizon has a masked target or ends early."""
    # Where w is zero the two losses differ by rounding alone. That would be the markers' only gradient in the first
    # step, and Adam would make a whole step of it.
    gains = ((predictions.base_loss - predictions.thought_loss).detach() * (predictions.weight != 0)).sum(2)
    return gains * to_device(predictions.branches.trained.all(axis=1), gains.device)[:, None]


def advantages_of(rewards: Tensor) -> Tensor:
    """Subtract the mean over a position's passes from their rewards. The caller clamps the result."""
    if rewards.shape[1] == 1:
        return rewards
    rewards = rewards - rewards[:, :1]  # or the mean of equal rewards could round to another number
    return rewards - rewards.mean(1, keepdim=True)
