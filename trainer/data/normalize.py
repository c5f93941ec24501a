"""Tell a row's layout from its columns, and make a conversation, a pair, a document or tokens of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.data.examples import Content, Conversation, Document, Message, Pair, Tokens
from trainer.data.messages import Note, fields, folded, kind_of, structured, text_of, to_messages, to_tools
from trainer.errors import RowError

# Our name for a column, and the names that are taken for it without `data.columns`, the likeliest first.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "input"),
    "response": ("output", "completion", "response", "answer"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "text": ("text",),
}
_KNOWN = {name for names in _NAMES.values() for name in names} | {"input_ids", "history"}


def is_known_column(name: str, columns: Mapping[str, str]) -> bool:
    return folded(name) in _KNOWN or folded(name) in map(folded, columns.values())


class _Row:
    """A row's values under our names."""

    def __init__(self, raw: dict[str, Any], columns: Mapping[str, str]) -> None:
        self.columns, self.headers = columns, list(raw)
        self.given = fields(raw, "the row")
        present = {folded(name) for name in raw}
        # OpenAI's preference layout keeps the conversation and its tools under "input".
        if "preferred_output" in present and "input" in self.given and "prompt" not in columns:
            inner = structured(self.given.pop("input"), '"input"')
            if not isinstance(inner, dict):
                raise RowError(f'"input" is {kind_of(inner)}; expected an object with "messages"')
            self.given |= fields(inner, '"input"')
        claimed = {folded(theirs) for theirs in columns.values()}
        self.names: dict[str, str] = {}
        for ours, usual in _NAMES.items():
            if ours in columns:
                self.names[ours] = folded(columns[ours])
                if self.names[ours] not in present and ours not in ("system", "tools"):
                    raise RowError(f'data.columns.{ours} names "{columns[ours]}", and the row has {self.listed()}')
            else:
                free = [name for name in usual if name not in claimed]
                found = [name for name in free if name in self.given] or [name for name in free if name in present]
                if found:
                    self.names[ours] = found[0]

    def listed(self) -> str:
        return "the columns " + ", ".join(self.headers[:30]) if self.headers else "no columns"

    def has(self, ours: str) -> bool:
        return self.names.get(ours) in self.given

    def __getitem__(self, ours: str) -> Any:
        return self.given.get(self.names.get(ours, ""))

    def needed(self, ours: str) -> Any:
        if not self.has(ours) or (isinstance(self[ours], str) and not self[ours].strip()):
            raise RowError(f'"{self.names[ours]}" is empty')
        return self[ours]


def normalize(raw: Any, columns: Mapping[str, str], pairs: bool, note: Note) -> tuple[str, Content]:
    """The layout's name, and the row's content. `pairs` says that the objective compares two answers."""
    if not isinstance(raw, dict):
        raise RowError(f'the row is {kind_of(raw)}; expected an object, like {{"messages": [...]}}')
    row = _Row(raw, columns)
    is_pair = "chosen" in row.names and "rejected" in row.names
    if pairs:
        if not is_pair:
            raise RowError(
                f"this objective needs preference pairs, and the row has {row.listed()}. Set objective.type=sft, or "
                "name them: data.columns='{prompt: COLUMN, chosen: COLUMN, rejected: COLUMN}'"
            )
        return "preference pairs", _pair(row, note)

    asked = columns.keys() & {"messages", "prompt", "response", "text"}
    if "input_ids" in row.given and not asked:
        return "pre-tokenized", _tokens(row.given)
    if "text" not in columns:
        has_exchange = "response" in row.names and ("prompt" in row.names or row.has("messages"))
        if row.has("messages") and not (has_exchange and asked & {"prompt", "response"}):
            sharegpt = row.names["messages"].startswith("conversation")
            messages = _with_system(row, to_messages(row["messages"], row.names["messages"], note), note)
            if messages[-1]["role"] != "assistant" and row.has("response"):
                messages += _turns(row["response"], "assistant", row.names["response"], note)
            return "ShareGPT" if sharegpt else "OpenAI messages", Conversation(messages, to_tools(row["tools"]))
        if has_exchange:
            prompt = _prompt(row, note)
            answer = _turns(row.needed("response"), "assistant", row.names["response"], note)
            names = (row.names.get("prompt", "messages"), row.names["response"])
            layout = "Alpaca" if names[0] == "instruction" else "/".join(names)
            return layout, Conversation(prompt + _after(prompt, answer), to_tools(row["tools"]))
    if "text" in row.names and (not is_pair or "text" in columns):
        return "text", Document(text_of(row.needed("text"), f'"{row.names["text"]}"', note))
    if is_pair:
        raise RowError(
            "the row is a preference pair, and the objective is sft. Set objective.type=orpo or dpo, or train on the "
            f"better answers alone with data.columns.response={row.names['chosen']}"
        )
    if "messages" in row.names:
        row.needed("messages")
    raise RowError(f"the layout is unknown: the row has {row.listed()}. Name the ones to use, like {_example(row)}")


def _example(row: _Row) -> str:
    """A `data.columns` line made of this row's own columns: the likeliest are those with the most text."""
    spare = [name for name in row.headers if folded(name) in row.given and folded(name) not in row.names.values()]
    longest = sorted(spare, key=lambda name: -len(str(row.given[folded(name)])))
    missing = [ours for ours in ("prompt", "response") if ours not in row.names]
    if len(longest) < len(missing):
        return f"data.columns='{{text: {longest[0] if longest else 'COLUMN'}}}'"
    chosen = sorted(longest[: len(missing)], key=row.headers.index)
    names = row.names | dict(zip(missing, chosen, strict=True))
    return f"data.columns='{{prompt: {names['prompt']}, response: {names['response']}}}'"


