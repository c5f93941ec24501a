"""Estimate a rank's memory, and choose the `auto` values under `execution` from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from pydantic import BaseModel

from trainer.batching.partition import GATHERED_TOKEN_SHARE
from trainer.console import size
from trainer.errors import UnfitError
from trainer.plan import second_model
from trainer.plan.machine import Machine
from trainer.plan.optimizers import automatic_strategies, optimizer_of, state_bytes
from trainer.plan.sizes import Sizes
from trainer.plan.strategies import sharding_of
from trainer.recipe.schema import Recipe, Strategy

NF4_BYTES = 0.516  # four bits, and a doubly quantized scale for each 64 values
_QUANTIZED_BYTES = {"nf4": NF4_BYTES, "int8": 1.0}
# Columns of the head at a time. On a CPU a tile should stay in cache, and on a GPU fill the device.
VOCABULARY_TILE = {"cpu": 1024, "cuda": 32768}
_SAMPLED_ROWS = {"cpu": 64, "cuda": 256}  # the most replies that are generated at a time
HEAD_TOKENS = 4096  # that the head takes at a time
_MLP_TILE_TOKENS = {"cpu": 1024, "cuda": 8192}  # enough for each expert's products to fill the device
_USABLE = {"cpu": 0.7, "cuda": 0.9}  # the rest is for the libraries, communication buffers and fragmentation
_USABLE_ON_HOST = 0.85  # the rest is for the processes, the data and the page cache
# What each adds to a step's time, beside arithmetic: copies that do not overlap, and smaller products.
_OFFLOAD_COST, _TILE_COST = 0.06, 0.01
_FIXED_COST = {"cpu": 12, "cuda": 500}  # of a micro-batch, in tokens
# To the best speed, for a smaller micro-batch to be preferred. A CPU's memory has other uses.
_CLOSE_ENOUGH = {"cpu": 1.07, "cuda": 1.03}
_MOST_SAMPLED_ON_CPU = 2048  # tokens of several groups in a micro-batch; more would only share their system prompt
_TOO_LITTLE_TO_SPARE = 2**28  # bytes of activations


class Choices(BaseModel):
    dtype: str
    strategy: Strategy
    micro_batch_tokens: int
    recomputed_layers: int
    keeps_attention: bool  # whether a recomputed layer keeps its attention's output, and so does not attend twice
    offloads: bool = False  # whether what recomputed layers keep lies in host memory
    tile_tokens: int | None = None  # that the MLP and the experts take at a time

    def describe(self) -> str:
        kept = " but for their attention" * self.keeps_attention
        recompute = f", {self.recomputed_layers} layers recomputed{kept}" * bool(self.recomputed_layers)
        offload = ", with what they keep in host memory" * self.offloads
        tiles = f", the MLP in tiles of {self.tile_tokens:,} tokens" if self.tile_tokens else ""
        return f"micro-batches of {self.micro_batch_tokens:,} tokens{recompute}{offload}{tiles}"


def _costs(choices: Choices) -> float:
    return _OFFLOAD_COST * choices.offloads + _TILE_COST * bool(choices.tile_tokens)


def sampled_rows(free: float, row_bytes: int, device: str) -> int:
    """Return how many replies to generate at a time, so that their cache takes up to a third of the `free` bytes."""
    return max(1, min(_SAMPLED_ROWS[device], int(free // (3 * row_bytes))))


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

    @property
    def usable_on_host(self) -> float:
        return self.machine.memory / self.local_ranks * _USABLE_ON_HOST

    @property
    def _most_sharded(self) -> str:
        return next(name for name in automatic_strategies(self.recipe) if sharding_of(name).weights)

    def frozen_bytes(self) -> float:
        quantized = min(self.sizes.quantizable, self.sizes.frozen)
        each = _QUANTIZED_BYTES.get(self.recipe.model.quantization, self._value_bytes)
        return quantized * each + (self.sizes.frozen - quantized) * self._value_bytes

    def state(self, strategy: str, on_device: bool = True) -> dict[str, float]:
        """Return the bytes that one rank holds between steps: on its device, or else wherever they lie."""
        sharding, trained = sharding_of(strategy), 4 * self.sizes.trainable
        share = 0 if sharding.on_host and self.machine.gpus and on_device else 1 / self.ranks
        weights = share if sharding.weights else 1
        whole = not sharding.gradients or (sharding.whole_adapter_gradients and self.recipe.adapter.type != "none")
        optimizer = state_bytes(self.recipe, self.sizes) + trained * sharding.master_copy
        second, name = self.sizes.second, "teacher_weights" if self.recipe.teacher else "reference_weights"
        return {
            "frozen_weights": self.frozen_bytes() * weights,
            **({name: second.parameters * self._value_bytes * weights} if second else {}),
            "trained_weights": trained * weights,
            "gradients": trained * (1 if whole else share),
            "optimizer": optimizer * (share if sharding.optimizer else 1),
        }

    def sampled_rows(self, strategy: str, tokens: int) -> int:
        """Return how many replies a rank generates at a time, where each has `tokens` tokens with its prompt."""
        free = self.usable - sum(self.state(strategy).values())
        return sampled_rows(free, self.sizes.cached * self._value_bytes * tokens, self._kind)

    def _kept_when_recomputed(self, choices: Choices, tokens: int) -> float:
        """Return the bytes of a layer's input, and of its attention's output where that is kept."""
        width = self.sizes.hidden + self.sizes.attention_width * choices.keeps_attention
        return width * self._value_bytes * tokens * self.recipe.objective.tokens_per_token

    def parts(self, choices: Choices, tokens: int) -> dict[str, float]:
        """Return the bytes on one rank's device at the peak of a micro-batch of `tokens` tokens."""
        sizes, value, recomputed = self.sizes, self._value_bytes, choices.recomputed_layers
        edges = self._kept_when_recomputed(choices, tokens) * (min(2, recomputed) if choices.offloads else recomputed)
        tokens *= self.recipe.objective.tokens_per_token
        # The backward pass adds the most in one tile, or in attention: its gradients, and the keys of shared prefixes.
        gathers = self.recipe.execution.share_prefixes and sizes.packs
        layer, passing = sizes.kept_bytes * tokens, (14.0 if gathers else 3.0) * sizes.attention_width * value * tokens
        if choices.tile_tokens and choices.tile_tokens < tokens:  # the MLP then keeps its input alone
            layer -= (sizes.mlp_bytes - sizes.hidden * value) * tokens
            passing = max(passing, 2 * sizes.widest_mlp_bytes * choices.tile_tokens)
        else:
            passing -= sizes.mlp_bytes * tokens  # which the MLP has freed by then
        if value == 2:  # autocast's copies of the trained weights
            layer += 2 * sizes.trainable / sizes.layers
        if self._kind == "cpu":  # SDPA's output for each segment, beside the joined one
            layer += sizes.attention_width * value * tokens * sizes.packs
        logits = min(tokens, HEAD_TOKENS) * min(sizes.vocabulary, VOCABULARY_TILE[self._kind])
        logits = tokens * sizes.vocabulary if sizes.full_logits else logits
        head: float = logits * self._logit_bytes + 16 * sizes.hidden * tokens
        layer_weights = sizes.largest_layer * (4 if self.recipe.adapter.type == "none" else value)
        outside_layers: float = 2 * sizes.vocabulary * sizes.hidden * value
        activations, sharded = (sizes.layers - recomputed) * layer + edges, sharding_of(choices.strategy).weights
        working = max(head, max(0.3 * layer, passing) + layer * (recomputed == sizes.layers))
        if second := sizes.second:
            outside_layers += second_model.gathered_bytes(second, value)
            if self.recipe.teacher:
                head = second_model.divergence_bytes(sizes, second, tokens, self._kind == "cuda")
                working = max(working, head + 16 * sizes.hidden * tokens) + second.hidden * value * tokens
            working = max(working, second_model.forward_bytes(second, value, tokens, sharded) - activations)
        return self.state(choices.strategy) | {
            "activations": activations,
            "working": working
            + 4 * sizes.largest_trained
            + (layer_weights if self.recipe.model.quantization != "none" else 0)
            + (16 * sizes.largest_matrix if optimizer_of(self.recipe).rule else 0),  # gathered, and its update
            "gathered_weights": 3 * layer_weights + outside_layers if sharded else 0,
        }

    def peak(self, choices: Choices, tokens: int) -> float:
        return sum(self.parts(choices, tokens).values())

    def on_host(self, choices: Choices, tokens: int) -> float:
        """Return the bytes that one rank offloads to host memory."""
        state = sum(self.state(choices.strategy, on_device=False).values()) - sum(self.state(choices.strategy).values())
        return state + choices.offloads * choices.recomputed_layers * self._kept_when_recomputed(choices, tokens)

    def fits(self, choices: Choices, tokens: int) -> bool:
        peak, on_host = self.peak(choices, tokens), self.on_host(choices, tokens)
        if not self.machine.gpus:
            return peak + on_host <= self.usable
        return peak <= self.usable and on_host <= self.usable_on_host

    def arithmetic(self, choices: Choices, length: int) -> float:
        """Return the arithmetic for an example of `length` tokens, over that with nothing recomputed."""
        sizes, layers = self.sizes, choices.recomputed_layers
        tiled = (sizes.layers - layers) * sizes.mlp_bytes / sizes.kept_bytes if choices.tile_tokens else 0
        again = sizes.recomputed_share(length, layers, not choices.keeps_attention)
        return 1 + again + tiled * sizes.recomputed_share(length, 1, False)

    def shortfall(self, strategy: str) -> str | None:
        """Say why the weights and optimizer alone cannot fit, if so. This bound is sure, unlike that on activations."""
        strategies = automatic_strategies(self.recipe) if strategy == "auto" else [strategy]
        needed, least = min((sum(self.state(name).values()), name) for name in strategies)
        capacity = self.capacity
        if needed == 0:
            needed, capacity = sum(self.state(least, on_device=False).values()), self.machine.memory / self.local_ranks
        if needed <= capacity:
            return None
        return (
            f"{self.recipe.model.name}{' with its teacher' * bool(self.recipe.teacher)} needs at least {size(needed)} "
            f"for each of {self.ranks} rank(s), and this machine has {self.machine.describe()}."
        )

    def require_fit(self, strategy: str) -> None:
        if reason := self.shortfall(strategy):
            raise UnfitError(
                f"{reason}\nTo try the recipe here on a miniature of its architecture, add SMOKE=1 to `make train` "
                "(--smoke to `trainer train`).\nFor the real run, use more GPUs with "
                f"execution.strategy={self._most_sharded}, or model.quantization=nf4."
            )

    def _ways(self, strategy: str, length: int) -> list[Choices]:
        """List the ways to hold activations that the recipe allows, the fastest first."""
        execution, layers, can_keep = self.recipe.execution, self.sizes.layers, self.sizes.packs
        setting, tile = execution.recompute, execution.tile_tokens
        most = layers if setting == "auto" or setting is True else int(setting)
        if most > layers:
            raise UnfitError(f"execution.recompute is {most}, and the model has {layers} layers. Set it to true.")
        if isinstance(tile, int) and not self.sizes.mlp_bytes:
            raise UnfitError(
                "execution.tile_tokens: this model's MLP cannot be run in tiles, nor can routers that are trained with "
                "a balancing loss. Set it to auto."
            )
        tiles = [tile] if tile != "auto" else [None, _MLP_TILE_TOKENS[self._kind]][: 1 + bool(self.sizes.mlp_bytes)]
        offloads = [False, True][: 1 + bool(self.machine.gpus)] if execution.offload == "auto" else [execution.offload]
        fewer = range(most) if setting == "auto" and execution.offload is not True else []
        ways = [(count, can_keep and count > 0, False, tiles[0]) for count in fewer]
        if most == 0:
            ways = [(0, False, False, tiles[0])]
        for keeps, offload, tile_tokens in product({can_keep, False}, offloads, tiles) if most else ():
            if offload or not (keeps and setting is True):  # `true` asks for the least memory on the device
                ways.append((most, keeps, offload, tile_tokens))
        names = ("recomputed_layers", "keeps_attention", "offloads", "tile_tokens")
        common = {"dtype": dtype_for(self.recipe, self.machine), "strategy": strategy, "micro_batch_tokens": 1}
        made = [Choices.model_validate(common | dict(zip(names, way, strict=True))) for way in ways]
        return sorted(made, key=lambda c: (c.offloads and setting is True, self.arithmetic(c, length) + _costs(c)))

    def _fastest_way(self, strategy: str, budget: int, longest: int) -> tuple[Choices, bool]:
        """Return the fastest way that fits, or else the one that comes nearest, and whether it fits."""
        tokens, ways = self.largest_micro_batch(budget, longest), self._ways(strategy, longest)
        fitting = next((way for way in ways if self.fits(way, tokens)), None)
        chosen = fitting or min(
            ways, key=lambda c: (self.on_host(c, tokens) > self.usable_on_host, self.peak(c, tokens))
        )
        return chosen.model_copy(update={"micro_batch_tokens": budget}), fitting is not None

    def largest_micro_batch(self, budget: int, longest: int) -> int:
        """`longest` is of an example, which is never split."""
        sampling = self.recipe.objective.sampling
        example = self._whole_group(longest) or longest * (sampling.samples if sampling else 1)
        most = example * self.recipe.training.batch_size
        return max(longest, min(budget, most)) if self.sizes.packs else longest

    def _whole_group(self, longest: int) -> int:
        """Return the budget that holds all replies to a prompt, or 0 where there are none to share it."""
        sampling = self.recipe.objective.sampling
        if not (sampling and self.sizes.packs and self.recipe.execution.share_prefixes):
            return 0
        branch = sampling.max_new_tokens + math.ceil((longest - sampling.max_new_tokens) * GATHERED_TOKEN_SHARE)
        return longest + (sampling.samples - 1) * branch

    def choose(self, strategy: str, longest: int, cost: Callable[[str, int], float] = lambda *_: 1.0) -> Choices:
        """The least communication that fits; then the smallest micro-batch that is about as fast as any.

        `cost` is a step's time under a token budget: a larger one shares and balances more, but may need recomputing.
        """
        given = self.recipe.execution.micro_batch_tokens
        doubling = (self.largest_micro_batch(2**power, longest) for power in range(8, 18))
        group = self._whole_group(longest)
        most = max(group, _MOST_SAMPLED_ON_CPU) if group and not self.machine.gpus else math.inf
        budgets = sorted(n for n in {*doubling, group} if 0 < n <= most) if given == "auto" else [given]

        if strategy == "auto":
            names = automatic_strategies(self.recipe)
            least = [self._fastest_way(name, budgets[0], longest) for name in names if not self.shortfall(name)]
            # The bus to the host is the slowest link: first without it, then for activations, and last for weights.
            usable = sorted(
                (c for c, fits in least if fits), key=lambda c: (sharding_of(c.strategy).on_host, c.offloads)
            )
            strategy = usable[0].strategy if usable else self._most_sharded if self.ranks > 1 else "ddp"
        options = [self._fastest_way(strategy, budget, longest) for budget in budgets]
        fitting = [choices for choices, fits in options if fits]
        if len(fitting) < 2:
            return options[0][0]

        # Sharing and balance, which are known from the data, may justify more recomputation. The fixed cost may not.
        def overhead(choices: Choices) -> float:
            recomputing = choices.recomputed_layers / self.sizes.layers * (0.35 if choices.keeps_attention else 0.5)
            return recomputing + _costs(choices)

        free = max(choices.micro_batch_tokens for choices in fitting if overhead(choices) == overhead(fitting[0]))
        if group <= free:  # so that a prompt is computed once
            fitting = [choices for choices in fitting if choices.micro_batch_tokens >= group]

        def time(choices: Choices) -> float:
            budget = choices.micro_batch_tokens
            return cost(strategy, budget) * (1 + overhead(choices)) * (1 + _FIXED_COST[self._kind] / min(budget, free))

        times = [time(choices) for choices in fitting]
        limit = _CLOSE_ENOUGH[self._kind] * min(times)
        return self._sparing(next(c for c, own in zip(fitting, times, strict=True) if own <= limit), longest)

    def _sparing(self, choices: Choices, longest: int) -> Choices:
        """On a CPU, keep an on-policy run's activations to the room that its sampler's cache takes anyway.

        Sampling is about half of such a step, so recomputing costs it half as much as another run.
        """
        sampling, budget = self.recipe.objective.sampling, choices.micro_batch_tokens
        if not sampling or self.machine.gpus:
            return choices
        replies = math.ceil(self.recipe.training.batch_size * sampling.samples / self.ranks)
        rows, tokens = (
            min(replies, self.sampled_rows(choices.strategy, longest)),
            self.largest_micro_batch(budget, longest),
        )
        room = max(_TOO_LITTLE_TO_SPARE, rows * longest * self.sizes.cached * self._value_bytes)
        ways = (way for way in self._ways(choices.strategy, longest) if self.fits(way, tokens) and not way.offloads)
        sparing = next((way for way in ways if self.parts(way, tokens)["activations"] <= room), choices)
        return sparing.model_copy(update={"micro_batch_tokens": budget})
