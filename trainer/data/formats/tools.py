"""Bring tool schemas and calls into the form that chat templates take, and put results in their calls' order."""

from itertools import takewhile
from typing import Any

from trainer.data.examples import Message, Tool
from trainer.data.formats.leftovers import account_for
from trainer.data.formats.values import Note, fields, is_absent, json_text, kind_of, objects, structured, take
from trainer.errors import RowError


def to_tools(value: Any) -> list[Tool]:
    if is_absent(value) or value == []:
        return []
    tools = []
    for number, item in enumerate(objects(value, '"tools"'), 1):
        wrapped = item.get("function") is not None
        bare = {key: field for key, field in item.items() if (key, field) != ("type", "function")}
        function = structured(item["function"], f"tool {number}") if wrapped else bare
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"tool {number} has no name")
        if "parameters" not in function:  # Anthropic's and MCP's names for them
            function = {"parameters" if k in ("input_schema", "inputSchema") else k: v for k, v in function.items()}
        if isinstance(function.get("parameters"), str):
            parameters = structured(function["parameters"] or "{}", f'"parameters" of tool {number}')
            function = function | {"parameters": parameters}
        tools.append({"type": "function", "function": function})
    json_text(tools, '"tools"')
    return tools


def to_calls(value: Any, what: str, note: Note) -> list[dict[str, Any]]:
    calls = []
    for item in objects(value, f"the tool call of {what}"):
        outer = fields(item, what)
        identifier = take(outer, "call_id", "id", "tool_use_id", "tool_call_id")
        inner = structured(outer.pop("function"), f"the tool call of {what}") if "function" in outer else None
        function = outer if inner is None else fields(inner, what) if isinstance(inner, dict) else {}
        name = take(function, "name")
        if not isinstance(name, str):
            raise RowError(f"a tool call of {what} has no name")
        where = f'"arguments" of the call to {name} in {what}'
        written = take(function, "arguments", "parameters", "args", "input", "params")
        arguments = {} if written is None else structured(structured(written, where), where)  # some are encoded twice
        if not isinstance(arguments, dict):
            raise RowError(f"{where} is {kind_of(arguments)}; expected an object")
        json_text(arguments, where)
        left = {key: field for key, field in (outer | function).items() if key not in ("type", "index", "id")}
        unread = [key for key, field in left.items() if isinstance(field, dict) and field]
        if written is None and unread:
            raise RowError(f'the call to {name} in {what} has its arguments under "{unread[0]}"; expected "arguments"')
        account_for(left, f"the call to {name} in {what}", note)
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        calls.append(call if identifier is None else {"id": str(identifier), **call})
    return calls


def order_results(messages: list[Message], note: Note) -> None:
    """Put the results after each turn in the order of its calls, since most templates show no ids."""
    earlier: set[str] = set()
    for at, message in enumerate(messages):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        if not ids:
            continue
        following = (messages[index] for index in range(at + 1, len(messages)))
        results = list(takewhile(lambda other: other["role"] == "tool", following))
        answered = [result.get("tool_call_id") for result in results]
        if None not in ids and None not in answered and len(set(ids)) == len(ids):
            strays = [one for one in answered if one not in ids]
            if strays and (len(strays) < len(answered) or earlier & set(strays)):
                raise RowError(f'a tool result answers "{strays[0]}", which is not a call of the turn before it')
            if strays:
                note("have tool results whose ids match no call, which are kept in their order")
            elif skipped := [one for one in ids[: len(set(answered))] if one not in answered]:
                raise RowError(f'the call "{skipped[0]}" has no result, so that of a later call would be taken for it')
            else:
                results.sort(key=lambda result: ids.index(result["tool_call_id"]))
                messages[at + 1 : at + 1 + len(results)] = results
        earlier.update(ids)
