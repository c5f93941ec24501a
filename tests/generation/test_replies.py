from functools import cache

import pytest

from tests.support.templates import STOCK, renderer_for, reply, user
from trainer.data.chat.render import Tally
from trainer.data.chat.template import template_names
from trainer.data.examples import Conversation
from trainer.errors import RowError, UnfitError
from trainer.generation.replies import ReplyFormat, calls_of
from trainer.generation.reply_format import format_of

# One for each way of writing thoughts or calls. The others are slow.
FAMILIES = {
    *("qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "glm5_3", "llama3_1", "mistral_large_4", "muse_spark"),
    *("inkling", "olmo3_instruct", "lfm2_2_5", "deepseekv4_1_flash", "smollm2"),
}
ARGUMENTS = {"item": "São Paulo, 2nd", "days": [1, 2], "hours": 3}
CALL = reply("", None, "x")
CALL["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
REPLIES = [
    reply("Four, f(x), g(y)."),
    reply("Four.", "Add 2\nand 2."),
    CALL,
    reply("", "Look it up.", "bolts"),
    reply("Both.", None, "bolts", "nails"),
]


@cache
def format_for(name):
    return format_of(renderer_for(name))


def parts(message):
    return message.get("reasoning_content"), message["content"], calls_of(message)


@pytest.mark.parametrize(
    "name", [name if name in FAMILIES else pytest.param(name, marks=pytest.mark.slow) for name in template_names()]
)
def test_a_reply_parses_back_to_what_went_in(name):
    renderer, found, shown = renderer_for(name), format_for(name), 0
    for message in REPLIES:
        try:
            prompt, text = renderer.exchange(
                Conversation([user("Q?")], [STOCK] if calls_of(message) else []), message, Tally()
            )
        except (RowError, UnfitError):
            continue
        shown += 1
        assert parts(found.parse(text, found.is_thinking(prompt))) == parts(message), text
        assert parts(found.parse(text))[1:] == parts(message)[1:], "as a reference, without its prompt"
        if "reasoning_content" in message:
            cut = text[: text.index(message["reasoning_content"]) + 3]
            thoughts = message["reasoning_content"][:3]
            assert parts(found.parse(cut, found.is_thinking(prompt), stopped=False)) == (thoughts, "", [])
    if not shown:
        pytest.skip("the template takes no plain text")


@pytest.mark.parametrize(
    ("text", "stopped", "thoughts", "answer"),
    [
        ("<think>\nIt may be 18", True, "It may be 18", ""),
        ("Well. <think>It may be 18", False, "It may be 18", "Well."),
        ("Write <think> first.", True, None, "Write <think> first."),
        ("It may be 18</think>20", True, "It may be 18", "20"),
        ("<think>a</think>20<think>or 18</think>", True, "a\n\nor 18", "20"),
    ],
)
def test_thoughts_are_never_the_answer(text, stopped, thoughts, answer):
    assert parts(ReplyFormat().parse(text, stopped=stopped)) == (thoughts, answer, [])


def test_only_the_replys_own_turn_can_have_opened_its_thoughts():
    found = ReplyFormat()

    assert found.is_thinking("assistant\n<think>\n") and found.is_thinking("assistant\n<think>So", "<think>So")
    assert not found.is_thinking("Reason in <think> tags.\nassistant\n")
    assert not found.is_thinking("<think>a</think>So", "<think>a</think>So")


def test_thoughts_are_read_where_an_early_template_would_drop_them():
    assert parts(format_for("gemma4_v2").parse("<|channel>thought\nHm.\n<channel|>Yellow")) == ("Hm.", "Yellow", [])


def test_a_call_is_read_as_gpt_oss_itself_writes_it():
    text = '<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{"item": "a"}'

    assert parts(format_for("gptoss").parse(text)) == (None, "", [{"name": "stock", "arguments": {"item": "a"}}])


def test_a_tools_schema_types_the_arguments_that_are_written_as_text():
    text = "<tool_call>\n<function=stock>\n<parameter=item>\n7\n</parameter>\n</function>\n</tool_call>"
    parsed = [calls_of(format_for("qwen3_5_think").parse(text, tools=tools)) for tools in (None, [STOCK])]

    assert [calls[0]["arguments"]["item"] for calls in parsed] == [7, "7"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("qwen3", f"<tool_call>\n{inside}\n</tool_call>")
            for inside in ["", '{"name": "a", "arguments": {', "[1]", '{"name": 1}', '{"arguments": {}}']
        ),
        ("qwen3_5_think", "<tool_call>\n<function=stock>\n<parameter=item>\nbol"),
    ],
)
def test_a_malformed_or_unfinished_call_stays_text(name, text):
    assert format_for(name).parse(text) == {"role": "assistant", "content": text}
