"""`training.resume_from` goes on from another run's checkpoint, with a change."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import command
from tests.support.processes import trainer
from tests.support.runs import (
    assert_same_adapter,
    assert_same_training,
    chats,
    column,
    manifest,
    pairs,
    tiny_recipe,
    write_jsonl,
)
from trainer.batching.schedule import Schedule
from trainer.cluster.kubernetes.payload import pack
from trainer.engine.optim.learning_rate import learning_rate_factor
from trainer.recipe.schema import Recipe, ResumePoint

HERE = Path(__file__).parent
STEADY = {"schedule": "constant", "warmup": 2}
ON = ["training.resume_from=first", "output.dir=second"]


def recipe_of(**training):
    values = {"name": "r", "model": {"name": "m"}, "data": {"train": "t"}, "output": {"dir": "run"}}
    return Recipe.model_validate(values | {"training": training})


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 9), st.integers(1, 6)), min_size=1, max_size=3))
def test_whatever_the_batch_sizes_each_epoch_has_every_example_once(examples, stages):
    point, taken = None, []
    for number, (batch_size, steps) in enumerate(stages, 1):
        schedule = Schedule.of(recipe_of(batch_size=batch_size, epochs=20, resumed_at=point), examples)
        last = schedule.steps if number == len(stages) else schedule.origin.step + steps
        taken += [at for step in range(schedule.origin.step + 1, last + 1) for at in schedule.positions(step)]
        epoch, example = schedule.place_after(last)
        point = ResumePoint(step=last, epoch=epoch, example=example, learning_rate=0)

    whole = Schedule.of(recipe_of(batch_size=examples, epochs=20), examples)
    assert taken == [at for step in range(1, 21) for at in whole.positions(step)]


@pytest.mark.parametrize(
    ("last", "expected"), [(0.0, [0.1, 0.2, 0.3, 0.4, 0.4]), (0.4, [0.4] * 5), (0.8, [0.4] * 5)], ids=str
)
def test_only_a_rate_that_would_jump_upwards_is_warmed_up_to(last, expected):
    point = ResumePoint(step=10, epoch=0, example=0, learning_rate=last)
    recipe = recipe_of(max_steps=30, learning_rate=0.4, schedule="constant", warmup=3, resumed_at=point)
    factor = learning_rate_factor(recipe.training, Schedule.of(recipe, 100))
    assert [0.4 * factor(taken) for taken in range(10, 15)] == pytest.approx(expected)


def test_the_refusals_command_ends_with_the_bits_of_an_unbroken_run_and_replays_without_its_parent():
    recipe = tiny_recipe(adapter={"dropout": 0.1}, training=STEADY, output={"eval_every": 2})
    trainer("train", recipe, "training.max_steps=5", "output.dir=unbroken").ok()
    trainer("train", recipe, "training.max_steps=2", "output.dir=first").ok()
    refused = trainer("train", recipe, "training.max_steps=5", "output.dir=first")
    [offered] = [shlex.split(line) for line in refused.err.splitlines() if "resume_from" in line]
    before = contents("first")
    trainer(*offered[1:]).ok()

    assert refused.code == 2 and contents("first") == before
    assert_same_adapter("first-2", "unbroken")
    [parent] = manifest("first-2")["lineage"]
    assert (parent["step"], parent["changes"]) == (2, ["training.max_steps: 2 -> 5"])
    shutil.rmtree("first")
    assert "match exactly, in all 5 steps" in trainer("replay", "first-2", "--output", "again").ok().err


@pytest.fixture
def earlier_release():
    shutil.copytree(HERE / "release-0.1", ".", dirs_exist_ok=True)
    shutil.copytree(HERE / "format-1" / "model", "model")


@pytest.mark.usefixtures("earlier_release")
def test_a_run_of_an_earlier_release_goes_on_with_its_own_defaults():
    trainer("train", "sft.yaml", "training.resume_from=sft", "output.dir=longer", "training.epochs=3").ok()
    unbroken = [json.loads(line) for line in Path("sft-unbroken-metrics.jsonl").read_text().splitlines()]
    losses = column("longer", "loss")
    assert len(losses) == 9 and losses[:6] == pytest.approx([line["loss"] for line in unbroken if "loss" in line], 1e-4)


@pytest.mark.usefixtures("earlier_release")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapter.rank=4", "adapter.rank: 2 -> 4"),
        ("training.optimizer=muon", "training.optimizer: adamw -> muon"),
        ("training.seed=1", "training.seed: 42 -> 1"),
        ("training.max_steps=2", "as with training.max_steps=4"),
        ("training.resume_from=sft/checkpoints/step-1", "has no checkpoint of step 1. It has 2"),
        ("training.resume_from=model", "is not a run"),
    ],
)
def test_what_cannot_carry_over_is_refused_by_name(override, message):
    code, _, err = command("check", "sft.yaml", "training.resume_from=sft", "output.dir=next", override)
    assert code == 2 and message in err


OBJECTIVES = {
    "full": {"adapter": {"type": "none", "rank": 16}},
    "dpo": {"objective": {"type": "dpo"}},
    "dpo-full": {"objective": {"type": "dpo"}, "adapter": {"type": "none"}},
    "orpo": {"objective": {"type": "orpo"}},
    "simpo": {"objective": {"type": "simpo"}, "rows": pairs(9), "held_out": pairs(3, 100)},
    "kto": {"objective": {"type": "kto"}, "rows": pairs(9), "held_out": pairs(3, 100)},
    "grpo": {
        "objective": {"type": "grpo", "rewards": ["trainer.rewards.noise:noise"], "beta": 0.1, "max_new_tokens": 4}
    },
    "distill": {"objective": {"type": "distill", "teacher": "miniature:llama/smollm2", "max_new_tokens": 4}},
    "quiet_star": {"objective": {"type": "quiet_star"}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_goes_on_as_an_unbroken_run_does(name):
    recipe = tiny_recipe(**OBJECTIVES[name], training=STEADY, output={"eval_every": 4})
    trainer("train", recipe, "training.max_steps=6", "output.dir=unbroken").ok()
    trainer("train", recipe, "training.max_steps=4", "output.dir=first").ok()
    trainer("train", recipe, "training.max_steps=6", *ON).ok()

    assert_same_training("second", "unbroken", tolerance=0)
    for path in Path("unbroken/final").glob("*.safetensors"):
        assert path.read_bytes() == Path("second/final", path.name).read_bytes()


@pytest.mark.slow
def test_it_goes_on_under_other_ranks_and_another_strategy():
    recipe = tiny_recipe(training=STEADY, output={"eval_every": 2})
    trainer("train", recipe, "output.dir=unbroken").ok()
    trainer("train", recipe, "training.max_steps=2", "output.dir=first", "execution.strategy=zero3", ranks=2).ok()
    trainer("train", recipe, *ON, "execution.strategy=fsdp", ranks=2).ok()
    assert_same_training("second", "unbroken")


@pytest.mark.slow
def test_new_data_starts_at_its_beginning_and_dpos_reference_stays_the_first_adapter():
    trainer("train", tiny_recipe(), "output.dir=sft").ok()
    words = ["train", tiny_recipe(objective={"type": "dpo"}, training={"epochs": 1})]
    trainer(*words, "output.dir=first", "adapter.start_from=sft").ok()
    shutil.rmtree("sft")
    assert "match exactly" in trainer("replay", "first", "--output", "again").ok().err

    more = [*words, *ON, f"data.train={write_jsonl('more.jsonl', pairs(5, 50))}", "training.batch_size=2"]
    trainer(*more).ok()
    assert column("second", "examples") == [4, 4, 1, 2, 2, 1]
    assert Path("second/start.safetensors").read_bytes() == Path("first/start.safetensors").read_bytes()
    shutil.rmtree("first")
    assert "already finished" in trainer(*more).ok().err


@pytest.mark.slow
def test_a_damaged_first_checkpoint_is_taken_again_and_never_replaced_by_a_fresh_start():
    recipe = tiny_recipe(rows=chats(9), training=STEADY, output={"eval_every": 2})
    trainer("train", recipe, "training.max_steps=2", "output.dir=first").ok()
    trainer("train", recipe, *ON).ok()
    shutil.copytree("second", "unbroken")
    for folder in ("final", "checkpoints/step-6"):
        shutil.rmtree(Path("second", folder))
    Path("second/checkpoints/step-2/state.json").unlink()

    assert trainer("train", recipe, *ON).code == 200
    trainer("train", recipe, *ON).ok()
    assert_same_adapter("second", "unbroken")


def test_a_pod_needs_the_parent_on_its_volume_or_in_a_bucket():
    assert pack("quickstart", ["training.resume_from=runs/first"], smoke=False).on_volume == [
        ("training.resume_from", "runs/first")
    ]
    in_bucket = pack("quickstart", ["training.resume_from=s3://team/first"], smoke=False)
    assert not in_bucket.on_volume and "AWS_ACCESS_KEY_ID" in in_bucket.variables
