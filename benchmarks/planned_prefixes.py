"""Count by the plan what the prefix cache saves zen-coder-flash, on pieces that begin with the same 16,384 tokens."""

import numpy as np

from trainer.batching.partition import Partitioning, partition
from trainer.data.examples import Example, Tokens
from trainer.model.loading.source import find_architecture
from trainer.plan.gpus import parse_gpus
from trainer.plan.sizes import Sizes
from trainer.recipe.load import load_recipe
from trainer.workflows.preflight.check import inspect_model

START, BUDGET, PIECES, RANKS = 16384, 32768, 128, 8
LENGTHS = [32768, 31744, 30720, 24576]


def operations(sizes: Sizes, length: int, cache_tokens: int) -> float:
    """Return those of a step under ZeRO-3, where all that follows the start is trained."""
    positions = np.arange(length)
    trained = positions >= START
    pieces = [Example.of(Tokens(positions + trained * (1 + piece), trained)) for piece in range(PIECES)]
    partitioning = Partitioning(RANKS, BUDGET, True, True, False, sizes.crossover, True, cache_tokens)
    micros = [micro for rank in partition(pieces, partitioning) for micro in rank]
    tokens, pairs = sum(micro.tokens for micro in micros), sum(map(partitioning.pairs, micros))
    return sizes.operations(tokens, PIECES * (length - START), pairs)


def main() -> None:
    recipe = load_recipe("zen-coder-flash")
    sizes = inspect_model(recipe, find_architecture(recipe.model), parse_gpus("H200")[0])
    print(f"{PIECES} pieces on {RANKS} ranks. Operations are over those without the cache.\n")
    print("| tokens in a piece | with the cache | if the start cost nothing |\n|---|---|---|")
    for length in LENGTHS:
        without, cached = operations(sizes, length, 0), operations(sizes, length, START)
        starts = RANKS * sizes.operations(START, 0, START**2 / 2)
        print(f"| {length:,} | {cached / without:.3f} | {(cached - starts) / without:.3f} |")


if __name__ == "__main__":
    main()
