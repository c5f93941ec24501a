import re
from pathlib import Path

import pytest

from tests.support.data import load, tokenizer_of
from tests.support.processes import ROOT
from trainer.data.formats.prompts import to_prompt
from trainer.data.read.strict_json import MAX_DEPTH, MAX_ROW_CHARACTERS
from trainer.recipe.load import load_recipe

PAGE = (ROOT / "docs" / "guides" / "data.md").read_text(encoding="utf-8")
EXAMPLES = {title: rest for title, *rest in re.findall(r"### (.+)\n\n```(json|csv)\n((?s:.*?))```", PAGE)}

CALL = '<tool_call>\n{"name": "forecast", "arguments": {"city": "Lima"}}\n</tool_call>'
EXPECTED = {
    "OpenAI messages": ("OpenAI messages", [CALL, "Clear and mild."]),
    "ShareGPT": ("ShareGPT", [CALL, "Clear and mild."]),
    "Typed parts": ("OpenAI messages", [CALL]),
    **{
        name: (name, [CALL, "Clear and mild."])
        for name in ("Anthropic Messages", "Bedrock Converse", "Gemini", "OpenAI Responses", "Hermes", "Glaive")
    },
    "xLAM": ("xLAM", [CALL]),
    "List of turns": ("ShareGPT", ["Noted.", "In Lima."]),
    "Labelled answer": ("prompt/completion", ["11"]),
    "Segments": ("segments", [" Lima."]),
    "Preference pair as HH transcripts": ("HH transcripts", ["11", "12"]),
    "Alpaca": ("Alpaca", ["Bonjour", "Merci"]),
    "Prompt and completion": ("prompt/completion", ["11"]),
    "Question and answer": ("question/answer", ["1,500.50"]),
    "Text": ("text", ["Lima is the capital of Peru.<|end_of_text|>"]),
    "Pre-tokenized": ("pre-tokenized", None),
    "Preference pair": ("preference pairs", ["11", "12"]),
    "Preference pair as whole conversations": ("preference pairs", ["11", "12"]),
    "Preference pair in OpenAI's layout": ("preference pairs", ["11", "12"]),
}


@pytest.mark.parametrize("title", EXPECTED | EXAMPLES)
def test_each_example_in_the_docs_is_trained_as_it_says(title):
    (ending, content), (layout, trained) = EXAMPLES[title], EXPECTED[title]
    Path(f"row.{ending}").write_text(content)
    loaded = load(f"row.{ending}", f"objective.type={'orpo' if 'pair' in title else 'sft'}")
    assert (loaded.summary.layouts, loaded.summary.notes, loaded.objection) == ({layout: 1}, [], None)
    expected = trained or [tokenizer_of("llama").decode([61, 62])]
    assert [span.removesuffix("<|eot_id|>") for span in loaded.trained] == expected


def test_the_list_of_sources_and_the_limits_in_the_docs_are_real():
    Path("mine.yaml").write_text("extends: quickstart\n" + re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert [source.weight for source in load_recipe("mine.yaml").data.train_sources()] == [1, 2.5, 0.1]
    assert f"{MAX_ROW_CHARACTERS:,} characters and nest {MAX_DEPTH} levels" in PAGE


def test_the_formats_in_the_docs_build_a_conversation():
    Path("mine.yaml").write_text("extends: quickstart\n" + re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    row = {"team": "billing", "subject": "Refund", "body": "When?", "reply": "Today."}
    prompt = to_prompt(row, load_recipe("mine.yaml").data.train_sources()[0])
    said = [message["content"] for message in [*prompt.messages, prompt.answer]]
    assert said == ["You answer for the billing team.", "Refund\n\nWhen?", "Today."]
