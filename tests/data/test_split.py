"""`data.overlong: split`. The oracle is the same row, prepared with no limit."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import FAMILIES, load, renderer_of, tokenizer_of
from tests.support.runs import chat, write_jsonl
from tests.support.strategies import seeded
from tests.support.templates import SYSTEM, agent, content_of, marked, renderer_for, reply, user
from trainer.data.cases import cases_of
from trainer.data.chat.render import Tally
from trainer.data.chat.split import windows
from trainer.data.examples import Tokens
from trainer.errors import UnfitError
from trainer.recipe.load import load_recipe

SPLIT = "data.overlong=split"


def targets(sequences):
    return np.concatenate([tokens.ids[tokens.trained] for tokens in sequences]).tolist()


def split(row, family, room, **settings):
    """The row's pieces with this much room beside the system prompt and the tools, once they are checked."""
    content = content_of(row)
    (shortest,) = renderer_of(family).example(content_of(row | {"messages": [SYSTEM, user("a"), reply("b")]}), Tally())
    limit, tally = len(shortest) + room, Tally()
    pieces = renderer_of(family, max_length=limit, overlong="split", **settings).example(content, tally)
    assert targets(pieces) == targets(renderer_of(family, max_length=1 << 20, **settings).example(content, Tally()))
    assert len(pieces) > 1 and max(map(len, pieces)) <= limit and not any(piece.trained[0] for piece in pieces)
    assert (tally.counts["split"], tally.counts["pieces"], tally.counts["truncated"]) == (1, len(pieces), 0)
    texts = [tokenizer_of(family).decode(piece.ids) for piece in pieces]
    assert all("Be brief." in text and "Count an item." in text for text in texts)
    return texts


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_train_each_target_once_and_keep_a_call_with_its_result_and_its_question(family):
    for text in split(agent(), family, room=420):
        calls = re.findall(r"i(\dx\d)", text)
        assert calls == re.findall(r"r(\dx\d) left", text)
        assert all(f"Question {call[0]}?" in text for call in calls)


@pytest.mark.parametrize("family", ["glm4_moe_lite", "qwen3_5_moe"])
def test_under_a_template_that_rewrites_earlier_turns(family):
    split(agent(thinks=True), family, room=420)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_every_token_trained(family):
    split(agent(6, 3), family, room=200, train_on="all")


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_under_a_template_that_writes_no_text_beside_a_call(name, train_on):
    whole, pieces = (
        renderer_for(name, train_on=train_on, **settings).example(content_of(agent(2, 4)), Tally())
        for settings in ({}, {"overlong": "split", "max_length": 1100})
    )
    assert max(map(len, pieces)) <= 1100 < max(map(len, whole)) and targets(pieces) == targets(whole)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("long", [1, 3, 4])
def test_a_turn_that_is_too_long_by_itself_is_cut_into_windows(long, train_on):
    row = agent(2, 1)
    row["messages"][long]["content"] = " ".join(map(str, range(400)))
    split(row, "glm4_moe_lite", room=200, train_on=train_on)


def test_a_piece_is_the_templates_own_text_with_the_latest_turns_that_fit_as_context():
    turns = [message for n in range(9) for message in (user(f"Q{n}"), reply(f"A{n}"))]

    def text(first, new, stop):
        replies = [f"A{n}<|im_end|>" if n < new else f"⟦A{n}<|im_end|>⟧" for n in range(9)]
        said = [f"<|im_start|>user\nQ{n}<|im_end|>\n<|im_start|>assistant\n{replies[n]}\n" for n in range(first, stop)]
        return "<|im_start|>system\nBe brief.<|im_end|>\n" + "".join(said)

    limit = 19 + 25 * 5 + 10  # the system prompt, five exchanges, and too little for another
    pieces = marked(renderer_for("qwen2_5", max_length=limit, overlong="split"), [SYSTEM, *turns])
    assert pieces == [text(0, 0, 5), text(4, 5, 9)]
    last = marked(renderer_for("qwen2_5", max_length=limit, overlong="split", train_on="last"), [SYSTEM, *turns])
    assert last == [text(4, 8, 9)]


def test_a_system_prompt_that_fills_the_limit_is_shortened_with_a_note():
    path = write_jsonl("a.jsonl", [chat("a", "Yes. " * 40, "Be brief. " * 40)])
    loaded = load(path, SPLIT, "data.max_length=64")
    assert "".join(loaded.trained) == "".join(load(path).trained)
    assert "1 row has a system prompt and tools that fill data.max_length" in loaded.said


@seeded(200)
@given(st.lists(st.booleans(), max_size=60), st.integers(2, 20), st.integers(0, 20))
def test_windows_train_each_target_once_after_the_token_that_precedes_it(mask, limit, fixed):
    whole = Tokens(np.arange(len(mask) + 1), np.array([False, *mask]))
    pieces = windows(whole, limit, fixed)
    assert targets([whole[:0], *pieces]) == targets([whole])
    for piece in pieces:
        at = np.flatnonzero(piece.trained)
        assert len(piece) <= limit and at[0] > 0 and (piece.ids[at - 1] == piece.ids[at] - 1).all()


