"""Keep credentials out of recipes. A reward's option names an environment variable instead, as `${env:NAME}`.

The recipe holds that reference wherever it is stored or shown. Only the call of the reward gets the value.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from trainer.console import is_credential
from trainer.errors import UnfitError
from trainer.recipe.rewards import KEY
from trainer.recipe.schema import Recipe

_REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")
Change = Callable[[str, str], str]  # from an option's name and its text to its new text


def _mapped(value: Any, change: Change, name: str = "") -> Any:
    """Apply `change` to each text among options, at any depth."""
    if isinstance(value, dict):
        return {key: _mapped(item, change, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change, name) for item in value]
    return change(name, value) if isinstance(value, str) else value


def _texts(recipe: Recipe) -> list[tuple[str, str]]:
    """List each text among the rewards' options, with its option's name."""
    found = []

    def note(name: str, text: str) -> str:
        found.append((name, text))
        return text

    _mapped([reward.options for reward in recipe.objective.scored_by], note)
    return found


def _with_options(recipe: Recipe, change: Change) -> Recipe:
    rewards = [
        reward.model_copy(update={"options": _mapped(reward.options, change)}) for reward in recipe.objective.scored_by
    ]
    return recipe.changed("objective", rewards=rewards) if rewards else recipe


def _is_typed_in(name: str, text: str) -> bool:
    return is_credential(name, text) and not _REFERENCE.search(text)


def _reference_for(name: str) -> str:
    return "${env:" + re.sub(r"\W", "_", name).upper() + "}"


def variable_names(recipe: Recipe) -> list[str]:
    """List the environment variables that the recipe's options name, which must be set wherever it runs."""
    return sorted({variable for _, text in _texts(recipe) for variable in _REFERENCE.findall(text)})


def secret_variable_names(recipe: Recipe) -> list[str]:
    """List those of the variables that hold a credential, by the name of their option."""
    texts = [text for name, text in _texts(recipe) if is_credential(name, text)]
    return sorted({variable for text in texts for variable in _REFERENCE.findall(text)})


def expanded(options: dict[str, Any]) -> dict[str, Any]:
    """Return a reward's options with each `${env:NAME}` replaced by that variable's value."""

    def expand(name: str, text: str) -> str:
        for variable in _REFERENCE.findall(text):
            if not os.environ.get(variable):
                raise UnfitError(f"{KEY}: the option {name} needs the environment variable {variable}. Set it.")
        return _REFERENCE.sub(lambda found: os.environ[found[1]], text)

    return dict(_mapped(options, expand))


def refuse_typed_in(recipe: Recipe) -> None:
    """Refuse a credential that is typed into an option, since a recipe is stored, shown and uploaded."""
    for name, text in _texts(recipe):
        if _is_typed_in(name, text):
            reference = _reference_for(name)
            raise UnfitError(
                f"{KEY}: the option {name} is named like a credential, and a recipe is stored, shown and uploaded.\n"
                f"Write {name}: '{reference}', and put the value in the environment variable {reference[6:-1]}."
            )


def typed_in(recipe: Recipe) -> list[str]:
    """List the credentials that are typed into the options of a stored recipe."""
    return [text for name, text in _texts(recipe) if _is_typed_in(name, text)]


def masked(recipe: Recipe) -> Recipe:
    """Return the recipe with a reference in place of each typed-in credential, which a stored run may have."""
    return _with_options(recipe, lambda name, text: _reference_for(name) if _is_typed_in(name, text) else text)


def without_credentials(recipe: Recipe) -> Recipe:
    """Return the recipe with its credentials blank, for a comparison. They may change without changing a run."""
    return _with_options(recipe, lambda name, text: "" if is_credential(name, text) else text)
