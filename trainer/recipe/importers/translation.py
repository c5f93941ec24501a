"""Read another trainer's keys so that none is passed over: each is translated, listed as without effect, or refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainer.console import nearest
from trainer.recipe.explain import expectation
from trainer.recipe.text import Key

_NOT_OF_THIS_RUN = "not used in a run of this kind"


@dataclass(frozen=True)
class Table:
    """The keys of one mapping in another trainer's config. A string of names is separated by white space."""

    translated: str
    no_effect: Mapping[str, str] = field(default_factory=dict)  # each reason, with its names
    refused: Mapping[str, str] = field(default_factory=dict)  # names, with what to say if one is turned on
    harmless: Mapping[str, object] = field(default_factory=dict)  # of a refused key, the value that asks for nothing


@dataclass
class Translation:
    """A config under recipe keys, with all that must be said about it."""

    trainer: str
    source: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[Key, int] = field(default_factory=dict)  # where in the config each recipe key came from
    differences: list[str] = field(default_factory=list)
    no_effect: dict[str, list[str]] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        """Return the lines that tell a user how this run is not the one that the other trainer would make."""
        differences = [f"  {line}" for line in self.differences]
        unused = [f"  {reason}: {', '.join(names)}" for reason, names in self.no_effect.items()]
        return [
            *([f"What differs from {self.trainer}:", *differences] if differences else []),
            *(["Without effect on the result here:", *unused] if unused else []),
        ]


def is_off(value: object) -> bool:
    """Tell whether a value asks for nothing. Both trainers read YAML 1.1, in which `no` and `off` are false."""
    return not value or (isinstance(value, str) and value.lower() in ("no", "off", "false", "none"))


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Keys:
    """One mapping of a config, which keeps account of the keys that have been read."""

    def __init__(
        self, given: Mapping[Any, Any], table: Table, result: Translation, lines: Mapping[Key, int], path: Key = ()
    ) -> None:
        self.given, self.result = {str(key): value for key, value in given.items()}, result
        self._table, self._lines, self.path = table, lines, path
        self._read: set[str] = set()

    def get(self, key: str, kind: Any = str, default: Any = None) -> Any:
        """Return a key's value as a `kind`, or `default` where it is left out or empty."""
        assert key in self._table.translated.split(), key
        self._read.add(key)
        value = self.given.get(key)
        if value is None or value == "":
            return default
        if kind is str and isinstance(value, int | float) and not isinstance(value, bool):
            return str(value)
        try:
            return _validator(kind).validate_python(value)
        except ValidationError as error:
            self.refuse(key, f"it is {value!r}; {expectation(error.errors())}")
            return default

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default))

    def choice(self, key: str, choices: Mapping[str, Any], default: str, advice: str = "") -> Any:
        """Return what `choices` has for the key's value, and refuse a value that it lacks."""
        name = self.get(key, str, default)
        if name not in choices:
            self.refuse(key, f'"{name}" is not supported. {advice or "Use one of " + ", ".join(choices)}')
        return choices.get(name, choices[default])

    def copy(self, key: str, ours: str, kind: Any = str, default: Any = None) -> Any:
        """Set the recipe key `ours` to this key's value, and return that."""
        if (value := self.get(key, kind, default)) is not None:
            self.set(ours, value, key)
        return value

    def set(self, ours: str, value: object, origin: str) -> None:
        section, name = ours.split(".")
        self.result.values.setdefault(section, {})[name] = value
        self.result.lines[section, name] = self._line(origin) or 1

    def ours(self, key: str) -> Any:
        """Return what has been set for a recipe key so far."""
        section, name = key.split(".")
        return self.result.values.get(section, {}).get(name)

    def within(self, key: str, table: Table, given: Mapping[Any, Any] | None = None, *name: str) -> "Keys":
        """Return the keys under `key`, or those of `given`, which is an item of the list there, and may have a name."""
        given = self.get(key, dict, {}) if given is None else given
        return Keys(given, table, self.result, self._lines, (*self.path, key, *name))

    def differs(self, key: str, how: str) -> None:
        if (line := f"{self._name(key)}: {how}.") not in self.result.differences:
            self.result.differences.append(line)

    def has_no_effect(self, key: str, reason: str) -> None:
        if self.given.get(key) is not None and self._name(key) not in self.result.no_effect.get(reason, []):
            self.result.no_effect.setdefault(reason, []).append(self._name(key))

    def refuse(self, key: str, why: str) -> None:
        self._add_refusal(key, f"{self._name(key)}: {why}.")

    def finish(self) -> None:
        """Account for every key that has not been read."""
        table = self._table
        reasons = dict.fromkeys(table.translated.split(), _NOT_OF_THIS_RUN)
        reasons |= {name: reason for reason, names in table.no_effect.items() for name in names.split()}
        refused = {name: why for names, why in table.refused.items() for name in names.split()}
        for key, value in self.given.items():
            if key in self._read:
                continue
            if key in reasons:
                self.has_no_effect(key, reasons[key])
            elif key not in refused:
                guess = nearest(key.lower(), [*reasons, *refused])
                advice = f'Did you mean "{guess}"?' if guess else "Remove it."
                self._add_refusal(key, f'unknown key "{self._name(key)}" for {self.result.trainer}. {advice}')
            elif not is_off(value) and value != table.harmless.get(key):
                self.refuse(key, refused[key])

    def _add_refusal(self, key: str, sentence: str) -> None:
        line = self._line(key)
        if (refusal := f"{self.result.source}{f':{line}' if line else ''}: {sentence}") not in self.result.refusals:
            self.result.refusals.append(refusal)

    def _name(self, key: str) -> str:
        return ".".join((*self.path, key))

    def _line(self, key: str) -> int | None:
        whole = (*self.path, key)
        return self._lines.get(whole[:2]) or self._lines.get(whole[:1])
