"""The rules that only a new run must meet. They are not the schema's, so that a stored run opens and resumes."""

from trainer.recipe import credentials
from trainer.recipe.schema import Recipe


def require_fit_for_new_run(recipe: Recipe) -> None:
    """Refuse a recipe that no run should begin with."""
    credentials.refuse_typed_in(recipe)
