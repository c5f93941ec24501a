"""Find a row's columns under our names, and keep account of those that have been used."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from trainer.data.formats import substitution
from trainer.data.formats.parts import text_of
from trainer.data.formats.values import Fields, Note, folded, json_text
from trainer.errors import RowError
from trainer.recipe.schema import Source

# Our name for a column, and the names that are taken for it without `data.columns`, the likeliest first.
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "input"),
    "response": ("output", "completion", "response", "answer"),
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "text": ("text",),
}
KNOWN = {name for names in NAMES.values() for name in names} | {"input_ids", "history"}


@dataclass(frozen=True)
class Shaping:
    """What a recipe says about how a source's rows become conversations."""

    system: str | None = None
    prompt_format: str | None = None
    response_format: str | None = None
    ignore: tuple[str, ...] = ()
    prompt_fallbacks: tuple[str, ...] = ()
    reads_other_columns: bool = True
    message_keys: tuple[tuple[str, str], ...] = ()  # our name for a key of a message, and the data's
    roles: tuple[tuple[str, str | None], ...] = ()  # the data's name for a role, and ours
    splits_thinking: bool = False
    tools: tuple[dict[str, Any], ...] = ()  # for a conversation that has none

    @classmethod
    def of(cls, source: Source) -> "Shaping":
        ignore = tuple(map(folded, source.ignore or ()))
        return cls(
            source.system,
            source.prompt_format,
            source.response_format,
            ignore,
            prompt_fallbacks=tuple(source.prompt_fallbacks or ()) if source.prompt_format else (),
            reads_other_columns=source.other_columns != "ignore",
            message_keys=tuple((source.message_keys or {}).items()),
            splits_thinking=bool(source.split_thinking),
            tools=tuple(source.tools or ()),
            roles=tuple((source.roles or {}).items()),
        )

    @cached_property
    def formats(self) -> dict[str, str]:
        """The formats that are set, by our name for the column that each makes."""
        return {ours: form for ours in ("prompt", "response") if (form := getattr(self, f"{ours}_format"))}

    @cached_property
    def columns(self) -> set[str]:
        forms = [*self.formats.values(), *self.prompt_fallbacks, self.system or ""]
        return {folded(name) for form in forms for name in substitution.columns_in(form)}


class Row:
    """A row's values under our names.

    `headers` are its columns as they are written, the empty ones too, and `converted` those that a converter took.
    """

    def __init__(
        self,
        given: Fields,
        headers: list[str],
        columns: Mapping[str, str],
        shaping: Shaping,
        needs_answer: bool,
        converted: set[str],
    ) -> None:
        self.given, self.headers, self.columns, self.shaping = given, headers, columns, shaping
        self.needs_answer = needs_answer
        self.used: set[str] = set()
        self.present = {folded(name) for name in headers} - {*shaping.ignore, *converted} | given.keys()
        self.names: dict[str, str] = {}
        claimed = {folded(theirs) for theirs in columns.values()} | shaping.columns
        for ours, usual in NAMES.items():
            if ours in shaping.formats:
                continue
            if ours in columns and folded(columns[ours]) in self.present:
                self.names[ours] = folded(columns[ours])
            elif ours not in columns:
                if self.present.isdisjoint(usual):
                    continue
                free = [name for name in usual if name not in claimed]
                if found := [name for name in free if name in given] or [n for n in free if n in self.present]:
                    self.names[ours] = found[0]
            elif ours not in ("system", "tools") and (needs_answer or ours not in ("response", "chosen", "rejected")):
                raise RowError(f'data.columns.{ours} names "{columns[ours]}", and the row has {self.listed()}')

    def apply_formats(self, note: Note) -> None:
        """Add a column for each format. Where no answer is needed, a row may lack the columns of one."""
        for ours, form in self.shaping.formats.items():
            form = self._prompt_format(form) if ours == "prompt" else form
            named = set(map(folded, substitution.columns_in(form)))
            if ours == "prompt" or self.needs_answer or named <= self.given.keys():
                if named and named <= self.present and not named & self.given.keys():
                    raise RowError(f"the columns of data.{ours}_format are empty")
                self.names[ours] = f"{ours}_format"
                self.given[self.names[ours]] = self.filled(form, f"data.{ours}_format", note)

    def _prompt_format(self, usual: str) -> str:
        """Return the first of the format and its fallbacks for which the row has a value in every column."""
        forms = (usual, *self.shaping.prompt_fallbacks)
        filled = (form for form in forms if set(map(folded, substitution.columns_in(form))) <= self.given.keys())
        return next(filled, forms[-1])

    def filled(self, form: str, key: str, note: Note) -> str:
        def text(name: str) -> str:
            if folded(name) not in self.present:
                raise RowError(
                    f'{key} names "{name}", and the row has {self.listed()}. '
                    "Correct it, or write {{ and }} for braces that are text"
                )
            value = self.take(folded(name))
            if isinstance(value, dict) or (isinstance(value, list) and not all(isinstance(v, str) for v in value)):
                return json_text(value, f'"{name}"')
            return str(value) if isinstance(value, date) else text_of(value, f'"{name}"', note)

        return substitution.substitute(form, text)

    def listed(self) -> str:
        return "the columns " + ", ".join(self.headers[:30]) if self.headers else "no columns"

    def has(self, ours: str) -> bool:
        return self.names.get(ours) in self.given

    def __getitem__(self, ours: str) -> Any:
        return self.take(self.names[ours]) if ours in self.names else None

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.given.get(name)

    def left(self) -> Fields:
        return {name: value for name, value in self.given.items() if name not in self.used}

    def unused(self) -> list[str]:
        written = {folded(name): name for name in self.headers}
        return [written.get(name, name) for name in self.left()]

    def needed(self, ours: str) -> Any:
        if not self.has(ours) or (isinstance(self[ours], str) and not self[ours].strip()):
            raise RowError(f'"{self.names[ours]}" is empty')
        return self[ours]
