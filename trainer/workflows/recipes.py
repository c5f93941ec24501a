"""Load a recipe for a workflow that runs it, which imports its plug-ins."""

from collections.abc import Sequence

from trainer.console import say
from trainer.recipe.importers.llama_factory.dataset_info import with_data_sets_looked_up
from trainer.recipe.load import load_recipe
from trainer.recipe.plugins import with_plugins
from trainer.recipe.schema import Recipe


def runnable_recipe(name: str, overrides: Sequence[str] = (), smoke: bool = False) -> Recipe:
    if not smoke:
        return with_plugins(with_data_sets_looked_up(load_recipe(name, overrides)))
    from trainer.workflows.smoke import smoke_recipe

    recipe = smoke_recipe(name, overrides)
    say(f"Smoke run: {recipe.model.name} has random weights. It shows that the recipe runs, and learns nothing of use.")
    return recipe
