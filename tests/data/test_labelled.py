"""Answers that are labelled good or bad become KTO's examples."""

import json
from pathlib import Path

from tests.support.commands import command
from tests.support.runs import chat, pairs, write_jsonl

KTO = ["quickstart", "model.name=miniature:llama", "objective.type=kto", "data.eval=null", "data.train=rows.jsonl"]
EARLIER = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "Two."}]


def previewed(rows, *words):
    write_jsonl("rows.jsonl", rows)
    code, out, err = command("preview", *KTO, *words, "--json")
    assert code == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_a_label_judges_the_last_answer_and_a_pair_gives_two_examples():
    rows = [
        {"prompt": "2+2?", "completion": "Four.", "label": True},
        {"messages": EARLIER + chat("3+3?", "Seven.")["messages"], "kto_tag": 0},
        {"prompt": "4+4?", "chosen": "Eight.", "rejected": "Nine."},
    ]
    found = [(line["label"], *(text.partition("<")[0] for text in line["trained_text"])) for line in previewed(rows)]

    assert found == [(True, "Four."), (False, "Seven."), (True, "Eight."), (False, "Nine.")]


def test_a_named_column_may_say_yes_or_no_and_a_long_row_keeps_its_answer():
    rows = [{"prompt": "why " * 200, "completion": "So.", "liked": word} for word in ("Yes", "no")]
    good, bad = previewed(rows, "data.columns.label=liked", "data.max_length=32", "data.overlong=truncate")

    assert (good["label"], bad["label"]) == (True, False) and good["input_ids"] == bad["input_ids"]
    assert len(good["input_ids"]) == 32 and good["trained_text"][0].startswith("So.")


def test_a_row_without_a_label_is_refused_with_its_line():
    write_jsonl("rows.jsonl", [chat("a", "b") | {"label": True}, chat("c", "d") | {"label": None}])
    code, _, err = command("prepare", *KTO)

    assert code == 2 and "rows.jsonl:2: this objective needs an answer with a label" in err


def test_a_flipped_label_is_other_data():
    from tests.support.oracle import corpus_of
    from trainer.recipe.load import load_recipe

    digests = set()
    for label in (True, False):
        write_jsonl("rows.jsonl", [chat("a", "b") | {"label": label}])
        digests.add(corpus_of(load_recipe(KTO[0], KTO[1:])).train.digest)

    assert len(digests) == 2


def test_check_says_how_to_even_the_labels_and_refuses_steps_of_one():
    write_jsonl("rows.jsonl", [chat(f"q{n}", "b") | {"label": n > 0} for n in range(4)])
    code, out, err = command("check", *KTO)
    assert code == 0 and "labels: 3 good and 1 bad" in out + err and "objective.undesirable_weight=3 evens" in err
    assert "out of balance" not in command("check", *KTO, "objective.undesirable_weight=3")[2]

    Path("rows.jsonl").write_text(json.dumps(pairs(1)[0]))
    code, _, err = command("check", *KTO, "training.batch_size=1")
    assert code == 2 and "training.batch_size to 2 or more" in err
