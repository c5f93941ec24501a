"""A run that starts from another holds out nothing that the other trained on."""

import json
import shutil
from pathlib import Path

from tests.support.processes import trainer
from tests.support.runs import chats, column, manifest, tiny_recipe, write_jsonl


def test_the_earlier_runs_rows_are_left_out_also_once_that_run_is_gone():
    recipe = tiny_recipe(training={"max_steps": 1}, data={"eval": None})
    trainer("train", recipe, "output.dir=first").ok()
    write_jsonl("train.jsonl", chats(18))
    second = [recipe, "adapter.start_from=first", "data.eval_rows=8"]

    said = trainer("train", *second).ok().err
    lines = said.partition("and so left out: ")[2].splitlines()[0].split(", ")
    kept = 8 - len(lines)
    assert 0 < kept == manifest()["data_summary"]["eval_examples"] < 8
    assert all(int(line.rpartition(":")[2]) <= 9 for line in lines)

    Path("first/trained_rows.npy").unlink()  # as an earlier release leaves a run
    assert json.loads(trainer("check", *second, "--json").ok().out)["eval_examples"] == kept

    shutil.rmtree("first")
    assert "already finished" in trainer("train", *second).ok().err
    scored = json.loads(trainer("eval", "run", "--json", "--rows=0").ok().out)
    assert abs(scored["tuned"]["loss"] - column("run", "eval_loss")[-1]) < 1e-4


def test_a_run_whose_held_out_rows_are_all_trained_on_trains_and_says_so():
    recipe = tiny_recipe(held_out=chats(2), training={"max_steps": 1}, evaluation={"best": "eval_loss"})

    assert "no held-out row remains" in trainer("train", recipe, "evaluation.metrics=exact_match").ok().err
    assert Path("run/final").is_dir() and not column("run", "eval_loss")
    assert "trained on all of its held-out rows" in trainer("eval", "run").err
