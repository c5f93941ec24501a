"""Apply what a recipe says a row's columns, its messages' keys and their roles are called."""

from collections.abc import Mapping
from typing import Any

from trainer.data.formats.row import Shaping
from trainer.data.formats.values import Fields, folded, listed_objects


def as_named(given: Fields, columns: Mapping[str, str], shaping: Shaping) -> tuple[Fields, list[str]]:
    """Return a row's values with our names within them, and the columns that `data.other_columns` leaves out."""
    named = {*map(folded, columns.values()), *shaping.columns}
    others = [name for name in given if name not in named] if named and not shaping.reads_other_columns else []
    given = {name: value for name, value in given.items() if name not in others}
    if (history := folded(columns.get("history", "history"))) in given:
        given["history"] = given.pop(history)
    if shaping.message_keys or shaping.roles:
        given = {name: _with_our_names(value, shaping) for name, value in given.items()}
    return given, others


def _with_our_names(value: Any, shaping: Shaping) -> Any:
    """Rename within a message or a list of them. Any other value is returned as it is."""
    keys, roles = {theirs: ours for ours, theirs in shaping.message_keys}, dict(shaping.roles)
    items = [value] if isinstance(value, dict) else listed_objects(value)
    if isinstance(value, list) and len(items) != len(value):
        return value
    messages = []
    for item in items:
        message = item | {keys[key]: item[key] for key in item.keys() & keys}
        message = {key: held for key, held in message.items() if key not in keys or key in keys.values()}
        role_key = "role" if "role" in message else "from"
        written = message.get(role_key)
        if not isinstance(written, str):
            return value
        role = roles.get(written, written)
        if role is not None:
            messages.append(message | {role_key: role})
    return messages if items else value
