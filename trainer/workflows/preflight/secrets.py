"""Name the rows that hold credentials. This reads the data once more, so `check` does it and `train` does not."""

from itertools import islice

from trainer.data.corpus import find_sources
from trainer.data.streams import rows_with_secrets
from trainer.recipe.schema import Recipe

_LISTED = 20


def secrets_notes(recipe: Recipe) -> list[str]:
    train, held_out = find_sources(recipe, {})
    places = (place for found in train + held_out for place in rows_with_secrets(found, recipe.data.text_unit))
    first = list(dict.fromkeys(islice(places, _LISTED + 1)))
    if not first:
        return []
    listed = ", ".join(first[:_LISTED])
    if len(first) > _LISTED:
        listed += " and more"
    return [f"rows that seem to hold a credential, which a model may repeat: {listed}. Set data.secrets=mask or keep"]
