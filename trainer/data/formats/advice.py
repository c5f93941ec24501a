"""Say what to do with a row whose layout is unknown, and suggest columns only where they would train rightly."""

import json
import re

from trainer.data.formats.messages import are_messages
from trainer.data.formats.row import KNOWN, Row
from trainer.data.formats.values import folded, is_empty, listed_objects, truth
from trainer.errors import RowError

_BOOKKEEPING = re.compile(r"(^|_)(id|uid|uuid|idx|index|url|date|time|timestamp|hash|score|split|lang|language)$")
_NOT_PROSE = re.compile(r"""^\s*(\[\s*[\[{]|\{\s*["'])|(^|\n)\W*(user|human)\W*:.*\n\W*(assistant|gpt)""", re.I | re.S)
_ASKS = re.compile(r"prompt|quer|question|instruction|input|source|problem|request|user|human|article|document|body")
_ANSWERS = re.compile(r"response|answer|output|target|solution|reply|assistant|completion|summary|translation")
_LONG = 80  # characters, from which a column is more likely to be content than a name or a class


def unknown_layout(row: Row) -> RowError:
    if are_messages(row.given):
        return RowError('the row is a single message. Write each conversation as one row: {"messages": [...]}')
    unknown = f"the layout is unknown: the row has {row.listed()}."
    chats = [name for name, value in row.given.items() if are_messages(listed_objects(value))]
    if len(chats) == 1:
        return RowError(f"{unknown} Set data.columns.messages={chats[0]}")
    for name, value in row.given.items():
        if len(row.given) < 5 and (items := listed_objects(value)) and KNOWN & set(map(folded, items[0])):
            return RowError(f'the rows seem to be inside "{name}". Save that list alone, as JSON or JSON Lines')
    if names := _sound_columns(row):
        written = ", ".join(f"{ours}: {_quoted(name)}" for ours, name in names.items())
        return RowError(f"{unknown} Name the ones to use, like data.columns='{{{written}}}'")
    return RowError(
        f"{unknown} Build the conversation with data.prompt_format and data.response_format, in which {{NAME}} stands "
        'for a column, or save the rows as {"messages": [...]}'
    )


def _sound_columns(row: Row) -> dict[str, str] | None:
    """Return a `data.columns` of this row's texts, unless that would leave content out or train structure as text."""
    named = {ours: row.names[ours] for ours in ("prompt", "response") if row.has(ours)}
    spare = {
        name: value
        for name in row.headers
        if not is_empty(value := row.given.get(folded(name)))
        and folded(name) not in row.names.values()
        and not _BOOKKEEPING.search(folded(name))
    }
    texts = {name: "\n".join(map(str, value)) if isinstance(value, list) else value for name, value in spare.items()}
    prose = {name: text for name, text in texts.items() if isinstance(text, str) and not _NOT_PROSE.search(text)}
    missing = [ours for ours in ("prompt", "response") if ours not in named]
    hints = {"prompt": _ASKS, "response": _ANSWERS}
    for ours in list(missing):
        hinted = [n for n in prose if [k for k, hint in hints.items() if hint.search(folded(n))] == [ours]]
        if len(hinted) == 1 and len(prose) >= len(missing):
            named[ours] = hinted[0]
            missing.remove(ours)
            del prose[hinted[0]]
    longest = sorted(prose, key=lambda name: -len(prose[name]))[: len(missing)]
    is_hinted = not missing
    named |= dict(zip(missing, sorted(longest, key=row.headers.index), strict=False))
    others = [text for name, text in texts.items() if name not in named.values()]
    has_structure = any(isinstance(text, str) and _NOT_PROSE.search(text) for text in others)
    if (
        not named
        or row.has("tools")
        or (not is_hinted and (has_structure or any(len(str(t)) >= _LONG for t in others)))
    ):
        return None
    if truth(row.given.get(folded(named.get("prompt", "")))) is not None:  # a label asks nothing
        return None
    if len(named) == 1:
        return None if row.has("prompt") or row.has("response") or row.has("system") else {"text": longest[0]}
    return {ours: named[ours] for ours in ("prompt", "response")}


def _quoted(name: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_ ]*", name)
    return name if plain else json.dumps(name, ensure_ascii=False).replace("'", "\\u0027")
