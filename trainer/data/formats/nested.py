"""Reach into a column that holds an object, by a dotted name such as `reward_model.ground_truth`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer.data.formats.row import KNOWN, NAMES
from trainer.data.formats.values import folded, structured
from trainer.errors import RowError

VERL_REFERENCE = "reward_model.ground_truth"


def nested_value(value: Any, name: str) -> Any:
    """Return what a dotted name reaches, or raise KeyError. A key that itself has dots comes first."""
    if isinstance(value, str):  # as CSV holds an object
        with suppress(RowError):
            value = structured(value, name)
    if isinstance(value, list):
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, dict):
        raise KeyError(name)
    values = {folded(key): item for key, item in value.items()}
    if folded(name) in values:
        return values[folded(name)]
    outer, _, inner = name.partition(".")
    return nested_value(values[folded(outer)], inner)


def with_nested_columns(row: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Give the row a column for each dotted name, in place of the object that holds it."""
    reached = {}
    for name in names:
        if "." in name and folded(name) not in map(folded, row):
            with suppress(KeyError):
                reached[name] = nested_value(row, name)
    if not reached:
        return row
    opened = {folded(name).partition(".")[0] for name in reached} - KNOWN - set(map(folded, names))
    return {name: value for name, value in row.items() if folded(name) not in opened} | reached


def with_verl_reference(row: dict[str, Any], columns: Mapping[str, str]) -> Mapping[str, str]:
    """Name verl's ground truth as the answer of a row that has no other."""
    if "response" in columns or not row.keys() & {"reward_model", VERL_REFERENCE}:
        return columns
    if any(folded(name) in NAMES["response"] and value is not None for name, value in row.items()):
        return columns
    try:
        nested_value(row, VERL_REFERENCE)
    except KeyError:
        return columns
    return {**columns, "response": VERL_REFERENCE}
