"""Estimate a rank's memory, and choose the `auto` values under `execution` from it."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from trainer.console import size
from trainer.errors import UnfitError
from trainer.plan.machine import Machine
from trainer.plan.sizes import Sizes
from trainer.recipe.schema import Recipe, Strategy

NF4_BYTES = 0.516  # four bits, and a doubly quantized scale for each 64 values
SHARDS_WEIGHTS = ("zero3", "zero3_offload", "fsdp")
# Columns of the head at a time. On a CPU a tile should stay in cache, and on a GPU fill the device.
VOCABULARY_TILE = {"cpu": 1024, "cuda": 32768}
_TILE_TOKENS = 4096
_BY_COMMUNICATION: tuple[Strategy, ...] = ("ddp", "zero1", "zero2", "zero3", "zero3_offload")
_USABLE = {"cpu": 0.7, "cuda": 0.9}  # the rest is for the libraries, communication buffers and fragmentation
_FIXED_COST = {"cpu": 12, "cuda": 500}  # of a micro-batch, in tokens
# To the best speed, for a smaller micro-batch to be preferred. A CPU's memory has other uses.
_CLOSE_ENOUGH = {"cpu": 1.07, "cuda": 1.03}


class Choices(BaseModel):
    dtype: str
    strategy: Strategy
    micro_batch_tokens: int
    recomputed_layers: int
    keeps_attention: bool  # whether a recomputed layer keeps its attention's output, and so does not attend twice

    def describe(self) -> str:
        kept = " but for their attention" * self.keeps_attention
        recompute = f", {self.recomputed_layers} layers recomputed{kept}" * bool(self.recomputed_layers)
        return f"micro-batches of {self.micro_batch_tokens:,} tokens{recompute}"


def dtype_for(recipe: Recipe, machine: Machine) -> str:
    return recipe.model.dtype if recipe.model.dtype != "auto" else "bf16" if machine.gpus else "fp32"


@dataclass(frozen=True)
class Footprint:
    recipe: Recipe
    sizes: Sizes
    machine: Machine
    ranks: int
    local_ranks: int

    @property
    def _kind(self) -> str:
        return "cuda" if self.machine.gpus else "cpu"

    @property
    def _value_bytes(self) -> int:
        return 2 if dtype_for(self.recipe, self.machine) == "bf16" else 4

    @property
    def _logit_bytes(self) -> int:
        """With their temporary copies, of which TRL's head makes many on a CPU, and that for a frozen head few."""
        if self._kind == "cuda" and not self.sizes.full_logits:
            return self._value_bytes
        frozen = self.sizes.largest_trained < self.sizes.vocabulary * self.sizes.hidden
        return 12 if frozen and self._value_bytes == 4 else 26

    @property
    def capacity(self) -> float:
        return self.machine.gpu_memory or self.machine.memory / self.local_ranks

    @property
    def usable(self) -> float:
        return self.capacity * _USABLE[self._kind]

    def frozen_bytes(self) -> float:
        quantized = min(self.sizes.quantizable, self.sizes.frozen) if self.recipe.model.quantization == "nf4" else 0
        return quantized * NF4_BYTES + (self.sizes.frozen - quantized) * self._value_bytes

    def state(self, strategy: str) -> dict[str, float]:
        """What one rank holds between steps. ZeRO has a master copy of its share, beside Adam's two moments."""
        share = 0 if strategy == "zero3_offload" and self.machine.gpus else 1 / self.ranks
        weights = share if strategy in SHARDS_WEIGHTS else 1
        adds_up_whole = strategy in ("ddp", "zero1") or (strategy == "fsdp" and self.recipe.adapter.type != "none")
        trained = 4 * self.sizes.trainable
        return {
            "frozen_weights": self.frozen_bytes() * weights,
            "trained_weights": trained * weights,
            "gradients": trained * (1 if adds_up_whole else share),
            "optimizer": trained * {"ddp": 2, "fsdp": 2 * share}.get(strategy, 3 * share),
        }

    def parts(self, choices: Choices, tokens: int) -> dict[str, float]:
        """Bytes on one rank at the peak of a micro-batch of `tokens` tokens."""
        sizes, value, recomputed = self.sizes, self._value_bytes, choices.recomputed_layers
        tokens *= self.recipe.objective.tokens_per_token
        layer = sizes.kept_bytes * tokens
        if value == 2:  # autocast's copies of the trained weights
            layer += 2 * sizes.trainable / sizes.layers
        if self._kind == "cpu":  # SDPA's output for each segment, beside the joined one
            layer += sizes.attention_width * value * tokens * sizes.packs
        edge = (sizes.hidden + sizes.attention_width * choices.keeps_attention) * value * tokens
        logits = min(tokens, _TILE_TOKENS) * min(sizes.vocabulary, VOCABULARY_TILE[self._kind])
        logits = tokens * sizes.vocabulary if sizes.full_logits else logits
        head = logits * self._logit_bytes + 16 * sizes.hidden * tokens
        layer_weights = sizes.largest_layer * (4 if self.recipe.adapter.type == "none" else value)
        outside_layers = 2 * sizes.vocabulary * sizes.hidden * value
        return self.state(choices.strategy) | {
            "activations": (sizes.layers - recomputed) * layer + recomputed * edge,
            "working": max(head, layer * (0.5 + (recomputed == sizes.layers)))
            + 4 * sizes.largest_trained
            + (layer_weights if self.recipe.model.quantization == "nf4" else 0),
            "gathered_weights": 3 * layer_weights + outside_layers if choices.strategy in SHARDS_WEIGHTS else 0,
        }

    def peak(self, choices: Choices, tokens: int) -> float:
        return sum(self.parts(choices, tokens).values())

    def shortfall(self, strategy: str) -> str | None:
        """Why the weights and optimizer alone cannot fit, if so. This bound is sure, unlike that on activations."""
        strategies = _BY_COMMUNICATION if strategy == "auto" else [strategy]
        needed, capacity = min(sum(self.state(name).values()) for name in strategies), self.capacity
        if needed == 0:
            needed, capacity = sum(self.state("zero3").values()), self.machine.memory / self.local_ranks
        if needed <= capacity:
            return None
        return (
            f"{self.recipe.model.name} needs at least {size(needed)} for each of {self.ranks} rank(s), and this "
            f"machine has {self.machine.describe()}."
        )

    def require_fit(self, strategy: str) -> None:
        if reason := self.shortfall(strategy):
            raise UnfitError(
                f"{reason}\nTo try the recipe here on a miniature of its architecture, add SMOKE=1 to `make train` "
                "(--smoke to `trainer train`).\nFor the real run, use more GPUs with execution.strategy=zero3, or "
                "model.quantization=nf4."
            )

    def _least_recompute(self, strategy: str, budget: int, tokens: int) -> tuple[Choices, bool]:
        """And whether that fits."""
        layers, setting = self.sizes.layers, self.recipe.execution.recompute
        ways = [(count, self.sizes.packs) for count in range(1, layers + 1)] if setting == "auto" else []
        ways = [(0, False)] * (setting is not True) + ways + [(layers, False)] * (setting is not False)
        common = {"dtype": dtype_for(self.recipe, self.machine), "strategy": strategy, "micro_batch_tokens": budget}
        for count, keeps in ways:
            choices = Choices.model_validate(common | {"recomputed_layers": count, "keeps_attention": keeps})
            if self.peak(choices, tokens) <= self.usable:
                return choices, True
        return choices, False

    def largest_micro_batch(self, budget: int, longest: int) -> int:
        """`longest` is of an example, which is never split."""
        return max(longest, min(budget, longest * self.recipe.training.batch_size)) if self.sizes.packs else longest

    def choose(self, strategy: str, longest: int, cost: Callable[[str, int], float] = lambda *_: 1.0) -> Choices:
        """The least communication that fits; then the smallest micro-batch that is about as fast as any.

        `cost` is a step's time under a token budget: a larger one shares and balances more, but may need recomputing.
        """
        given = self.recipe.execution.micro_batch_tokens
        doubling = (self.largest_micro_batch(2**power, longest) for power in range(8, 18))
        budgets = sorted(set(doubling)) if given == "auto" else [given]

        def fitted(strategy: str, budget: int) -> tuple[Choices, bool]:
            return self._least_recompute(strategy, budget, self.largest_micro_batch(budget, longest))

        if strategy == "auto":
            usable = (name for name in _BY_COMMUNICATION if fitted(name, budgets[0])[1] and not self.shortfall(name))
            strategy = next(usable, "zero3" if self.ranks > 1 else "ddp")
        options = [fitted(strategy, budget) for budget in budgets]
        fitting = [choices for choices, fits in options if fits]
        if len(fitting) < 2:
            return options[0][0]

        # Sharing and balance, which are known from the data, may justify more recomputation. The fixed cost may not.
        free = max(c.micro_batch_tokens for c in fitting if c.recomputed_layers == fitting[0].recomputed_layers)

        def time(choices: Choices) -> float:
            recomputing = choices.recomputed_layers / self.sizes.layers * (0.35 if choices.keeps_attention else 0.5)
            budget = choices.micro_batch_tokens
            return cost(strategy, budget) * (1 + recomputing) * (1 + _FIXED_COST[self._kind] / min(budget, free))

        times = [time(choices) for choices in fitting]
        limit = _CLOSE_ENOUGH[self._kind] * min(times)
        return next(choices for choices, own in zip(fitting, times, strict=True) if own <= limit)
