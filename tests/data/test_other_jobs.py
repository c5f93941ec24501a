"""Data that was made for another job is not trained as if nothing were missing."""

import pyarrow.parquet
import pytest

from tests.support.data import load
from tests.support.runs import write_jsonl

ASKED = {"question": "What is shown?", "answer": "A cat."}


@pytest.mark.parametrize(("name", "value"), [("label", 0), ("sentiment", "good"), ("summary", "Liked.")])
def test_text_beside_its_answer_is_refused_with_advice_that_works(name, value):
    write_jsonl("a.jsonl", [{"text": "A fine film.", name: value}])
    columns, ignore = f"data.columns='{{prompt: text, response: {name}}}'", f"data.ignore={name}"

    assert columns in load("a.jsonl").objection and ignore in load("a.jsonl").objection
    assert load("a.jsonl", columns.replace("'", "")).trained == [f"{value}<|eot_id|>"]
    assert load("a.jsonl", ignore).trained == ["A fine film.<|end_of_text|>"]


def test_text_with_bookkeeping_is_trained():
    row = {"text": "A fine film.", "url": "https://example.com/a.png", "category": "films", "is_valid": True}
    assert load(write_jsonl("a.jsonl", [row])).trained == ["A fine film.<|end_of_text|>"]


@pytest.mark.parametrize(
    "picture",
    [{"screenshot": "17"}, {"file_name": "shots/A 1.PNG"}, {"page": "data:image/png;base64,AA"}, {"f": ["a.jpg"]}],
)
def test_a_question_without_its_picture_is_refused(picture):
    write_jsonl("a.jsonl", [ASKED | picture])
    assert "looks like an image" in load("a.jsonl").objection
    assert load("a.jsonl", f"data.ignore={min(picture)}").trained == ["A cat.<|eot_id|>"]


def test_a_picture_in_parquet_is_found_by_its_bytes():
    row = ASKED | {"figure": {"bytes": b"\x89PNG", "path": None}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    assert 'the column "figure" looks like an image' in load("a.parquet").objection


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("is_good", True, False), ("Passed", "yes", "no"), ("resolved", 1, 0), ("isBad", 0, 1)]
)
def test_an_answer_that_is_marked_bad_is_not_trained(name, good, bad):
    rows = [{"prompt": "2+2?", "answer": "4", name: good}, {"prompt": "2+2?", "answer": "5", name: bad}]
    loaded = load(write_jsonl("a.jsonl", rows))

    assert (loaded.trained, loaded.summary.undesirable) == (["4<|eot_id|>"], 1)
    assert "marks the row as a bad one" in load(write_jsonl("b.jsonl", [{"text": "a b", name: bad}])).objection


def test_a_count_is_no_verdict_and_a_label_is_not_advised_as_the_prompt():
    assert load(write_jsonl("a.jsonl", [ASKED | {"helpful": 4}])).trained == ["A cat.<|eot_id|>"]
    assert "prompt: label" not in load(write_jsonl("b.jsonl", [{"answer": "A cat.", "label": "true"}])).objection
