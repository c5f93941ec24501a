"""What each optimizer holds and which strategies can run it, in one table for the engine and the plan."""

from dataclasses import dataclass

from trainer.errors import UnfitError
from trainer.plan.sizes import Sizes
from trainer.plan.strategies import AUTOMATIC, STRATEGIES
from trainer.recipe.schema import Optimizer, Recipe, Strategy

ADAMW_BYTES = 8  # two moments in fp32
BLOCK = 256  # values of an 8-bit moment that share a scale


@dataclass(frozen=True)
class OptimizerKind:
    """AdamW updates every trained parameter but the layers' matrices, where `rule` names a class for those."""

    rule: str | None = None  # as module:name
    state_bytes: float = ADAMW_BYTES  # for each value of such a matrix
    needs_whole: str = ""  # why the rule must see a matrix whole


OPTIMIZERS: dict[Optimizer, OptimizerKind] = {
    "adamw": OptimizerKind(),
    "adamw_8bit": OptimizerKind(
        "trainer.engine.optim.optimizers:AdamW8bit", 2 * (1 + 4 / BLOCK), "scales its moments in blocks of each matrix"
    ),
    "muon": OptimizerKind("trainer.engine.optim.optimizers:Muon", 4, "orthogonalizes the update of each matrix"),
}


def optimizer_of(recipe: Recipe) -> OptimizerKind:
    return OPTIMIZERS[recipe.training.optimizer]


def state_bytes(recipe: Recipe, sizes: Sizes) -> float:
    """Return the size of the optimizer's whole state."""
    matrices = sizes.trained_in_matrices
    return matrices * optimizer_of(recipe).state_bytes + (sizes.trainable - matrices) * ADAMW_BYTES


def automatic_strategies(recipe: Recipe) -> list[Strategy]:
    """Return the strategies that `auto` chooses among, in the order of their communication."""
    return (
        [name for name, sharding in STRATEGIES.items() if not sharding.flat] if optimizer_of(recipe).rule else AUTOMATIC
    )


def require_pairing(recipe: Recipe, strategy: str) -> None:
    """Refuse a strategy under which the optimizer's result would be wrong, or would depend on the number of ranks."""
    if optimizer_of(recipe).rule and strategy not in ("auto", *automatic_strategies(recipe)):
        raise UnfitError(
            f"training.optimizer={recipe.training.optimizer} {optimizer_of(recipe).needs_whole}, and {strategy} hands "
            "an optimizer flat slices of many.\n"
            "Set execution.strategy to auto, ddp or fsdp, or training.optimizer=adamw."
        )
