"""Turn pydantic's errors into sentences that say which key is wrong, and what to write."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, Tag, ValidationError
from pydantic_core import ErrorDetails

from trainer.console import nearest
from trainer.recipe.text import Key

_EXPECTED = {
    "too_short": "at least one item",
    "date_from_datetime_parsing": "a date like 2026-03-15",
    "string_pattern_mismatch": "a plain name, without slashes",
    "model_type": "a section with keys of its own",
    "union_tag_not_found": "a section like {type: NAME}",
}
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class _Place:
    key: Key
    section: type[BaseModel]  # the model in which the key stands


def explain(
    error: ValidationError,
    model: type[BaseModel],
    prefix: Key = (),
    if_missing: Mapping[type[BaseModel], str] | None = None,
) -> dict[Key, str]:
    """Return a sentence for each key that `model` refused, with unknown keys first.

    `prefix` is where the model stands in the user's file. `if_missing` has advice for the sections that need some.
    """
    found: dict[_Place, list[ErrorDetails]] = {}
    for detail in sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden"):
        found.setdefault(_place(detail, model, prefix), []).append(detail)
    sentences = {}
    for place, details in found.items():
        if details[0]["type"] == "extra_forbidden":
            sentences[place.key] = _unknown(place, model, prefix)
        elif details[0]["type"] == "missing":
            sentences[place.key] = (
                f"{'.'.join(place.key)} is missing. {(if_missing or {}).get(place.section, 'Set it.')}"
            )
        else:
            sentences[place.key] = _invalid(".".join(place.key), details)
    return sentences


def first_fault(error: ValidationError) -> str:
    """Name one fault in JSON that a program wrote, where advice on each key would not help."""
    detail = error.errors()[0]
    return f"{'.'.join(map(str, detail['loc'])) or 'as a whole'}: {expectation([detail])}"


def expectation(details: Sequence[ErrorDetails]) -> str:
    """Say what a value should be, like "expected 'auto' or a valid integer", with each member of a union once."""
    parts = []
    for detail in details:
        part = f"expected {_EXPECTED[detail['type']]}" if detail["type"] in _EXPECTED else detail["msg"]
        part = part.removeprefix("Value error, ").replace("Input should be", "expected")
        parts.append(part.partition(", unable to")[0])
    first, *others = dict.fromkeys(parts)
    return " or ".join([first, *(other.removeprefix("expected ") for other in others)])


def _place(detail: ErrorDetails, model: type[BaseModel], prefix: Key) -> _Place:
    """Follow an error's location through the models, leaving out list positions and the names of a union's members."""
    key, section = prefix, model
    kind: Any = model
    for depth, part in enumerate(detail["loc"], 1):
        is_unknown = detail["type"] == "extra_forbidden" and depth == len(detail["loc"])
        tagged = [member for member in _types_in(kind) if Tag(str(part)) in get_args(member)]
        owners = [owner for owner in _models_in(kind) if is_unknown or part in owner.model_fields]
        if tagged and not is_unknown:
            kind = tagged[0]
        elif owners:
            key, section = (*key, str(part)), owners[0]
            kind = None if is_unknown else section.model_fields[str(part)].annotation
    return _Place(key, section)


def _types_in(kind: Any) -> Iterator[Any]:
    yield kind
    for argument in get_args(kind):
        yield from _types_in(argument)


def _models_in(kind: Any) -> list[type[BaseModel]]:
    return [member for member in _types_in(kind) if isinstance(member, type) and issubclass(member, BaseModel)]


def _unknown(place: _Place, model: type[BaseModel], prefix: Key) -> str:
    name, last = ".".join(place.key), place.key[-1]
    everywhere = [
        ".".join((*prefix, section, key))
        for section, field in model.model_fields.items()
        for owner in _models_in(field.annotation)[:1]
        for key in owner.model_fields
    ]
    if "." in last and name in everywhere:
        return f'"{name}" is how an override is written. In a file, put its key on a line under its section.'
    siblings = list(place.section.model_fields)
    guesses = [other for other in everywhere if other.endswith(f".{last}") and other != name and len(place.key) < 3]
    if sibling := nearest(last.lower(), siblings):
        guesses.append(".".join((*place.key[:-1], sibling)))
    advice = f'Did you mean "{guesses[0]}"?' if guesses else f"Known: {', '.join(siblings) or 'none'}."
    return f'unknown key "{name}". {advice}'


def _invalid(name: str, details: list[ErrorDetails]) -> str:
    value, expected = details[0]["input"], expectation(details)
    if not expected.endswith((".", "?")):
        expected += "."
    if not name:
        return expected
    if details[0]["loc"][-1:] == ("[key]",):
        return f'{name} has the key "{value}"; {expected}'
    if details[0]["type"] == "value_error" and value and isinstance(value, dict | list):
        return f"{name}: {expected}"  # the message names its part of the value, whose other parts may be credentials
    shown = repr(value)
    if len(shown) > _LONGEST_VALUE:
        shown = f"{shown[:_LONGEST_VALUE]}..."
    return f"{name} is {shown}; {expected}"
