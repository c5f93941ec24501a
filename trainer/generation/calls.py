"""Parse the tool calls in a reply. A syntax is the `tool_calls` field of one of transformers' response templates."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex
from pydantic import BaseModel

from trainer.data.examples import Tool

Call = dict[str, Any]
"""{"type": "function", "function": {"name": ..., "arguments": {...}}}, as chat templates take it."""

_AS_JSON = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_TEXT = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}


def _json_syntax(opening: str, closing: str) -> dict[str, Any]:
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _NAMED}


def _xml_syntax(opening: str, closing: str, argument: str, **more: Any) -> dict[str, Any]:
    arguments = {"tag_pattern": argument} | more
    return _json_syntax(opening, closing) | {"content": "xml-inline", "content_args": arguments}


# The commonest, and those that TRL has no response template for, or one that needs the stop token.
_SYNTAXES = {
    "hermes": _json_syntax(r"\n?<tool_call>", r"</tool_call>\s*")
    | {"transform": {"type": "function", "function": "{content}"}},
    "llama3": _json_syntax(r'\A\s*(?:<\|python_tag\|>)?\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":', r"\}\s*\Z"),
    # The template writes the recipient before the channel, and the model after it.
    "gpt-oss": _json_syntax(
        r"(?:<\|channel\|>\w+)?\s*to=functions\.(?P<name>[^\s<]+)(?:<\|channel\|>|<\|constrain\|>|[\w ])*<\|message\|>",
        r"<\|call\|>|\Z",
    ),
    "mistral": _json_syntax(r"\[TOOL_CALLS\](?P<name>[^\s\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z"),
    "inkling": _json_syntax(r"(?P<name>[\w.-]+)<\|content_invoke_tool_json\|>", r"(?=<\|end_message\|>)|\Z")
    | {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content.args}"}}},
    "deepseek-v4": _xml_syntax(
        r'(?:<.DSML. calls>\s*)?<.DSML. invoke name="(?P<name>[^"]+)">',
        r"</.DSML. invoke>\s*(?:</.DSML. calls>)?",
        r'<.DSML. parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</.DSML. parameter>',
        value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}, "true": {"name": "text"}}},
    ),
    "muse": _xml_syntax(
        r'\s*to=[^\s<]+<\|message\|><atem:function_calls>\s*<atem:invoke name="(?P<name>[^"]+)">',
        r"</atem:invoke>\s*</atem:function_calls>",
        r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
    ),
    "olmo3": {"open_pattern": "<function_calls>", "close_pattern": "</function_calls>", "content": "text"},
    "lfm2": {
        "open_pattern": r"<\|tool_call_start\|>",
        "close_pattern": r"<\|tool_call_end\|>",
        "content": "python-call-list",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        "transform_each": True,
    },
}


class CallSyntax(BaseModel):
    field: dict[str, Any]
    values_are_text: bool = False  # the template writes 7 and "7" alike

    def parse(self, text: str, tools: list[Tool] | None = None) -> tuple[str, list[Call]]:
        """Return the text around the calls, and the calls. If one is malformed or unfinished, all stays text."""
        from transformers.utils.chat_parsing import parse_response

        opened = len(regex.findall(self.field.get("open_pattern", ""), text, flags=regex.DOTALL))
        if not opened:
            return text, []
        template = {"start_anchor": "\0", "fields": {"tool_calls": self.field | {"repeats": True}, "content": _TEXT}}
        try:
            parsed = parse_response(text, template, prefix="", tools=tools or None)
            regions = parsed.get("tool_calls", [])
            calls = [self._call(call, bool(tools)) for region in regions for call in _calls_in(region)]
        except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError):
            return text, []
        if not calls or self._is_unfinished(text, len(regions)):
            return text, []
        return parsed.get("content", ""), calls

    def _is_unfinished(self, text: str, regions: int) -> bool:
        """Tell whether a call lacks its end. JSON shows that by itself, but tags would just give fewer arguments."""
        closing = self.field.get("close_pattern")
        if self.field.get("content") == "json" or closing is None:
            return False
        return len(regex.findall(closing, text, flags=regex.DOTALL)) < regions

    def _call(self, call: dict[str, Any], has_schema: bool) -> Call:
        function = call.get("function", call)
        name, arguments = function["name"], function.get("arguments") or {}
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError("not a call")
        if self.values_are_text and not has_schema:
            arguments = {key: _typed(value) for key, value in arguments.items()}
        return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _calls_in(region: Any) -> list[dict[str, Any]]:
    from transformers.utils.chat_parsing.content_parsers import parse_content

    if isinstance(region, str):  # OLMo 3 writes a Python call on each line
        return list(parse_content(f"[{','.join(region.splitlines())}]", "python-call-list", {}))
    return region if isinstance(region, list) else [region]


def _typed(written: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(_AS_JSON.get(written, written))
    return written


def response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Yield the libraries' response templates that read calls: the tokenizer's own, and then TRL's."""
    from trl import chat_template_utils

    for template in [getattr(tokenizer, "response_template", None), *vars(chat_template_utils).values()]:
        if isinstance(template, dict) and "tool_calls" in template.get("fields", ()):
            yield template


def response_fields(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Yield the fields of every known way to write calls. Ours come before TRL's, which take a while to import."""
    own = getattr(tokenizer, "response_template", None) or {}
    if "tool_calls" in own.get("fields", ()):
        yield own["fields"]
    yield from ({"tool_calls": syntax} for syntax in _SYNTAXES.values())
    yield from (template["fields"] for template in response_templates(tokenizer))


def syntaxes_of(fields: dict[str, Any]) -> list[CallSyntax]:
    """Return the two ways to read a response template's calls: with their values as written, and as JSON in text."""
    field = dict(fields["tool_calls"])
    if field.get("open_pattern", "").startswith(r"(?:<\|tool_call_start\|>"):  # or LFM2's would take "f(x), g(x)"
        field["open_pattern"] += r"(?<=<\|tool_call_start\|>[\s\S]*)"
    return [CallSyntax(field=field), CallSyntax(field=field, values_are_text=True)]
