"""Whole GRPO runs: the same replies and losses on any layout, and the same bits after a kill."""

import json
from pathlib import Path

import pytest

from tests.support.processes import Process, trainer
from tests.support.runs import assert_same_adapter, column, phrase, steps, tiny_recipe

pytestmark = pytest.mark.slow

REWARD = """
import json

def judged(completion_ids, level, prompts, **_):
    with open(__file__ + ".log", "a") as file:
        file.write(json.dumps([prompts[0], completion_ids]) + "\\n")
    return [level * (sum(ids) % 7) for ids, level in zip(completion_ids, level)]
"""
# A level of 0 leaves a group without spread. In the order of the file, step 2 has one group to train, and step 3 none.
ROWS = [{"prompt": phrase(n, 3 + n * 7 % 20), "level": level} for n, level in enumerate([1, 2, 1, 0, 1, 0, 0, 0, 0, 1])]


def grpo_recipe(folder, **sections):
    (folder / "reward.py").write_text(REWARD)
    objective = {"type": "grpo", "rewards": f"{folder}/reward.py:judged", "samples": 3, "max_new_tokens": 6}
    training, data = {"batch_size": 3, "max_steps": 4}, {"shuffle": False}
    return tiny_recipe(
        rows=ROWS, held_out=ROWS[:2], folder=folder, objective=objective, training=training, data=data, **sections
    )


def replies_judged(folder):
    """Take the set of groups that the reward function has seen."""
    path = folder / "reward.py.log"
    groups = set(path.read_text().splitlines())
    path.unlink()
    return groups


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    made = {}

    def run(*words):
        if words not in made:
            folder = tmp_path_factory.mktemp("grpo")
            recipe = grpo_recipe(folder)
            trainer("train", recipe, *words).ok()
            made[words] = recipe, folder, replies_judged(folder)
        return made[words]

    return run


def test_a_step_computes_each_prompt_once_and_only_groups_with_spread(on_one_rank):
    recipe, folder, _ = on_one_rank()
    lines, shown = steps(folder / "run"), trainer("preview", recipe, "--json").ok().out.splitlines()
    prompt = len(json.loads(shown[4])["input_ids"])

    assert [line["examples"] for line in lines] == [3, 3, 3, 1] and lines[0]["target_tokens"] == 3 * 3 * 6
    assert lines[1]["computed_tokens"] == prompt + 3 * 6 and lines[2]["computed_tokens"] == lines[2]["grad_norm"] == 0
    assert all(line["reward"] == line["reward/judged"] and 6 < line["entropy"] < 6.94 for line in lines)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        *((strategy, ()) for strategy in ("ddp", "zero1", "zero2", "zero3_offload", "fsdp")),
        pytest.param("zero3", (), marks=pytest.mark.ci),
        *((strategy, ("adapter.type=none", "objective.beta=0.1")) for strategy in ("zero3", "fsdp")),
        *((strategy, ("model.quantization=nf4", "objective.beta=0.1")) for strategy in ("zero3", "fsdp")),
    ],
    ids=str,
)
def test_two_ranks_sample_the_same_replies_and_have_the_same_losses(on_one_rank, strategy, words):
    recipe, folder, replies = on_one_rank(*words)
    trainer("train", recipe, *words, f"execution.strategy={strategy}", "output.dir=run", ranks=2).ok()

    assert replies_judged(folder) == replies and set(column("run", "strategy")) == {strategy}
    assert column("run", "loss") == pytest.approx(column(folder / "run", "loss"), rel=1e-3, abs=1e-6)
    for key in ("grad_norm", "entropy", "reward", "eval_reward"):
        assert column("run", key) == pytest.approx(column(folder / "run", key), rel=1e-4), key


def test_a_run_that_is_killed_ends_with_the_same_bits(tmp_path):
    recipe, longer = grpo_recipe(tmp_path), ["training.max_steps=12", "output.save_every=2", "adapter.dropout=0.1"]
    trainer("train", recipe, *longer, "output.dir=unbroken").ok()
    process = Process("train", recipe, *longer)
    process.wait_until(lambda: len(steps()) >= 5)
    process.kill()

    assert not Path("run/final").exists() and "Resuming" in trainer("train", recipe, *longer).ok().err
    assert_same_adapter("run", "unbroken")
    assert column("run", "entropy") == column("unbroken", "entropy")
