"""What is held out has not been trained on."""

from pathlib import Path

import pytest

from tests.support.data import load
from tests.support.runs import chat, chats, write_jsonl

AS_GIVEN = "data.holdout=as_given"


def held_out(loaded):
    return loaded.corpus.held_out.lines() if loaded.corpus.held_out is not None else None


def folder(*names):
    for number, name in enumerate(names):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(f"data/{name}", chats(1, start=number))
    return [f"data/{name}:1" for name in names]


@pytest.mark.parametrize("source", ["data", "data/**/*.jsonl"])
@pytest.mark.parametrize("name", ["test.jsonl", "my_Test-01.jsonl", "dev/a.jsonl", "validation.jsonl"])
def test_a_folders_test_file_is_held_out(source, name):
    *trained, held = folder("contest.jsonl", "train_test.jsonl", name)
    loaded = load(source)

    assert (loaded.sources, held_out(loaded)) == (trained, [held])
    assert f"not trained on: {name}" in loaded.said
    assert sorted(load(source, AS_GIVEN).sources) == sorted([*trained, held])


def test_test_files_stay_out_of_training_whatever_else_is_held_out():
    first, second, test, valid = folder("a.jsonl", "b.jsonl", "test.jsonl", "valid.jsonl")
    for settings, trained, held in [
        ([], [first, second], [test]),
        (["data.eval_split=auto"], [first, second], [test]),
        (["data.eval_split=validation"], [first, second], [valid]),
        (["data.eval=data/b.jsonl"], [first], [second]),
        (["data.eval=data"], [first, second], [test, valid]),
        (["data.split=train[:1]", "data.eval_split=train[1:]"], [first], [second]),
    ]:
        loaded = load("data", *settings)
        assert (loaded.sources, held_out(loaded)) == (trained, held), settings
    shared = load("data", "data.eval_rows=1")
    assert sorted(shared.sources + held_out(shared)) == [first, second]


def test_a_folder_of_test_files_alone_is_trained_on():
    lines = folder("test-1.jsonl", "test-2.jsonl")
    assert load("data").sources == lines


def test_held_out_rows_that_are_trained_on_are_left_out_with_their_lines():
    write_jsonl("a.jsonl", [chat("a", "b"), chat("c", "d")])
    write_jsonl("held.jsonl", [{"id": 7, "prompt": "a", "completion": "b"}, chat("a", "other"), chat("c", "d\n")])
    loaded = load("a.jsonl", "data.eval=held.jsonl")

    assert held_out(loaded) == ["held.jsonl:2"]
    assert (loaded.summary.eval_examples, loaded.summary.eval_overlap) == (1, 2)
    assert "trained on, and so left out: held.jsonl:1, held.jsonl:3" in loaded.said
    assert len(held_out(load("a.jsonl", "data.eval=held.jsonl", AS_GIVEN))) == 3


def test_rows_that_truncation_makes_the_same_are_left_out():
    write_jsonl("a.jsonl", [{"text": "one two three four five"}])
    write_jsonl("held.jsonl", [{"text": "one two three four six"}])
    assert held_out(load("a.jsonl", "data.eval=held.jsonl", "data.max_length=3", "data.overlong=truncate")) is None


def test_without_a_held_out_row_the_data_is_fit_and_its_bad_rows_are_still_named():
    loaded = load(write_jsonl("a.jsonl", chats(3)), "data.eval=a.jsonl")
    assert (held_out(loaded), loaded.objection) == (None, None) and "no held-out row remains" in loaded.said

    write_jsonl("held.jsonl", [*chats(1), {"broken": 1}])
    assert load("a.jsonl", "data.eval=held.jsonl").objection.startswith("held.jsonl:2: ")


@pytest.mark.parametrize("seed", range(3))
def test_rows_with_one_prompt_stay_on_one_side(seed):
    write_jsonl("a.jsonl", [chat(f"question {n % 10}", f"answer {n}") for n in range(30)])
    loaded = load("a.jsonl", "data.eval_fraction=0.2", f"training.seed={seed}")
    trained, held = ({int(line.split(":")[1]) % 10 for line in side} for side in (loaded.sources, held_out(loaded)))

    assert (len(held_out(loaded)), len(held), len(trained)) == (6, 2, 8)


def test_one_prompt_for_all_rows_is_split_by_row_and_one_row_is_not_split():
    loaded = load(write_jsonl("a.jsonl", [chat("A poem.", str(n % 5)) for n in range(10)]), "data.eval_rows=2")
    assert (len(loaded.sources), len(held_out(loaded)), loaded.summary.eval_overlap) == (8, 2, 0)

    same = load(write_jsonl("b.jsonl", [chat("a", "b")] * 4), "data.eval_rows=2")
    assert (len(same.sources), held_out(same)) == (4, None) and "no row can be held out" in same.said


def test_distinct_rows_are_split_as_they_are_given():
    write_jsonl("a.jsonl", chats(20))
    assert held_out(load("a.jsonl", "data.eval_rows=5")) == held_out(load("a.jsonl", "data.eval_rows=5", AS_GIVEN))


@pytest.mark.parametrize("run", ["data", "data/runs/one"])
def test_the_files_of_a_run_in_the_folder_are_not_data(run):
    lines = folder("a.jsonl")
    for name in ("manifest.json", "recipe.yaml", "metrics.jsonl", "eval.json", "final/tokenizer.json"):
        Path(run, name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(Path(run, name), chats(1, start=5))
    for source in ("data", "data/**/*.json*"):
        assert (load(source).sources, held_out(load(source))) == (lines, None)
