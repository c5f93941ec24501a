"""Find how a chat template writes thoughts, answers and calls, by rendering replies whose parts are known."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.data.chat.render import Renderer, Tally
from trainer.data.examples import Conversation, Message
from trainer.errors import RowError, UnfitError
from trainer.generation.calls import response_fields, response_templates, syntaxes_of
from trainer.generation.replies import ReplyFormat, calls_of

_THOUGHT, _ANSWER, _NAME = "zqthoughtqz", "zqanswerqz", "look_up"
_LAST_MARKER = re.compile(r"(?:<[^<>]+>\w*|\[\w+\]|\S+)\Z")
_ARGUMENTS = {"word": "heron", "count": 7}
_PROPERTIES = {
    "word": {"type": "string", "description": "A word."},
    "count": {"type": "integer", "description": "A number."},
}
_FUNCTION = {"name": _NAME, "description": "A tool.", "parameters": {"type": "object", "properties": _PROPERTIES}}


def _calling(arguments: dict[str, Any]) -> Message:
    call = {"id": "abcdefghi", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], "trained": True}


PROBE = Conversation(
    [{"role": "user", "content": "a"}, _calling(_ARGUMENTS)], [{"type": "function", "function": _FUNCTION}]
)


def format_of(renderer: Renderer) -> ReplyFormat:
    """Probe the renderer's template, edited or not. Without one, replies are text, perhaps with <think> tags."""
    found = _markers(renderer)
    # Some templates escape nothing, so that no syntax reads the first of these back.
    for arguments in (_ARGUMENTS | {"word": 'a "b",\nc'}, _ARGUMENTS):
        candidates = _with_each_syntax(found, response_fields(renderer.tokenizer))
        fitting = _first_that_reads(renderer, _calling(arguments), candidates)
        if fitting is not None:
            return fitting
    return found


def response_template_of(renderer: Renderer) -> dict[str, Any] | None:
    """Return a whole response template of the libraries' that reads this chat template's calls, for a server."""
    found = _markers(renderer)
    for template in response_templates(renderer.tokenizer):
        if _first_that_reads(renderer, PROBE.messages[-1], _with_each_syntax(found, [template["fields"]])):
            return template
    return None


def _first_that_reads(renderer: Renderer, reply: Message, candidates: Iterable[ReplyFormat]) -> ReplyFormat | None:
    written = _written(renderer, reply)
    if written is None:
        return None
    prompt, text = written
    for candidate in candidates:
        message = candidate.parse(text, candidate.is_thinking(prompt))
        if calls_of(message) == calls_of(reply) and not message["content"]:
            return candidate
    return None


def _written(renderer: Renderer, reply: Message) -> tuple[str, str] | None:
    """Return the prompt and the text of a reply, or None where the template cannot show it."""
    try:
        switch = renderer.templates.plain.switch
        arguments = {switch.name: switch.on} if switch and "reasoning_content" in reply else {}
        asked = Conversation(PROBE.messages[:1], PROBE.tools if "tool_calls" in reply else [], arguments)
        return renderer.exchange(asked, reply, Tally())
    except (RowError, UnfitError):
        return None


def _markers(renderer: Renderer) -> ReplyFormat:
    answer = {"role": "assistant", "content": _ANSWER}
    plain, thoughtful = _written(renderer, answer), _written(renderer, answer | {"reasoning_content": _THOUGHT})
    if plain is None or thoughtful is None:
        return ReplyFormat()
    prompt, reply = thoughtful
    opening, _, rest = reply.partition(_THOUGHT)
    between, before_answer = rest.partition(_ANSWER)[0].strip(), plain[1].partition(_ANSWER)[0].strip()
    if before_answer.endswith(between):  # empty thoughts, and no header
        before_answer = ""
    by_prompt = _LAST_MARKER.search(prompt.rstrip())
    opening, closing = (
        opening.strip() or (by_prompt[0] if by_prompt else ""),
        between.removesuffix(before_answer).strip(),
    )
    if not opening or not closing:
        return ReplyFormat(answer_open=before_answer)
    return ReplyFormat(thoughts_open=opening, thoughts_close=closing, answer_open=before_answer)


def _with_each_syntax(found: ReplyFormat, known: Iterable[dict[str, Any]]) -> Iterator[ReplyFormat]:
    for fields in known:
        # Gemma 4's first templates leave thoughts out, which the model writes all the same.
        thoughts, markers = fields.get("reasoning_content", {}), {}
        if found == ReplyFormat() and "open" in thoughts and "close_pattern" in thoughts:
            closing = thoughts["close_pattern"].removesuffix(r"\s*").replace("\\", "")
            markers = {"thoughts_open": thoughts["open"].strip(), "thoughts_close": closing}
        for syntax in syntaxes_of(fields):
            yield found.model_copy(update=markers | {"calls": syntax})
