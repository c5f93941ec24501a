"""Measure the base and the tuned model by the log-probabilities that they give the data's own answers."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from trainer.batching.partition import Partitioning, partition
from trainer.console import Activity
from trainer.data.cases import by_source, source_names
from trainer.errors import TrainerError, UnfitError
from trainer.evaluation.held_out import HeldOut
from trainer.generation.generate import context_length
from trainer.inference.models import MICRO_BATCH_TOKENS, SIDES, Models, Side
from trainer.inference.result import Result
from trainer.inference.thinking import Thinking
from trainer.model.adapters.reference import as_reference, keep_reference
from trainer.model.assembly import scoring
from trainer.model.capabilities import capabilities_of
from trainer.model.scorer import Batch
from trainer.objectives.base import per_sequence
from trainer.run.directory import START
from trainer.run.evaluation import Evaluation

_EXAMPLES_AT_ONCE = 64


class Losses:
    """Call `measure` for each side while its model is loaded, and then `add_to`."""

    def __init__(self, result: Result, held_out: HeldOut) -> None:
        _require_room(result, held_out)
        self._result, self._held_out = result, held_out
        self._by_gain = held_out.kind.judges_answers and result.recipe.objective.uses_reference
        self.scores: dict[Side, NDArray[np.float64]] = {}  # as `_log_probabilities` gives them
        self._reference: NDArray[np.float64] | None = None
        self._notes: list[str] = []

    def measure(self, models: Models, side: Side) -> None:
        result, held_out = self._result, self._held_out
        with models.use(side) as model:
            self.scores[side] = _log_probabilities(model, models.thinking(side), result, held_out, models.dtype)
            if side == "tuned" and self._by_gain:
                self._reference = _reference_scores(model, result, held_out, models.dtype, self._notes)
        if not np.isfinite(self.scores[side]).all():
            raise TrainerError(f"The {side} model's loss is not finite. Check its weights, or add model.dtype=fp32.")

    def add_to(self, evaluation: Evaluation) -> None:
        """Add the losses, the accuracies on pairs or labelled answers, and notes on them."""
        kind, is_bad = self._held_out.kind, self.scores["base"][:, 0, 2] > 0
        counted = is_bad if is_bad.all() else ~is_bad
        parts = {name: own & counted for name, own in _sequences_by_source(self._held_out).items()}
        for side, means in zip(SIDES, (evaluation.base, evaluation.tuned), strict=True):
            sums, lengths, _ = self.scores[side][:, 0].T * counted  # of a pair, the chosen answer
            means["loss"] = float(-sums.sum() / lengths.sum())
            means["perplexity"] = math.exp(min(means["loss"], 700))
            evaluation.counts |= dict.fromkeys(("loss", "perplexity"), int(lengths.sum()))
            for name, values in self._accuracies(side, is_bad).items():
                means[name], evaluation.counts[name] = sum(values) / len(values), len(values)
            for name, own in parts.items():
                if own.any():
                    means[name] = float(-sums[own].sum() / lengths[own].sum())
                    evaluation.counts[name] = int(lengths[own].sum())
        evaluation.notes += self._notes
        if kind.has_label:
            evaluation.notes.append(
                f"The loss is of the answers that are labelled {'bad' if is_bad.all() else 'good'}."
            )
        if self._by_gain and self._reference is None:
            title, each = self._result.recipe.objective.title, "pair" if kind.is_paired else "answer"
            evaluation.notes.append(
                f"{title}'s reward is a gain over the base, so the base itself ties on every {each}."
            )

    def _accuracies(self, side: Side, is_bad: NDArray[np.bool_]) -> dict[str, list[bool]]:
        reference = self.scores["base"] if self._reference is None else self._reference
        if self._held_out.kind.is_paired:
            return _preferences(self.scores[side], reference, self._by_gain)
        if self._held_out.kind.has_label:
            gains = self.scores[side][:, 0, 0] - reference[:, 0, 0]
            return {"reward_accuracy": np.where(is_bad, gains < 0, gains > 0).tolist()}
        return {}


def _require_room(result: Result, held_out: HeldOut) -> None:
    config, longest = result.base.config(), int(held_out.split.store.lengths.max())
    limit = context_length(config)
    if limit and longest > limit and not getattr(config.get_text_config(), "rope_parameters", None):
        raise UnfitError(
            f"The data has {longest:,} tokens in a row, and the model {limit:,}. Add data.max_length={limit}."
        )


def _sequences_by_source(held_out: HeldOut) -> dict[str, NDArray[np.bool_]]:
    """Mark each source's rows of `_log_probabilities`, where there are several sources."""
    split, names = held_out.split, source_names(held_out.found)
    if len(set(names)) < 2:
        return {}
    groups, widths = by_source(split, names), split.column("sequences")
    sizes = [len(own) if held_out.paired else int(widths[own].sum()) for own in groups.values()]
    return {f"loss/{name}": np.repeat(list(groups), sizes) == name for name in groups}


