"""Choose the `auto` values under `execution`: the fastest strategy, micro-batch and recomputation that fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from trainer.errors import UnfitError
from trainer.plan.communication import traffic
from trainer.plan.gpus import MFU, peak_operations
from trainer.plan.memory import Choices, Footprint, dtype_for
from trainer.plan.optimizers import automatic_strategies
from trainer.plan.strategies import sharding_of

_MLP_TILE_TOKENS = {"cpu": 1024, "cuda": 8192}  # enough for each expert's products to fill the device
# What each adds to a step's time, beside arithmetic: copies that do not overlap, and smaller products.
_OFFLOAD_COST, _TILE_COST = 0.06, 0.01
_FIXED_COST = {"cpu": 64, "cuda": 500}  # of a micro-batch, in tokens
# To the best speed, for a smaller micro-batch to be preferred. A CPU's memory has other uses.
_CLOSE_ENOUGH = {"cpu": 1.07, "cuda": 1.03}
_MOST_SAMPLED_ON_CPU = 2048  # tokens of several groups in a micro-batch; more would only share their system prompt
_BETWEEN_ON_CPU = range(384, 2048, 256)  # further sizes of micro-batch, since a CPU needs no large one to be fast
_TOO_LITTLE_TO_SPARE = 2**28  # bytes of activations
_UNLIMITED = 2**62


@dataclass(frozen=True)
class StepCost:
    """What the cost model says of a run's first steps."""

    time: float = 1.0  # of the mean step, in tokens
    cache_tokens: int = 0  # the most that any rank's prefix cache held
    micro_batches: float | None = None  # of the busiest rank in the mean step; a pass forward alone counts half


CostModel = Callable[[str, int, int], StepCost]
"""Takes a strategy, the tokens of a micro-batch and those of the prefix cache."""


def without_data(*_: object) -> StepCost:
    return StepCost()


def choose_execution(footprint: Footprint, strategy: str, longest: int, cost: CostModel = without_data) -> Choices:
    """Take the least communication that fits; then the smallest micro-batch that is about as fast as any.

    `longest` is the tokens of the longest example. A larger micro-batch shares and balances more, but may need
    recomputation.
    """
    budgets = _budgets(footprint, longest)
    if strategy == "auto":
        strategy = _strategy(footprint, budgets[0], longest)
    options = [_fastest_way(footprint, strategy, budget, longest) for budget in budgets]
    fitting = [choices for choices, fits in options if fits]
    if not fitting:
        return options[0][0]

    # Sharing and balance, which are known from the data, may justify more recomputation. The fixed cost may not.
    least_overhead = _overhead(footprint, fitting[0])
    free = max(choices.micro_batch_tokens for choices in fitting if _overhead(footprint, choices) == least_overhead)
    group, fixed_cost = footprint.whole_group(longest), _FIXED_COST[footprint.device]
    may_choose = len(fitting) > 1
    if group <= free:  # so that a prompt is computed once
        fitting = [choices for choices in fitting if choices.micro_batch_tokens >= group]

    def time(choices: Choices, step: StepCost) -> float:
        passes = max(step.micro_batches or step.time / choices.micro_batch_tokens, step.time / free)
        computing = (step.time + fixed_cost * passes) * (1 + _overhead(footprint, choices))
        return max(computing, _exchanging(footprint, choices, step))

    timed = []
    for choices in fitting:
        sized = [(time(own, step), own) for own, step in _cache_sizes(footprint, choices, longest, cost)]
        timed.append(min(sized, key=lambda option: option[0]))
    limit = _CLOSE_ENOUGH[footprint.device] * min(own for own, _ in timed)
    chosen = next(choices for own, choices in timed if own <= limit)
    return _sparing(footprint, chosen, longest) if may_choose else chosen


