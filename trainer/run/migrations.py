"""Open what earlier releases stored. All that the package knows of their runs is here.

A stored recipe lists every key that its release had. So a new key, or a new default, needs one row in
`EARLIER_DEFAULTS`. A rule that only new runs must meet belongs in `recipe/new_runs.py`, and never in the schema.
"""

import json
import re
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from trainer.console import say
from trainer.recipe.rewards import renamed
from trainer.recipe.schema import Recipe
from trainer.run.examples import read_examples

# For each release, the keys whose default has since changed or that it lacked, with the value that it behaved by.
EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "0.1.0": {
        "data.overlong": "truncate",
        "data.secrets": "keep",
        "data.split_thinking": False,
        "data.encoding": "utf-8",  # but see `_detected_encodings`
        "data.holdout": "as_given",
    },
}
# For each release, what other trainers' configs are now read as, and what that release made of the same.
_EARLIER_IMPORTS: dict[str, dict[str, tuple[Any, Any]]] = {
    "0.1.0": {
        "objective.max_new_tokens": (512, 256),
        "adapter.train_modules": (["embed_tokens", "lm_head"], []),
        "data.split_thinking": (True, False),
    },
}
_MOVED_CODE = {"trainer.generation.noise:noise": "trainer.rewards.noise:noise"}
# Columns that 0.1 could list as not used, and that now leave a row out or make it a bad one.
_READ_SINCE_0_1 = re.compile(
    r"(is[_ -]?)?(good|correct|valid|accepted|approved|pass|passed|success|successful|resolved|solved|verified|helpful"
    r"|bad|wrong|incorrect|invalid|undesirable|failed)|thumbs_down|labels?|label_(text|name)|class|sentiment|intent"
    r"|target|summary|translation|.*(image|img|pic|photo|screenshot|video|audio).*",
    re.IGNORECASE,
)
_DATE_FORMATS = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%B %d, %Y")
_CACHE_DAYS = 366  # a run may have taken its tokens from a cache that is this much older


def migrate_manifest(stored: dict[str, Any], run: Path) -> None:
    """Bring the values of a stored manifest.json up to date, in place."""
    recipe = stored["recipe"]
    if "encoding" not in recipe["data"]:
        recipe["data"]["encoding"] = _detected_encodings(stored) or "utf-8"
        recipe["data"]["ignore"] = [*recipe["data"].get("ignore", []), *_columns_passed_over(stored)]
    for name, value in EARLIER_DEFAULTS.get(stored["versions"]["recipe-trainer"], {}).items():
        section, key = name.split(".")
        recipe.setdefault(section, {}).setdefault(key, value)
    # The first release told attention from MLP modules by their names, and did not quantize every expert.
    stored["model"].setdefault("by_name", True)
    notes = stored["data_summary"].get("notes", [])  # which alone recorded this
    stored.setdefault("template_extended", any("cannot express tools" in note for note in notes))
    if "template_date" not in recipe["data"] and stored.get("starts"):
        recipe["data"]["template_date"] = _date_in_examples(run, stored["starts"][0]["time"])
    for reward in recipe["objective"].get("rewards", []):
        if isinstance(reward, dict) and reward["name"] in _MOVED_CODE:
            reward["name"] = _MOVED_CODE[reward["name"]]
            stored["objective_hash"] = None  # it covers the package's own file, which has changed with the move


def with_earlier_defaults(recipe: Recipe, stored: Recipe, release: str) -> Recipe:
    """Return `recipe` as the command meant it when `release` began the run whose recipe is `stored`.

    Only a key that is at today's default takes the stored value, so a user's own change is still seen as one.
    """
    for name in EARLIER_DEFAULTS.get(release, {}):
        section, key = name.split(".")
        asked = getattr(recipe, section)
        default = type(asked).model_fields[key].get_default(call_default_factory=True)
        began_with = getattr(getattr(stored, section), key)
        if getattr(asked, key) == default != began_with:
            say(f"The run keeps {name}={began_with}, with which it began.")
            recipe = recipe.changed(section, **{key: began_with})
    if release in EARLIER_DEFAULTS:
        passed_over = [name for name in stored.data.ignore if _READ_SINCE_0_1.fullmatch(name)]
        recipe = recipe.changed("data", ignore=list(dict.fromkeys([*recipe.data.ignore, *passed_over])))
    for name, (now, then) in _EARLIER_IMPORTS.get(release, {}).items():
        section, key = name.split(".")
        if [getattr(getattr(one, section), key, None) for one in (recipe, stored)] == [now, then]:
            say(f"The run keeps {name}={then}, with which it began.")
            recipe = recipe.changed(section, **{key: then})
    if recipe.objective.scored_by:
        rewards = renamed(recipe.objective.scored_by, lambda name: _MOVED_CODE.get(name, name))
        recipe = recipe.changed("objective", rewards=rewards)
    return recipe


def _columns_passed_over(stored: dict[str, Any]) -> list[str]:
    """List the columns that a run of 0.1 trained without, and that would now change its rows."""
    notes = stored["data_summary"].get("notes", [])
    lists = [note.partition(": ")[2] for note in notes if note.startswith("columns that are ")]
    return [name for listed in lists for name in listed.split(", ") if _READ_SINCE_0_1.fullmatch(name)]


def is_redacted_form(stored: Any, typed: Any) -> bool:
    """Tell whether `stored` is `typed` as 0.1 wrote it, with "[redacted]" for whatever looked like a credential."""
    parts = json.dumps(stored, default=str).split("[redacted]")
    pattern = ".+?".join(map(re.escape, parts))
    return len(parts) > 1 and re.fullmatch(pattern, json.dumps(typed, default=str)) is not None


def _detected_encodings(stored: dict[str, Any]) -> dict[str, str]:
    """Give each data file the encoding that 0.1 guessed for it. Only its notes record those that were not UTF-8."""
    notes = stored["data_summary"].get("notes", [])
    guesses = filter(None, (re.fullmatch(r"(.+) is read as (Windows-1252|UTF-\d\d-[LB]E)", note) for note in notes))
    guessed = {guess[1]: guess[2].lower() for guess in guesses}
    if not guessed:
        return {}
    # A file whose path ends in another's name must not take its encoding.
    others = [name for pin in stored["data"].values() for name in pin["files"] if name.endswith(tuple(guessed))]
    encodings = dict.fromkeys(others, "utf-8") | guessed
    return {re.sub(r"^(\.\./)+", "", name): encoding for name, encoding in encodings.items()}


def _date_in_examples(run: Path, started: str) -> date:
    """Find the date that the chat template wrote: the one in the first example that is nearest to the first start."""
    first = datetime.fromisoformat(started).astimezone().date()
    text = "".join(text for shown in read_examples(run)[:1] for text, _ in shown.spans)
    days = (first - timedelta(days=earlier) for earlier in sorted(range(-1, _CACHE_DAYS), key=abs))
    return next((day for day in days if any(day.strftime(form) in text for form in _DATE_FORMATS)), first)
