"""What is optimized. An objective gives sums over a micro-batch; the engine divides them by the step's counts."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from trainer.errors import UnfitError
from trainer.model.adapters.inject import switch_off_own_dropout
from trainer.model.loading.source import ModelSource
from trainer.objectives.base import Metric, Objective
from trainer.recipe import user_code
from trainer.recipe.objectives import OBJECTIVES, ObjectiveSettings
from trainer.recipe.plugins import find_objective
from trainer.recipe.schema import Recipe

_LINE_KEYS = {
    "step",
    "loss",
    "balancing_loss",
    "grad_norm",
    "learning_rate",
    "examples",
    "tokens",
    "target_tokens",
    "seconds",
}


def objective_for(settings: ObjectiveSettings, plugins: Sequence[str] = ()) -> Objective:
    """Build the objective that `settings.type` names, from the table or from one of the recipe's `plugins`."""
    if settings.type in OBJECTIVES:
        return resolve_name(OBJECTIVES[settings.type].path)(settings)
    registered = find_objective(settings.type, plugins)
    with user_code.blamed("plugins", UnfitError):
        objective = registered.objective(registered.checked(settings))
    metrics = getattr(objective, "metrics", None)
    if not isinstance(metrics, dict) or not any(isinstance(m, Metric) and m.weight for m in metrics.values()):
        raise UnfitError(
            f"plugins: {registered.place}: the objective has no loss. Give one of its metrics a weight, as in "
            'metrics = {"my_loss": Metric("examples", weight=1.0)}.'
        )
    if taken := metrics.keys() & _LINE_KEYS:
        raise UnfitError(f'plugins: {registered.place}: a step\'s line has "{min(taken)}" already. Rename that metric.')
    return objective


def attached_objective(recipe: Recipe, model: Any, source: ModelSource) -> Objective:
    """Build the recipe's objective, with its own parameters beside `model`'s."""
    objective = objective_for(recipe.objective, recipe.plugins)
    if recipe.objective.uses_reference:
        switch_off_own_dropout(model)
    with user_code.blamed("plugins", UnfitError):
        objective.attach(model, source)
    for name, parameter in objective.named_parameters():
        if not parameter.ndim:
            raise UnfitError(f"plugins: the objective's {name} has no dimension for FSDP to shard. Give it shape (1,).")
    return objective
