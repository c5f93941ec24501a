"""Small rows after public bug reports, each with the text that must be trained."""

import pytest

from tests.support.runs import chat
from tests.support.templates import marked, renderer_for
from trainer.errors import RowError

CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "bolts"}}\n</tool_call>'
END, THINKS = "<|im_end|>", "<think>\nAdd them.\n</think>\n\nFour."
ASKED = {"role": "user", "content": "2+2?"}
TOOLS = [{"name": "stock", "description": "Count an item.", "parameters": {"type": "object", "properties": {}}}]


def calling(*items):
    calls = [{"id": item, "function": {"name": "stock", "arguments": {"item": item}}} for item in items]
    return {"role": "assistant", "tool_calls": calls}


def with_results(*items, **last):
    results = [{"role": "tool", "tool_call_id": item, "content": {"bolts": "7", "nails": "40"}[item]} for item in items]
    reply = {"role": "assistant", "content": "Done."} | last
    return {"messages": [ASKED, calling(*sorted(items)), *results, reply], "tools": TOOLS}


ROWS = {
    "reasoning": {"messages": [ASKED, {"role": "assistant", "content": "Four.", "reasoning_content": "Add them."}]},
    "think-tags": chat("2+2?", THINKS),
    "reasoning-after-result": with_results("bolts", reasoning_content="Report it."),
    "reasoning-column": {"question": "2+2?", "reasoning": "Add them.", "answer": "Four."},
    "template-arguments": chat("2+2?", "Four.") | {"chat_template_kwargs": {"reasoning_effort": "high"}},
    "result-order": with_results("nails", "bolts"),
    "parallel-calls": with_results("bolts", "nails"),
    "text-parts": chat([{"type": "text", "text": text} for text in ("Read this note", "Buy nails")], "Read."),
    "context-column": {"context": "The shed is green.", "question": "What colour is the shed?", "answer": "Green."},
    "calls-column": {"prompt": "Bolts?", "response": "Let me look.", "tool_calls": calling("bolts")["tool_calls"]},
}


def rendered(name, template):
    return "".join(marked(renderer_for(template), ROWS[name]))


@pytest.mark.parametrize(
    ("name", "template", "wanted"),
    [
        ("reasoning", "qwen3_5_nothink", ["assistant\n<think>\n⟦Add them.\n</think>\n\nFour."]),
        ("think-tags", "qwen3_5_nothink", ["assistant\n<think>\n⟦Add them.\n</think>\n\nFour."]),
        ("reasoning", "gemma4_v10", ["model\n⟦<|channel>thought\nAdd them.\n<channel|>Four."]),
        ("reasoning", "laguna", ["<think>", "Add them.", "</think>", "Four."]),
        ("reasoning-after-result", "gptoss", ["assistant⟦<|channel|>analysis<|message|>Report it."]),
        ("reasoning-column", "qwen3", [f"⟦{THINKS}{END}⟧"]),
        ("template-arguments", "gptoss", ["Reasoning: high"]),
        ("result-order", "qwen2_5", ["<tool_response>\n7\n", "<tool_response>\n40\n"]),
        ("parallel-calls", "llama3_1", ["⟦", '"bolts"', "⟧", "7", "⟦", '"nails"', "⟧", "40"]),
        ("parallel-calls", "gptoss", ["⟦", '"bolts"', "⟧", "7", "⟦", '"nails"', "⟧", "40"]),
        ("text-parts", "qwen2_5", ["Read this note\nBuy nails"]),
        ("context-column", "qwen2_5", ["The shed is green.\n\nWhat colour is the shed?"]),
        ("calls-column", "qwen2_5", [f"⟦Let me look.\n{CALL}{END}⟧"]),
    ],
)
def test_a_row_has_these_texts_in_this_order(name, template, wanted):
    rest = text = rendered(name, template)
    for piece in wanted:
        assert piece in rest, text
        rest = rest.partition(piece)[2]


@pytest.mark.parametrize("template", ["qwen3_8", "deepseekv4_1_flash"])
def test_think_tags_give_what_a_reasoning_field_gives(template):
    assert rendered("think-tags", template) == rendered("reasoning", template)


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "olmo3_think", "gemma4_v3"])
def test_thoughts_are_trained_or_a_template_that_does_so_is_named(template):
    try:
        text = rendered("reasoning", template)
    except RowError as error:
        text = rendered("reasoning", str(error).partition("data.chat_template=")[2].partition(",")[0])
    assert "Add them." in text.partition("⟦")[2]
