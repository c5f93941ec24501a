import pytest
from transformers import AutoTokenizer

from tests.support.finished import calling
from trainer.data.chat.render import Renderer, Tally
from trainer.data.chat.template import choose
from trainer.data.examples import Conversation
from trainer.generation.replies import call_syntax, calls_of, read_reply
from trainer.model.miniature.build import miniature_folder
from trainer.recipe.schema import Data
from trainer.rewards.grading import grade, tasks_of


def said(text):
    return {"content": text}


def called(*calls):
    return {"content": "", "tool_calls": [{"function": {"name": name, "arguments": given}} for name, given in calls]}


@pytest.mark.parametrize(
    ("given", "marks"),
    [
        (called(("b", {}), ("a", {"y": [1], "x": 5.0})), [True, True, True]),
        (called(("a", {"x": "5", "y": [1]}), ("b", {})), [True, True, False]),
        (called(("a", {"x": 5, "y": [True]}), ("b", {})), [True, True, False]),
        (called(("a", {"x": 5, "y": [1]})), [True, False, False]),
        (said("a(5)"), [False, False, False]),
    ],
)
def test_calls_match_in_any_order_but_not_in_another_type(given, marks):
    assert list(grade("call", called(("a", {"x": 5, "y": [1]}), ("b", {})), given).values()) == marks


@pytest.mark.parametrize(
    ("given", "exact", "last_number"),
    [
        ("#### 1200", True, True),
        ("#### 7\n#### $1,200.00", True, True),
        ("It is 1,200.", False, True),
        ("#### -1200", False, False),
        ("#### 12000", False, False),
        ("", False, False),
    ],
)
def test_a_final_answer_is_compared_by_value(given, exact, last_number):
    marks = grade("final_answer", said("600 + 600\n#### 1,200"), said(given))
    assert marks == {"exact_match": exact, "last_number_match": last_number}


def test_only_replies_with_one_right_answer_are_graded():
    prose, heading = said("It was a long day for all of them."), said("#### Summary\nIt was a long day for them.")
    assert tasks_of([prose, heading, said("Sure!"), said("So that makes four.\n#### 4")]) == [
        [],
        [],
        [],
        ["final_answer"],
    ]
    assert tasks_of([said("positive"), prose]) == [["short_answer"], []]
    assert tasks_of([called(("a", {})), prose]) == [["call"], ["no_call"]]


def syntax_of(name):
    tokenizer = AutoTokenizer.from_pretrained(miniature_folder(name))
    renderer = Renderer(tokenizer, choose("auto", tokenizer), Data(train="unused"), len(tokenizer))
    return renderer, call_syntax(renderer)


@pytest.mark.parametrize("name", ["llama", "llama/qwen2_5", "mistral", "gemma3", "glm4_moe_lite", "qwen3_5_moe"])
def test_a_call_is_read_back_from_each_familys_template(name):
    renderer, syntax = syntax_of(name)
    arguments = {"city": 'São "Paulo"', "days": [1, 2], "hours": 3, "exact": True}
    row = calling("Lima", "get_weather", arguments)
    row["messages"][1]["trained"] = True
    [sequence] = renderer.example(Conversation(row["messages"], row["tools"]), Tally())
    reply = read_reply(renderer.tokenizer.decode(sequence.ids[sequence.trained][:-1]), syntax)
    assert calls_of(reply) == [{"name": "get_weather", "arguments": arguments}]


@pytest.mark.parametrize("inside", ["", '{"name": "a", "arguments": {', "[1]", '{"name": 1}', '{"arguments": {}}'])
def test_a_malformed_call_stays_text(inside):
    text = f"<tool_call>\n{inside}\n</tool_call>"
    assert read_reply(text, syntax_of("llama")[1]) == {"role": "assistant", "content": text}