@pytest.mark.parametrize("tokenized", [False, True])
def test_a_documents_windows_are_examples_of_their_own_and_are_held_out_together(tokenized):
    rows = [{"text": f"Row {n}: " + "rain in Lima, " * 30} for n in range(4)]
    if tokenized:
        rows = [{"input_ids": tokenizer_of("llama").encode(row["text"])} for row in rows]
    path = write_jsonl("a.jsonl", rows)
    loaded = load(path, SPLIT, "data.max_length=40")
    assert targets(tokens for (tokens,) in loaded.examples) == targets(tokens for (tokens,) in load(path).examples)
    assert all(text.startswith("<|begin_of_text|>") for text in loaded.texts)
    assert f"4 rows are split into {len(loaded.examples)} pieces" in loaded.said

    apart = load(path, SPLIT, "data.max_length=40", "data.eval_fraction=0.25")
    held = {apart.corpus.held_out.source(position) for position in range(len(apart.corpus.held_out))}
    assert len(held) == 1 and len(set(apart.sources) - held) == 3 == len(set(apart.sources))


def test_a_conversation_is_one_example_and_a_row_that_fits_is_as_it_was():
    path = write_jsonl("a.jsonl", [agent(), chat("a", "b")])
    loaded, truncated = load(path, SPLIT, "data.max_length=600"), load(path, "data.max_length=600")
    assert len(loaded.examples) == 2 and len(loaded.examples[0]) == loaded.summary.split_pieces
    assert loaded.corpus.train.column("hash")[1] == truncated.corpus.train.column("hash")[1]


def test_only_whole_replies_of_a_split_row_are_put_to_the_model_in_evaluation():
    row = {"messages": [user("a"), reply("rain " * 200), user("b"), reply("Short.")]}
    loaded = load(write_jsonl("a.jsonl", [row, {"text": "rain " * 200}]), SPLIT, "data.max_length=60")
    stops, renderer = loaded.tokenizer.encode("<|eot_id|>")[1:], renderer_of(max_length=60, overlong="split")
    cases, cut = cases_of(loaded.corpus.train, range(len(loaded.examples)), False, renderer, stops)
    assert ([(case.turn, case.answer) for case in cases], cut) == ([(1, "Short.")], 1)


def test_a_pair_cannot_be_split():
    with pytest.raises(UnfitError, match="compared on its whole answers"):
        load_recipe("llama3-orpo", [SPLIT])


@pytest.mark.parametrize(("overlong", "cause"), [("truncate", "Truncation"), ("drop", "Dropping long rows")])
def test_losing_more_than_a_tenth_of_the_targets_is_said_with_the_remedy(overlong, cause):
    def summary(short_rows):
        rows = [{"input_ids": [5] * 21}] * short_rows + [{"input_ids": [5] * 101}]
        return load(write_jsonl("a.jsonl", rows), "data.max_length=21", f"data.overlong={overlong}").summary

    share = {"truncate": "40%", "drop": "50%"}[overlong]
    assert summary(5).warning.startswith(f"{cause} loses {share} of the trained tokens. Set data.overlong=split")
    assert summary(46).warning is None


def test_real_agent_conversations_lose_nothing(smol, shared):
    settings = [shared / "data" / "retail_agent_sft.jsonl", "data.max_examples=6"]
    whole = load(*settings, "data.max_length=100000", model=smol)
    loaded = load(*settings, "data.max_length=5500", SPLIT, model=smol)
    assert loaded.summary.split_rows and loaded.summary.longest <= 5500 and loaded.summary.warning is None
    assert [targets(example) for example in loaded.examples] == [targets(example) for example in whole.examples]


def test_by_default_a_long_row_is_split_and_loses_no_target():
    write_jsonl("a.jsonl", [{"prompt": "Count.", "completion": "one two three " * 30}, {"text": "four five " * 50}])
    whole, loaded = load("a.jsonl"), load("a.jsonl", "data.max_length=40")

    assert (loaded.summary.split_rows, loaded.summary.truncated, loaded.summary.longest) == (2, 0, 40)
    assert "".join(loaded.trained) == "".join(whole.trained)


@pytest.mark.parametrize(
    "objective", [["objective.type=dpo"], ["objective.type=kto"], ["objective.type=grpo", "objective.rewards=length"]]
)
def test_by_default_what_cannot_be_split_is_a_bad_row_unless_its_prompt_may_be_cut(objective):
    write_jsonl("a.jsonl", [{"prompt": "one two three " * 30, "chosen": "a", "rejected": "b"}])

    def loaded(*settings):
        return load("a.jsonl", "data.max_length=40", *objective, *settings)

    assert "exceed data.max_length; raise that, or set data.overlong=drop" in loaded().objection
    assert "exceed data.max_length" in loaded("data.max_prompt_length=60").objection
    for setting in ("data.overlong=truncate", "data.max_prompt_length=20"):
        assert (loaded(setting).objection, loaded(setting).summary.truncated) == (None, 1)