def _reference_scores(
    model: Any, result: Result, held_out: HeldOut, dtype: torch.dtype, notes: list[str]
) -> NDArray[np.float64] | None:
    """Score with the adapter that the run started from, if it had one."""
    if result.recipe.adapter.start_from is None:
        return None
    if not (path := result.run / START).is_file():
        notes.append(f"{path} is missing, so the reward is a gain over the base, and not over the first adapter.")
        return None
    keep_reference(model, load_file(path), model.device)
    with as_reference(model):
        return _log_probabilities(model, None, result, held_out, dtype)


def _log_probabilities(
    model: Any, thinking: Thinking | None, result: Result, held_out: HeldOut, dtype: torch.dtype
) -> NDArray[np.float64]:
    """[examples, sides, 3]: the sum over each sequence's target tokens, their number, and 1 if it is labelled bad."""
    split, device = held_out.split, model.device
    longest = max(len(sequence) for position in range(len(split)) for sequence in split[position])
    packed = capabilities_of(model.config).why_unpacked(longest) is None
    share = packed and result.recipe.execution.share_prefixes
    budget = MICRO_BATCH_TOKENS[device.type] // (thinking.tokens_per_token if thinking else 1)
    partitioning = Partitioning(1, budget, share, packed, held_out.paired, crossover=math.inf)
    scores: list[tuple[float, int, bool]] = []
    with scoring(model, dtype) as scorer, Activity("Scoring") as activity:
        for positions in _parts(held_out):
            for micro in partition([split[position] for position in positions], partitioning)[0]:
                activity.show(f"{len(scores):,} sequences")
                if thinking is not None:
                    sums = thinking.log_likelihoods(scorer, micro.sequences, share)
                else:
                    batch = Batch(micro.sequences, packed, share)
                    sums = per_sequence(scorer(batch, device)[0].to(torch.float64), batch).tolist()
                scores += [
                    (total, sequence.targets, not sequence.desirable)
                    for total, sequence in zip(sums, micro.sequences, strict=True)
                ]
    return np.array(scores).reshape(-1, held_out.kind.width, 3)


def _parts(held_out: HeldOut) -> list[list[int]]:
    """Cut the examples' positions into parts, source by source, since partitioning changes the order within one."""
    split, names = held_out.split, source_names(held_out.found)
    groups = by_source(split, names or [""] * len(split.store.files))
    return [own[at : at + _EXAMPLES_AT_ONCE] for own in groups.values() for at in range(0, len(own), _EXAMPLES_AT_ONCE)]


def _preferences(scores: NDArray[np.float64], base: NDArray[np.float64], by_gain: bool) -> dict[str, list[bool]]:
    """The reward is the objective's own: for DPO the gain over the base, and otherwise the mean log-probability."""
    means, gains = scores[..., 0] / scores[..., 1], scores[..., 0] - base[..., 0]
    likelier, gained = ((rewards[:, 0] > rewards[:, 1]).tolist() for rewards in (means, gains))
    return {"reward_accuracy": gained, "likelihood_accuracy": likelier} if by_gain else {"reward_accuracy": likelier}
