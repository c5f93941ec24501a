"""Handle a prompt that holds more than a question: a prefill, which the reply goes on from, or a chat template."""

import re

from trainer.data.chat.dialogue import Dialogue
from trainer.data.examples import Message
from trainer.errors import RowError

END = "zqendqz"
"""Marks the end of a prefill, so that it can be found in what the template writes."""


def prefill_of(messages: list[Message]) -> str:
    """Return the text of the turn that a prompt has started, with unfinished thoughts after <think>; or else ""."""
    last = messages[-1]
    if not last.get("prefill"):
        return ""
    if not last["content"] and last.get("reasoning_content"):
        return f"<think>{last['reasoning_content']}"
    return str(last["content"])


def marked(prefill: Message) -> Message:
    """Make a whole reply of a prefill, with `END` where the model is to go on: in its thoughts, or in its answer."""
    text = prefill_of([prefill])
    if text.lstrip().startswith("<think>") and "</think>" not in text:
        thoughts = text.partition("<think>")[2].lstrip("\n")
        return {"role": "assistant", "content": "a", "reasoning_content": thoughts + END}
    return prefill | {"content": text + END}


def refuse_rendered_prompt(dialogue: Dialogue, control: re.Pattern[str]) -> None:
    """Refuse a user's message that is a whole prompt in this chat template, which would be applied to it again."""
    for message in dialogue.messages:
        text = message["content"].lstrip()
        opening = control.match(text) if message["role"] == "user" else None
        if opening is None:
            continue
        asked = dialogue.turns.template.render([{"role": "user", "content": END}], [], prompt=True)
        before, _, after = asked.partition(END)
        closing = control.search(after)
        if closing and opening[0] in before and closing[0] in text[opening.end() :]:
            raise RowError(
                f"the prompt already holds the chat template ({opening[0]} ... {closing[0]}), and would get it twice; "
                "give it as messages, or set data.chat_template=plain, which takes it as it is"
            )
