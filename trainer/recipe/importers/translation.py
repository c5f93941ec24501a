"""Read another trainer's keys so that none is passed over: each is translated, listed as without effect, or refused."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainer.recipe.explain import expectation
from trainer.recipe.text import Key

_NOT_OF_THIS_RUN = "not used in a run of this kind"
_ALIKE = 0.85  # how alike a key must be to an unknown one, to be suggested. Keys that share only some words are not
# Names that people carry from one trainer to another. Only the one that a trainer knows is suggested.
_SYNONYMS = [
    "lr learning_rate",
    "epochs num_epochs num_train_epochs",
    "lora_r lora_rank",
    "lr_scheduler lr_scheduler_type",
    "optim optimizer",
    "train_batch_size micro_batch_size per_device_train_batch_size",
    "cutoff max_length max_seq_length sequence_length sequence_len cutoff_len",
    "val_size val_set_size",
    "tokenizer_path tokenizer_config",
]


@dataclass(frozen=True)
class Table:
    """The keys of one mapping in another trainer's config. A string of names is separated by white space."""

    translated: str
    no_effect: Mapping[str, str] = field(default_factory=dict)  # each reason, with its names
    refused: Mapping[str, str] = field(default_factory=dict)  # names, with what to say if one is turned on
    harmless: Mapping[str, object] = field(default_factory=dict)  # of a refused key, the value that asks for nothing
    differing: Mapping[str, tuple[object, str]] = field(default_factory=dict)  # the value that is not kept, and why
    ignores_unknown: bool = False  # whether that trainer passes over a key here that it does not know


@dataclass
class Translation:
    """A config under recipe keys, with all that must be said about it."""

    trainer: str
    source: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[Key, int] = field(default_factory=dict)  # where in the config each recipe key came from
    differences: list[str] = field(default_factory=list)
    no_effect: dict[str, list[str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # the keys that the other trainer does not know either
    refusals: list[str] = field(default_factory=list)
    overridden: Collection[str] = ()  # the top-level keys that come from the command line

    def notes(self) -> list[str]:
        """Return the lines that tell a user how this run is not the one that the other trainer would make."""
        groups = {
            f"What differs from {self.trainer}:": self.differences,
            f"Ignored, since {self.trainer} does not know these keys either:": self.ignored,
            "Without effect on the result here:": [f"{why}: {', '.join(keys)}" for why, keys in self.no_effect.items()],
        }
        notes = []
        for title, lines in groups.items():
            if lines:
                notes += [title, *(f"  {line}" for line in lines)]
        return notes


def is_off(value: object) -> bool:
    """Tell whether a value asks for nothing. Both trainers read YAML 1.1, in which `no` and `off` are false."""
    if isinstance(value, dict):
        return all(map(is_off, value.values()))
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
            if key in table.differing and value == table.differing[key][0]:
                self.differs(key, table.differing[key][1])
            elif key in reasons:
                self.has_no_effect(key, reasons[key])
            elif key not in refused:
                self._unknown(key, [*reasons, *refused])
            elif not is_off(value) and value != table.harmless.get(key):
                self.refuse(key, refused[key])

    def _unknown(self, key: str, known: list[str]) -> None:
        """List a key that the other trainer passes over too. One that it refuses, or an override, is refused."""
        synonyms = [name for names in map(str.split, _SYNONYMS) if key in names for name in names]
        guesses = [name for name in synonyms if name in self._table.translated.split()]
        guesses += difflib.get_close_matches(key.lower(), known, n=1, cutoff=_ALIKE)
        question = f'Did you mean "{guesses[0]}"?' if guesses else ""
        if not self._table.ignores_unknown or (*self.path, key)[0] in self.result.overridden:
            advice = question or "Remove it."
            self._add_refusal(key, f'unknown key "{self._name(key)}" for {self.result.trainer}. {advice}')
        elif self.given[key] is not None:
            line = f"{self._name(key)}. {question}" if question else self._name(key)
            if line not in self.result.ignored:
                self.result.ignored.append(line)

    def _add_refusal(self, key: str, sentence: str) -> None:
        line = self._line(key)
        place = f"{self.result.source}:{line}" if line else self.result.source
        refusal = f"{place}: {sentence}"
        if refusal not in self.result.refusals:
            self.result.refusals.append(refusal)

    def _name(self, key: str) -> str:
        return ".".join((*self.path, key))

    def _line(self, key: str) -> int | None:
        whole = (*self.path, key)
        return self._lines.get(whole[:2]) or self._lines.get(whole[:1])
