"""Each row's loss, two runs on the same text, and the intervals of the differences."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoTokenizer

import trainer as api
from tests.evaluation.test_evaluate import answer_scores, sides
from tests.support.commands import command
from tests.support.finished import base_of, copy_of, edit_json, finished_run, plain_run, plainly_loaded, taught_run
from tests.support.runs import chat, chats, column, pairs, write_jsonl
from trainer.evaluation.intervals import paired_interval


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def evaluated(*words):
    code, out, err = command("eval", *map(str, words), "--json")
    assert code == 0, err
    return json.loads(out)


def test_each_rows_loss_is_that_of_plain_transformers_in_the_datas_order():
    run, rows = plain_run(), chats(9)
    evaluated(run, "--data", write_jsonl("rows.jsonl", rows), "--rows", 0, "--losses", "losses.jsonl")
    found = lines("losses.jsonl")
    assert [line["source"] for line in found] == [f"rows.jsonl:{number}" for number in range(1, 10)]
    assert set(found[0]) == {"source", "target_tokens", "base_loss", "loss"}
    for key, model in zip(("base_loss", "loss"), sides(run).values(), strict=True):
        scores = [answer_scores(model, run, row["messages"]) for row in rows]
        assert [line[key] for line in found] == pytest.approx([-own.mean().item() for own in scores], rel=1e-5)
        assert [line["target_tokens"] for line in found] == list(map(len, scores))

    Path("list.json").write_text(json.dumps(rows))  # with all rows on one line
    evaluated(run, "--data", "list.json", "--rows", 0, "--losses", "losses.jsonl")
    assert [line["loss"] for line in lines("losses.jsonl")] == pytest.approx([line["loss"] for line in found])


def test_the_report_names_the_worst_rows_and_those_that_got_worse():
    run = copy_of(finished_run("harmful", training={"max_steps": 3, "learning_rate": 0.5}))
    result = api.open_run(run).evaluate(rows=0, losses="losses.jsonl")
    rows = lines("losses.jsonl")
    worse = [row for row in rows if row["loss"] > row["base_loss"]]
    assert result["worst_rows"] == sorted(rows, key=lambda row: -row["loss"])
    assert worse and result["worsened_rows"] == sorted(worse, key=lambda row: row["base_loss"] - row["loss"])
    assert f"<td>{worse[0]['source']}</td>" in (run / "report.html").read_text().split("Rows that got worse")[1]
    assert dict(result) == json.loads((run / "eval.json").read_text())


def test_an_sft_and_a_dpo_run_are_scored_on_the_same_text_whichever_comes_first():
    sft, dpo = plain_run(), finished_run("dpo", held_out=pairs(7, start=100), objective={"type": "dpo"})
    history = chat("tea", "rice")["messages"]  # which an SFT run would train on, and a DPO run would not
    rows = [
        {key: [*history, *chat(row["prompt"], row[key])["messages"]] for key in ("chosen", "rejected")}
        for row in pairs(4)
    ]
    words = ("--data", write_jsonl("pairs.jsonl", rows), "--rows", 0)
    one, other = evaluated(sft, "--against", dpo, *words), evaluated(dpo, "--against", sft, *words)
    assert one["base"] == pytest.approx(other["tuned"]) and one["tuned"] == pytest.approx(other["base"])
    assert set(one["base"]) == {"loss", "perplexity", "likelihood_accuracy"} == set(one["intervals"])
    for side, run in (("base", dpo), ("tuned", sft)):
        scores = torch.cat([answer_scores(sides(run)["tuned"], run, row["chosen"]) for row in rows])
        assert one[side]["loss"] == pytest.approx(-scores.mean().item(), rel=1e-5)
    low, high = one["intervals"]["loss"]
    assert (low + high) / 2 == pytest.approx(one["tuned"]["loss"] - one["base"]["loss"]) and low < high


def test_runs_with_other_templates_get_the_same_rows_and_one_denominator():
    rows = [chat("tea", "rice"), chat("and", "eggs"), chat("long " * 300, "cut " * 300)]
    words = ("--data", write_jsonl("rows.jsonl", rows), "data.max_length=256", "data.overlong=truncate")
    result = evaluated(plain_run(), "--against", taught_run(), *words, "--replies", "replies.jsonl")
    assert (result["base"]["exact_match"], result["tuned"]["exact_match"], result["examples"]) == (1, 0, 2)
    assert [line["base"]["text"] for line in lines("replies.jsonl")] == ["rice", "eggs"]

    tokenizer = AutoTokenizer.from_pretrained(taught_run() / "final")
    model, total = plainly_loaded(base_of(taught_run()), taught_run() / "final"), 0
    for question, answer in (row["messages"] for row in rows[:2]):
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(answer["content"] + "<|im_end|>", add_special_tokens=False))
        total -= model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :].sum()
    assert result["base"]["loss"] * result["counts"]["loss"] == pytest.approx(float(total), abs=1e-4)


def test_a_run_that_samples_has_a_loss_on_its_rows_answers():
    grpo = {"type": "grpo", "rewards": ["exact_match"]}
    edit_json(copy_of(plain_run()) / "manifest.json", lambda manifest: manifest["recipe"].update(objective=grpo))
    result = evaluated("run", "--losses", "losses.jsonl", "--rows", 0)
    assert result["tuned"]["loss"] == pytest.approx(column("run", "eval_loss")[-1]) and len(lines("losses.jsonl")) == 3


def test_with_one_token_a_row_the_interval_is_students():
    base, tuned = np.random.default_rng(0).normal(2, 1, (2, 12))
    totals = [{row: (value, 1) for row, value in enumerate(side)} for side in (base, tuned)]
    assert paired_interval(*totals) == pytest.approx(tuple(stats.ttest_rel(tuned, base).confidence_interval()))


@pytest.mark.parametrize("kind", ["losses", "shares"])
def test_noise_is_seldom_read_as_a_gain(kind):
    random, alarms = np.random.default_rng(0), 0
    for _ in range(1000):
        counts = random.integers(1, 40, 20) if kind == "losses" else np.ones(20)
        means = random.gamma(2, 1, (2, 20)) if kind == "losses" else random.random((2, 20)) < 0.8
        low, high = paired_interval(*(dict(enumerate(zip(own * counts, counts, strict=True))) for own in means))
        alarms += not low <= 0 <= high
    assert 15 < alarms < 70


def test_two_rows_that_agree_prove_nothing():
    low, high = paired_interval({0: (0, 1), 1: (0, 1)}, {0: (1, 1), 1: (1, 1)})
    assert low < 0 < high and paired_interval({0: (0, 1)}, {0: (1, 1)}) is None


def test_the_apis_results_are_indexed_as_their_json_is():
    run = api.open_run(plain_run())
    assert dict(run.manifest) == json.loads((run.path / "manifest.json").read_text())
    recipe = str(run.path / "recipe.yaml")
    for result, words in (
        (api.check(recipe), ["check"]),
        (api.estimate(recipe, gpus="1xH200"), ["plan", "--gpus=1xH200"]),
    ):
        printed = json.loads(command(*words, recipe, "--json")[1])
        assert {key: result[key] for key in printed} == printed and "absent" not in result
