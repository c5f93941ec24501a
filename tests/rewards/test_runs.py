import json
import logging
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer as api
from tests.support.processes import Process, trainer
from tests.support.rewarded import rewarded_recipe, write_functions
from tests.support.runs import assert_same_adapter, checkpoints, column, manifest, metrics, steps


@pytest.mark.parametrize(
    ("reward", "more", "message"),
    [
        ("mine.py:raises", {}, r"(?s)mine.py:\d+, in raises: ValueError.*The row is \S*train.jsonl:1\."),
        ("mine.py:needs", {}, "missing a required argument: 'solution'.* n, prompt"),
        ("mine.py:od", {}, 'Did you mean "odd"'),
        ("exact_match", {"rows": [{"prompt": "a", "truth": 1}], "held_out": [{"prompt": "b"}]}, "no answer.*truth"),
        ("tool_name_correct", {}, "judges none of 12 prompts"),
        ("length", {"evaluation": {"best": "eval_loss"}}, "It has eval_reward, eval_reward/length"),
    ],
)
def test_check_refuses_a_faulty_reward(reward, more, message):
    with pytest.raises(api.UnfitError, match=message):
        api.check(rewarded_recipe(reward, **more))


def test_check_says_what_the_answers_get_and_takes_a_function_itself(caplog, monkeypatch):
    recipe = rewarded_recipe("length")
    monkeypatch.syspath_prepend(".")
    from mine import first_letter

    with caplog.at_level(logging.INFO, "trainer"):
        api.check(recipe, {"objective.rewards": [{"name": "exact_match", "weight": 2}, "valid_json"]})
        api.check(recipe, {"objective.rewards": [first_letter]})
    assert "their answers get 2 and a made-up reply gets 0" in caplog.text
    assert "an empty reply" in caplog.text and "in first_letter: IndexError" in caplog.text
    with pytest.raises(api.UnfitError, match="Define it at the top level"):
        api.check(recipe, {"objective.rewards": [lambda completions: completions]})


@pytest.mark.slow
def test_rewards_reach_the_display_the_trackers_the_report_the_card_and_eval():
    rewards = [{"name": "mine.py:odd", "weight": 2}, {"name": "length", "label": "brief"}]
    recipe = rewarded_recipe(
        *rewards,
        evaluation={"best": "eval_reward", "metrics": ["rouge_l"]},
        output={"eval_every": 1, "log_every": 1, "trackers": ["tensorboard"]},
    )
    shown = trainer("train", recipe).ok().err
    for line in steps():
        assert line["reward"] == pytest.approx(2 * line["reward/odd"] + line["reward/brief"])
        assert line["reward_std"] > 0 and line["entropy"] > 0 and line["logged/first"] > 0
        assert f"reward {line['reward']:.3f} ± {line['reward_std']:.3f}" in shown
        assert repr(line["samples"][0]["reply"]) in shown
    held_out = column("run", "eval_reward")
    best = held_out.index(max(held_out[1:]), 1)
    assert len(held_out) == 4 and not column("run", "eval_loss") and manifest("run/final")["steps"] == best
    assert f"Held-out reward: {held_out[0]:.4f} before, {held_out[best]:.4f} after" in shown

    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(column("run", "reward"))
    assert {"train/samples", "eval/samples"} <= set(events.Tags()["tensors"])
    page, card = Path("run/report.html").read_text(), Path("run/final/README.md").read_text()
    assert all(title in page for title in (">Reward<", "held out", "Reward: brief", "Entropy", "worst of a group"))
    assert "&lt;img src=x&gt;" in page and "<img" not in page
    assert f"| reward | {held_out[0]:.4f} | {held_out[best]:.4f} |" in card and "| entropy |" in card
    assert "mine.py" not in card

    figures = json.loads(trainer("eval", "run", "--json").ok().out)
    for name in ("reward", "reward/odd", "rouge_l", "reply_tokens"):
        values = column("run", f"eval_{name}")
        assert [figures["base"][name], figures["tuned"][name]] == pytest.approx([values[0], values[best]])

    Path("mine.py").rename("moved.py")
    assert "add objective.rewards=" in trainer("eval", "run").err
    moved = "objective.rewards=" + json.dumps([rewards[0] | {"name": "moved.py:odd"}, rewards[1]])
    assert f"{held_out[best]:.4f}" in trainer("eval", "run", moved, "--data", "eval.jsonl").ok().out
    assert "already finished" in trainer("train", recipe, moved).ok().err
    Path("moved.py").write_text(Path("moved.py").read_text().replace("% 2", "% 5"))
    assert "code has changed" in trainer("train", recipe, moved).err


@pytest.mark.slow
def test_a_reward_that_fails_on_any_rank_names_its_row_and_the_mended_run_is_the_unbroken_one():
    recipe = rewarded_recipe("mine.py:fragile", execution={"strategy": "fsdp", "timeout_seconds": 10})
    trainer("train", recipe, "output.dir=unbroken", ranks=2).ok()
    for fault, words in [("1 / 0", "ZeroDivisionError"), ("float('nan')", "nan"), ("time.sleep(999)", "in 10 s")]:
        write_functions(fault)
        failed = trainer("train", recipe, ranks=2)
        assert failed.code == 1 and words in failed.err and "train.jsonl:10." in failed.err, failed.err
        assert checkpoints() == ["step-2"] and "Traceback" not in failed.err
    write_functions()
    trainer("train", recipe, ranks=2).ok()
    assert_same_adapter("run", "unbroken")


@pytest.mark.slow
def test_a_signal_does_not_wait_for_a_reward():
    recipe = rewarded_recipe("mine.py:fragile")
    write_functions("open('waiting', 'w') and time.sleep(999)")
    run = Process("train", recipe)
    run.wait_until(Path("waiting").exists)
    run.signal(signal.SIGTERM)
    assert run.wait(60).code == 143 and checkpoints() == ["step-2"]


@pytest.mark.slow
def test_a_run_without_spread_is_warned_of_and_is_no_success():
    done = trainer("train", rewarded_recipe("mine.py:constant", training={"max_steps": 11, "batch_size": 1}))
    assert done.err.count("for 10 steps no group's replies have differed") == 1
    assert done.code == 1 and "ever differed in reward" in done.err and metrics()[1]["no_spread"] == 1