def _budgets(footprint: Footprint, longest: int) -> list[int]:
    """List the sizes of micro-batch to choose from, in rising order."""
    given = footprint.recipe.execution.micro_batch_tokens
    if given != "auto":
        return [given]
    sizes = [2**power for power in range(8, 18)]
    if not footprint.machine.gpus:
        sizes += _BETWEEN_ON_CPU
    budgets = {footprint.largest_micro_batch(size, longest) for size in sizes}
    group = footprint.whole_group(longest)
    most = max(group, _MOST_SAMPLED_ON_CPU) if group and not footprint.machine.gpus else math.inf
    return sorted(budget for budget in budgets | {group} if 0 < budget <= most)


def _strategy(footprint: Footprint, budget: int, longest: int) -> str:
    names = [name for name in automatic_strategies(footprint.recipe) if not footprint.shortfall(name)]
    least = [_fastest_way(footprint, name, budget, longest) for name in names]
    fitting = [choices for choices, fits in least if fits]
    if not fitting:
        return footprint.most_sharded if footprint.ranks > 1 else "ddp"

    # The bus to the host is the slowest link: first without it, then for activations, and last for weights.
    def slowness(choices: Choices) -> tuple[bool, bool, float]:
        sent = traffic(footprint, choices, footprint.micro_batches(budget, longest))
        return sharding_of(choices.strategy).on_host, choices.offloads, max(sent.seconds(footprint))

    return min(fitting, key=slowness).strategy


def _exchanging(footprint: Footprint, choices: Choices, step: StepCost) -> float:
    """Return the time that a step's communication takes, in the tokens that a known GPU computes meanwhile."""
    peak = peak_operations(footprint.machine.gpus[0]) if footprint.machine.gpus else None
    if peak is None or step.micro_batches is None:
        return 0
    seconds = max(traffic(footprint, choices, step.micro_batches).seconds(footprint))
    return seconds * MFU[0] * peak / max(1, footprint.sizes.operations(tokens=1, targets=0, pairs=0))


