"""Separate a reply into its thoughts, its answer and its tool calls, for the graders, `eval`, `predict` and `chat`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from trainer.data.cases import decoded
from trainer.data.examples import Message, Tool
from trainer.generation.calls import CallSyntax

if TYPE_CHECKING:
    from trainer.generation.generate import Reply

_PROMPT_END = 64  # tokens, which hold any marker that opens thoughts


class ReplyFormat(BaseModel):
    """How a chat template writes a reply. `reply_format.format_of` finds it. <think> tags are read in any format."""

    thoughts_open: str = "<think>"
    thoughts_close: str = "</think>"
    answer_open: str = ""  # where the answer is a message of its own, as in gpt-oss's final channel
    calls: CallSyntax | None = None

    @property
    def _opening(self) -> str:
        return f"(?:{re.escape(self.thoughts_open)}|<think>)"

    @property
    def _closing(self) -> str:
        return f"(?:{re.escape(self.thoughts_close)}|</think>)"

    @property
    def _header(self) -> str:
        """Match what opens the answer, or the words before a call, which go to "commentary" in its place."""
        return re.sub("final|user", r"(?:\g<0>|commentary)", re.escape(self.answer_open))

    def is_thinking(self, prompt: str, prefill: str = "") -> bool:
        """Tell whether a reply to this prompt starts within thoughts, which the template or the prefill has opened."""
        if re.search(rf"{self._opening}\s*\Z", prompt):
            return True
        return re.search(self._opening, re.split(self._closing, prefill)[-1]) is not None

    def split(self, text: str, thinking: bool = False) -> tuple[str, str]:
        """Return the thoughts that a reply starts with, and the rest as it is written. Unclosed thoughts take all."""
        thoughts = []
        leading = re.compile(rf"\s*{self._opening}(.*?)(?:{self._closing}\s*|\Z)", re.DOTALL)
        rest = self.thoughts_open + text if thinking else text
        while (found := leading.match(rest)) is not None:
            thoughts.append(re.sub(rf"\A\s*{self._opening}", "", found[1]).strip())
            rest = rest[found.end() :]
        if self.answer_open:
            rest = re.sub(rf"\A\s*{self._header}", "", rest)
        return "\n\n".join(filter(None, thoughts)), rest

    def parse(
        self, text: str, thinking: bool = False, stopped: bool = True, tools: list[Tool] | None = None
    ) -> Message:
        """Return a reply, without its stop token, as the message that the chat template would take.

        A call that is malformed stays in the content, as text. `tools` give the arguments their types.
        """
        thoughts, rest = self.split(text, thinking)
        rest, calls = self.calls.parse(rest, tools) if self.calls else (rest, [])
        later, content = self._without_later_thoughts(rest, stopped)
        message: Message = {"role": "assistant", "content": content.strip()}
        reasoning = "\n\n".join(part.strip() for part in [thoughts, *later] if part.strip())
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _without_later_thoughts(self, text: str, stopped: bool) -> tuple[list[str], str]:
        """Take out thoughts that follow other text. A lone opening tag in a finished reply only speaks of that tag."""
        closing = self._closing if stopped else rf"(?:{self._closing}|\Z)"
        thought = re.compile(rf"{self._opening}(.*?){closing}", re.DOTALL)
        thoughts, text = thought.findall(text), thought.sub("", text)
        if self.answer_open:  # the marker that closes thoughts then stands between any two messages
            text = re.sub(self._header, "", text.replace(self.thoughts_close, "\n"))
        # A closing tag alone ends thoughts that a prompt had opened, as in recorded replies.
        *unopened, text = re.split(self._closing, text)
        return [*unopened, *thoughts], text


@dataclass(frozen=True)
class Completion:
    """A reply in each form that something reads."""

    text: str  # as it was written, without the stop token
    ids: Sequence[int]  # likewise
    stop: int | None
    stopped: bool  # False where it was cut off
    message: Message  # its thoughts, answer and calls
    plain: str  # the text without special tokens


class ReplyParser:
    def __init__(self, tokenizer: Any, reply_format: ReplyFormat) -> None:
        self.tokenizer, self.format = tokenizer, reply_format

    def is_thinking(self, prompt_ids: Sequence[int], prefill: str = "") -> bool:
        return self.format.is_thinking(decoded(self.tokenizer, prompt_ids[-_PROMPT_END:]), prefill)

    def parse(
        self, reply: "Reply", prompt_ids: Sequence[int], prefill: str = "", tools: list[Tool] | None = None
    ) -> Completion:
        """Read a reply to these tokens. `prefill` is the part of its turn that they already hold."""
        text = decoded(self.tokenizer, reply.ids)
        plain = self.tokenizer.decode(reply.ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        message = self.format.parse(text, self.is_thinking(prompt_ids, prefill), reply.stopped, tools)
        return Completion(text, reply.ids, reply.stop, reply.stopped, message, plain)

    def parse_text(self, text: str, prompt_ids: Sequence[int], prefill: str = "") -> Completion:
        """Read a finished answer as if the model had sampled it, so that a check sees what the run will."""
        from trainer.generation.generate import Reply

        if self.is_thinking(prompt_ids, prefill) and not self.format.split(text, thinking=True)[1]:
            text = self.format.thoughts_close + text
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return self.parse(Reply(ids, True, self.tokenizer.eos_token_id), prompt_ids, prefill)


def calls_of(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", ())]
