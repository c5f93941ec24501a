"""Estimate a rank's memory, and choose the `auto` values under `execution` from it."""

from dataclasses import dataclass

from pydantic import BaseModel

from trainer.console import size
from trainer.errors import UnfitError
from trainer.plan.machine import Machine
from trainer.recipe.schema import Recipe, Strategy

NF4_BYTES = 0.516  # four bits, and a doubly quantized scale for each 64 values
SHARDS_WEIGHTS = ("zero3", "zero3_offload", "fsdp")
_BY_COMMUNICATION: tuple[Strategy, ...] = ("ddp", "zero1", "zero2", "zero3", "zero3_offload")
_LARGEST_USEFUL_BUDGET = {"cpu": 2048, "gpu": 16384}
_USABLE = {"cpu": 0.7, "gpu": 0.9}


class Sizes(BaseModel):
    parameters: int  # of the base model
    frozen: int
    trainable: int = 0
    quantizable: int = 0
    layers: int = 1
    hidden: int = 0
    active: int = 0  # parameters of the layers that one token passes through
    widths: int = 0  # the inputs and outputs of those matrices, added up
    attention_width: int = 1

    @property
    def crossover(self) -> float:
        """The context at which a token's attention (4 × width × context) costs as much as its matrices (2 × active)."""
        return max(1.0, self.active / (2 * self.attention_width * self.layers))


class Choices(BaseModel):
    dtype: str
    strategy: Strategy
    micro_batch_tokens: int
    recompute: bool


@dataclass(frozen=True)
class Footprint:
    recipe: Recipe
    sizes: Sizes
    machine: Machine
    ranks: int
    local_ranks: int

    @property
    def _kind(self) -> str:
        return "gpu" if self.machine.gpus else "cpu"

    @property
    def dtype(self) -> str:
        asked = self.recipe.model.dtype
        return asked if asked != "auto" else "bf16" if self.machine.gpus else "fp32"

    @property
    def _value_bytes(self) -> int:
        return 2 if self.dtype == "bf16" else 4

    @property
    def capacity(self) -> float:
        return self.machine.gpu_memory or self.machine.memory / self.local_ranks

    def frozen_bytes(self) -> float:
        quantized = min(self.sizes.quantizable, self.sizes.frozen) if self.recipe.model.quantization == "nf4" else 0
        return quantized * NF4_BYTES + (self.sizes.frozen - quantized) * self._value_bytes

    def state_bytes(self, strategy: str) -> float:
        """Weights, gradients and Adam's two moments on one rank."""
        if strategy == "zero3_offload" and self.machine.gpus:
            return 0.0
        whole, sharded = {"ddp": (16, 0), "zero1": (8, 12), "zero2": (4, 16), "fsdp": (0, 16)}.get(strategy, (0, 20))
        frozen = self.frozen_bytes() / (self.ranks if strategy in SHARDS_WEIGHTS else 1)
        return frozen + self.sizes.trainable * (whole + sharded / self.ranks)

    def token_bytes(self, recompute: bool) -> float:
        """What the backward pass needs kept for each token."""
        sizes = self.sizes
        layer = 1.6 * sizes.widths / sizes.layers * self._value_bytes + 16 * sizes.hidden
        return sizes.layers * sizes.hidden * self._value_bytes + 2 * layer if recompute else sizes.layers * layer

    def _tokens_that_fit(self, strategy: str, recompute: bool) -> int:
        gathered = 3 * self.frozen_bytes() / self.sizes.layers if strategy in SHARDS_WEIGHTS else 0
        room = self.capacity * _USABLE[self._kind] - self.state_bytes(strategy) - gathered
        return int(room / max(1.0, self.token_bytes(recompute)))

    def shortfall(self, strategy: str) -> str | None:
        """Why the weights and optimizer alone cannot fit, if so. This bound is sure, unlike that on activations."""
        strategies = _BY_COMMUNICATION if strategy == "auto" else [strategy]
        needed, capacity = min(map(self.state_bytes, strategies)), self.capacity
        if needed == 0:
            needed, capacity = self.state_bytes("zero3"), self.machine.memory / self.local_ranks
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

    def choose(self, strategy: str, longest: int) -> Choices:
        """The least communication that fits; then no recompute if that fits; then the largest useful micro-batch."""
        execution = self.recipe.execution
        given = execution.micro_batch_tokens
        needed = max(longest, 0 if given == "auto" else given)
        if strategy == "auto":
            fitting = (s for s in _BY_COMMUNICATION if self._tokens_that_fit(s, recompute=True) >= needed)
            strategy = next(fitting, "zero3" if self.ranks > 1 else "ddp")
        useful = _LARGEST_USEFUL_BUDGET[self._kind]
        recompute = execution.recompute
        if recompute == "auto":
            recompute = self._tokens_that_fit(strategy, recompute=False) < max(needed, useful // 4)
        budget = max(longest, min(useful, self._tokens_that_fit(strategy, recompute))) if given == "auto" else given
        return Choices.model_validate(
            {"dtype": self.dtype, "strategy": strategy, "micro_batch_tokens": budget, "recompute": recompute}
        )