def _cache_sizes(
    footprint: Footprint, uncached: Choices, longest: int, cost: CostModel
) -> list[tuple[Choices, StepCost]]:
    """List the ways that fit with a prefix cache, the largest first, and then `uncached`.

    The largest is twice what the first steps need, since later ones may need more.
    """
    strategy, budget = uncached.strategy, uncached.micro_batch_tokens
    whole = cost(strategy, budget, _UNLIMITED)
    if not whole.cache_tokens:
        return [(uncached, whole)]
    options = []
    for size in (2 * whole.cache_tokens, whole.cache_tokens, whole.cache_tokens // 2):
        choices, fits = _fastest_way(footprint, strategy, budget, longest, size)
        if not fits:
            continue
        options.append((choices, whole if size >= whole.cache_tokens else cost(strategy, budget, size)))
        if _overhead(footprint, choices) == _overhead(footprint, uncached):  # a smaller one would gain nothing
            break
    return [*options, (uncached, cost(strategy, budget, 0))]


def _copying_cost(choices: Choices) -> float:
    return (_OFFLOAD_COST if choices.offloads else 0) + (_TILE_COST if choices.tile_tokens else 0)


def _overhead(footprint: Footprint, choices: Choices) -> float:
    """Estimate the share that recomputation, offloading and tiles add to a step's time."""
    recomputing = choices.recomputed_layers / footprint.sizes.layers * (0.35 if choices.keeps_attention else 0.5)
    return recomputing + _copying_cost(choices)


def _recomputed_at_most(footprint: Footprint) -> int:
    setting, layers = footprint.recipe.execution.recompute, footprint.sizes.layers
    most = layers if setting == "auto" or setting is True else int(setting)
    if most > layers:
        raise UnfitError(f"execution.recompute is {most}, and the model has {layers} layers. Set it to true.")
    return most


def _tile_sizes(footprint: Footprint) -> list[int | None]:
    setting, can_tile = footprint.recipe.execution.tile_tokens, footprint.sizes.mlp_bytes > 0
    if isinstance(setting, int) and not can_tile:
        raise UnfitError(
            "execution.tile_tokens: this model's MLP cannot be run in tiles, nor can routers that are trained with "
            "a balancing loss. Set it to auto."
        )
    if setting != "auto":
        return [setting]
    return [None, _MLP_TILE_TOKENS[footprint.device]] if can_tile else [None]


def _ways_to_hold(footprint: Footprint, strategy: str, budget: int, longest: int, cache_tokens: int) -> list[Choices]:
    """List the ways to hold activations that the recipe allows, the fastest first."""
    execution, can_keep = footprint.recipe.execution, footprint.sizes.packs
    most, tiles = _recomputed_at_most(footprint), _tile_sizes(footprint)
    common = {"dtype": dtype_for(footprint.recipe, footprint.machine), "strategy": strategy}

    def way(layers: int, keeps_attention: bool, offloads: bool, tile_tokens: int | None) -> Choices:
        held = {"recomputed_layers": layers, "keeps_attention": keeps_attention, "offloads": offloads}
        sizes = {"micro_batch_tokens": budget, "tile_tokens": tile_tokens, "prefix_cache_tokens": cache_tokens}
        return Choices.model_validate(common | held | sizes)

    if most == 0:
        return [way(0, False, False, tiles[0])]
    ways = []
    if execution.recompute == "auto" and execution.offload is not True:
        ways += [way(layers, can_keep and layers > 0, False, tiles[0]) for layers in range(most)]
    offloading = [False, True] if footprint.machine.gpus else [False]
    if execution.offload != "auto":
        offloading = [execution.offload]
    least_memory = execution.recompute is True
    for keeps, offloads, tile_tokens in product({can_keep, False}, offloading, tiles):
        if offloads or not (keeps and least_memory):
            ways.append(way(most, keeps, offloads, tile_tokens))

    def slowness(choices: Choices) -> tuple[bool, float]:
        return choices.offloads and least_memory, footprint.arithmetic(choices, longest) + _copying_cost(choices)

    return sorted(ways, key=slowness)


def _ways(footprint: Footprint, strategy: str, budget: int, longest: int, cache_tokens: int) -> list[Choices]:
    """List every way that the recipe allows, in the order of preference: all within a node before any across nodes."""
    ways = _ways_to_hold(footprint, strategy, budget, longest, cache_tokens)
    setting = footprint.recipe.execution.shard_within_node
    if setting is False or not sharding_of(strategy).weights or min(footprint.nodes, footprint.local_ranks) < 2:
        return ways
    within = [way.model_copy(update={"shards_within_node": True}) for way in ways]
    return within if setting is True else within + ways


def _fastest_way(
    footprint: Footprint, strategy: str, budget: int, longest: int, cache_tokens: int = 0
) -> tuple[Choices, bool]:
    """Return the fastest way that fits, or else the one that comes nearest, and whether it fits."""
    tokens = footprint.largest_micro_batch(budget, longest)
    ways = _ways(footprint, strategy, budget, longest, cache_tokens)
    for way in ways:
        if footprint.fits(way, tokens):
            return way, True

    def excess(way: Choices) -> tuple[bool, float]:
        return footprint.on_host(way, tokens) > footprint.usable_on_host, footprint.peak(way, tokens)

    return min(ways, key=excess), False


def _sparing(footprint: Footprint, choices: Choices, longest: int) -> Choices:
    """On a CPU, keep an on-policy run's activations to the room that its sampler's cache takes anyway.

    Sampling is about half of such a step, so recomputing costs it half as much as another run.
    """
    sampling, budget = footprint.recipe.objective.sampling, choices.micro_batch_tokens
    if not sampling or footprint.machine.gpus:
        return choices
    replies = math.ceil(footprint.recipe.training.batch_size * sampling.samples / footprint.ranks)
    rows = min(replies, footprint.sampled_rows(choices.strategy, longest))
    room = max(_TOO_LITTLE_TO_SPARE, rows * longest * footprint.sizes.cached * footprint.value_bytes)
    tokens = footprint.largest_micro_batch(budget, longest)
    for way in _ways(footprint, choices.strategy, budget, longest, choices.prefix_cache_tokens):
        if footprint.fits(way, tokens) and not way.offloads and footprint.parts(way, tokens)["activations"] <= room:
            return way
    return choices