def _turns(value: Any, role: str, what: str, note: Note) -> list[Message]:
    """A column that holds either messages or the text of one."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", "[\n", "[ {")):
        try:
            parsed = structured(value, what)
        except RowError:
            parsed = None  # text that merely starts like JSON
        value = parsed if _are_messages(parsed) else value
    if isinstance(value, dict) or _are_messages(value):
        return to_messages(value, what, note)
    message = {"role": role, "content": text_of(value, f'"{what}"', note)}
    return [message | {"trained": True} if role == "assistant" else message]


def _are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    keys = {folded(key) for key in first} if isinstance(first, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls", "function_call"}))


def _with_system(row: _Row, messages: list[Message], note: Note) -> list[Message]:
    system = text_of(row["system"], '"system"', note)
    if not system.strip() or (messages and messages[0] == {"role": "system", "content": system}):
        return messages
    if messages and messages[0]["role"] == "system":
        raise RowError(f'the row has a system message and a different "{row.names["system"]}" column; keep one')
    return [{"role": "system", "content": system}, *messages]


def _prompt(row: _Row, note: Note) -> list[Message]:
    if not row.has("prompt") and row.has("messages"):
        return _with_system(row, to_messages(row["messages"], row.names["messages"], note), note)
    turns = _turns(row.needed("prompt"), "user", row.names["prompt"], note)
    if row.names["prompt"] == "instruction" and "input" not in row.names.values():
        extra = [text_of(row.given.get(name), f'"{name}"', note) for name in ("input", "context")]
        turns[-1]["content"] = "\n\n".join([turns[-1]["content"], *filter(str.strip, extra)])
    history = structured(row.given.get("history", []), '"history"')
    if _are_messages(history):
        return _with_system(row, to_messages(history, "history", note) + turns, note)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError('"history" is not a list of [question, answer] pairs')
    roles = ("user", "assistant")
    earlier = [
        _turns(text, role, "history", note)[0] for pair in history for role, text in zip(roles, pair, strict=True)
    ]
    return _with_system(row, earlier + turns, note)


def _after(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer that repeats the prompt, without it."""
    for start in (prompt, prompt[1:] if prompt[0]["role"] == "system" else prompt):
        if start and answer[: len(start)] == start:
            return answer[len(start) :]
    return answer


def _pair(row: _Row, note: Note) -> Pair:
    chosen, rejected = (_turns(row.needed(side), "assistant", row.names[side], note) for side in ("chosen", "rejected"))
    if chosen[0]["role"] != "assistant":  # whole conversations: the prompt is what they have in common
        limit = min(len(chosen), len(rejected)) - 1
        shared = next((index for index in range(limit) if chosen[index] != rejected[index]), limit)
        prompt = chosen[:shared]
        if prompt and (row.has("prompt") or row.has("messages")):
            given = _prompt(row, note)
            prompt = given if given[-len(prompt) :] == prompt else prompt
        prompt = prompt if prompt[:1] and prompt[0]["role"] == "system" else _with_system(row, prompt, note)
        chosen, rejected = chosen[shared:], rejected[shared:]
    elif "prompt" in row.names or row.has("messages"):
        prompt = _prompt(row, note)
    else:
        raise RowError(f"the pair has no prompt among {row.listed()}. Name it with data.columns.prompt=COLUMN")
    if not prompt or any(answer[0]["role"] != "assistant" for answer in (chosen, rejected)):
        raise RowError("chosen and rejected must share one prompt, and differ from an assistant's message on")
    if chosen == rejected:
        note("have the same chosen and rejected answer, so they teach no preference")
    return Pair(prompt, chosen, rejected, to_tools(row["tools"]))


def _integers(given: dict[str, Any], name: str, length: int | None = None) -> Any:
    values = structured(given[name], f'"{name}"')
    if not isinstance(values, list) or not values or not set(map(type, values)) <= {int, bool}:
        raise RowError(f'"{name}" is not a list of whole numbers')
    if length is not None and len(values) != length:
        raise RowError(f'"{name}" has {len(values)} values and "input_ids" {length}')
    try:
        return np.array(values, dtype=np.int64)
    except OverflowError as error:
        raise RowError(f'"{name}" holds a number outside any vocabulary') from error


def _tokens(given: dict[str, Any]) -> Tokens:
    ids = _integers(given, "input_ids")
    trained = np.ones(len(ids), dtype=bool)
    real = _integers(given, "attention_mask", len(ids)) != 0 if "attention_mask" in given else trained.copy()
    if "labels" in given:
        labels = _integers(given, "labels", len(ids))
        trained = labels != -100
        if (differing := np.flatnonzero(real & trained & (labels != ids))).size:
            at = differing[0]
            raise RowError(
                f"label {at} is {labels[at]} and its token {ids[at]}; labels are input_ids or -100, unshifted"
            )
    else:
        for name in given.keys() & {"completion_mask", "assistant_masks", "loss_mask"}:
            trained &= _integers(given, name, len(ids)) != 0
    kept = np.flatnonzero(real)
    if not kept.size or kept[-1] - kept[0] + 1 != kept.size:
        raise RowError('"attention_mask" must be one run of ones, with padding only at its ends')
    trained[kept[0]] = False
    return Tokens(ids[kept], trained[kept])
