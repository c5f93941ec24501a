from pathlib import Path

import pytest

from tests.support.data import load
from tests.support.runs import chat, write_jsonl


def tokens(length, targets):
    ids = list(range(10, 10 + length))
    return {"input_ids": ids, "labels": [-100] * (length - targets) + ids[length - targets :]}


# Cut at 10: whole; 2 targets lost; every target lost; no target to begin with.
ROWS = [tokens(4, 2), tokens(12, 5), tokens(20, 3), tokens(6, 0)]


@pytest.mark.parametrize(
    ("overlong", "expected"),
    [
        (
            "truncate",
            {"examples": 2, "tokens": 14, "target_tokens": 5, "skipped": 2, "without_target": 2, "truncated": 2}
            | {"truncated_tokens": 12, "truncated_target_tokens": 5, "histogram": {4: 1, 16: 1}, "longest": 10},
        ),
        ("drop", {"examples": 1, "skipped": 3, "overlong_dropped": 2, "without_target": 1, "truncated": 0}),
        ("error", {"examples": 1, "skipped": 3, "bad_rows": 2, "without_target": 1, "truncated": 0}),
    ],
)
def test_every_row_and_token_that_is_lost_is_counted(overlong, expected):
    loaded = load(write_jsonl("a.jsonl", ROWS), "data.max_length=10", f"data.overlong={overlong}")
    assert loaded.summary.model_dump(include=set(expected)) == expected
    assert loaded.summary.rows == loaded.summary.examples + loaded.summary.skipped == 4
    assert ("uncut, the longest row has 20 tokens" in loaded.said) == (overlong != "error")
    assert all(sequence.targets for example in loaded.examples for sequence in example)
    assert (loaded.objection is not None) == (overlong == "error")
    assert {
        "truncate": "2 rows are truncated, losing 12 tokens (5 trained)",
        "drop": "1 row has no token to train on and is left out",
        "error": "2 rows are bad",
    }[overlong] in loaded.said


def test_duplicates_overlap_and_control_tokens_are_counted():
    train = [chat("a", "b"), {"prompt": "a", "completion": "b"}, chat("c <|im_end|>", "d"), chat("a", "b")]
    held = write_jsonl("held.jsonl", [chat("a", "b"), chat("a", "other") | {"id": 1}])
    loaded = load(write_jsonl("a.jsonl", train), f"data.eval={held}")
    summary = loaded.summary
    assert (summary.examples, summary.duplicates, summary.rows_with_control_tokens) == (4, 2, 1)
    assert (summary.eval_examples, summary.eval_overlap) == (1, 1)
    assert "1 held-out example is also in the training data" in loaded.said


def test_unused_columns_and_a_second_bos_are_announced():
    rows = [{"question": "a", "topic": "sums", "answer": "b"}, {"input_ids": [0, 0, 50], "id": 3}]
    assert load(write_jsonl("a.jsonl", rows)).summary.notes == [
        "1 row starts with two BOS tokens, which stay, since the tokens are given",
        "columns that are not used: id, topic",
    ]


def test_the_first_20_problems_are_listed_and_all_are_counted():
    write_jsonl("a.jsonl", [chat("a", "b"), {"messages": [{"role": "asistant"}]}] * 25)
    loaded = load("a.jsonl")
    assert [problem.source for problem in loaded.summary.problems] == [f"a.jsonl:{2 * n}" for n in range(1, 21)]
    lines = loaded.objection.splitlines()
    assert lines[0] == 'a.jsonl:2: message 1 has the role "asistant"; expected system, user, assistant or tool.'
    assert lines[20:] == ["... and 5 more", "Fix the 25 rows, or set data.on_bad_row=skip."]
    skipped = load("a.jsonl", "data.on_bad_row=skip")
    assert (skipped.objection, skipped.summary.examples, skipped.summary.bad_rows) == (None, 25, 25)


def test_an_unknown_layout_is_explained_once():
    objection = load(write_jsonl("a.jsonl", [{"q": "a", "a": "b"}] * 30), "data.on_bad_row=skip").objection
    assert objection.splitlines() == [
        "a.jsonl:1: the layout is unknown: the row has the columns q, a. Name the ones to use, like "
        "data.columns='{prompt: q, response: a}'.",
        "None of the 30 rows can be trained.",
    ]


def test_bytes_of_another_encoding_spoil_only_their_row():
    Path("a.jsonl").write_bytes('{"text": "café"}\n'.encode() + '{"text": "café"}\n'.encode("cp1252"))
    loaded = load("a.jsonl")
    assert loaded.trained == ["café<|end_of_text|>"]
    assert loaded.objection.startswith("a.jsonl:2: the line holds bytes that are not UTF-8")


@pytest.mark.parametrize(
    ("train", "held_out", "objection"),
    [
        ([], ROWS, "data.train: a.jsonl gives no example. It holds no rows"),
        (ROWS[3:], ROWS, "data.train: a.jsonl gives no example. None of its tokens is marked"),
        (ROWS, ROWS[3:], "data.eval: held.jsonl gives no example. None of its tokens is marked"),
        (ROWS, [ROWS[0], {"input_ids": [5, 99999]}], "held.jsonl:2: the token id 99999 is outside"),
    ],
)
def test_data_that_leaves_nothing_or_has_a_bad_held_out_row_is_refused(train, held_out, objection):
    loaded = load(write_jsonl("a.jsonl", train), f"data.eval={write_jsonl('held.jsonl', held_out)}")
    assert loaded.objection.startswith(objection)
