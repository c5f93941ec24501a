"""A teacher is checked before any weight is read, and counted in the plan, as a reference's copy is."""

import json
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.learners import resized
from tests.support.runs import tiny_recipe
from trainer.cluster.kubernetes.payload import pack
from trainer.errors import UnfitError
from trainer.recipe.load import load_recipe

TAUGHT = ["objective.type=distill", "objective.on_policy=false"]


def planned(*words):
    code, out, err = command("plan", *words, "--tokens=1e8", "--json")
    assert code == 0, err
    return json.loads(out)


def test_the_plan_counts_a_teachers_weights_and_time_and_shards_them_with_the_students():
    words = ["llama3-orpo", "objective={type: sft}", "model.quantization=none", "--gpus=8xH200"]
    alone = planned(*words, "execution.strategy=ddp")
    words[1] = "objective={type: distill, on_policy: false, teacher: zai-org/GLM-4.7-Flash}"
    whole, sharded = (planned(*words, f"execution.strategy={name}") for name in ("ddp", "fsdp"))

    assert "teacher_weights" not in alone["memory_gib"]
    assert whole["memory_gib"]["teacher_weights"] == pytest.approx(2 * 29.9e9 / 2**30, rel=0.01)
    assert sharded["memory_gib"]["teacher_weights"] == pytest.approx(whole["memory_gib"]["teacher_weights"] / 8, 1e-3)
    assert 1.1 < whole["hours"][0] / alone["hours"][0] < 1.5


@pytest.mark.parametrize("name", ["dpo", "kto", "simpo", "distill, teacher: any"])
def test_full_weights_default_to_a_low_rate(name):
    Path("bare.yaml").write_text(f"{{model: {{name: m}}, data: {{train: t}}, objective: {{type: {name}}}}}")

    assert load_recipe("bare.yaml").training.learning_rate == 2e-4
    assert load_recipe("bare.yaml", ["adapter.type=none"]).training.learning_rate == 1e-6


def test_with_full_weights_kto_holds_a_copy_and_dpo_does_not():
    words = [tiny_recipe(), "adapter.type=none", "--gpus=1xH100"]

    assert "reference_weights" in planned(*words, "objective.type=kto")["memory_gib"]
    assert "reference_weights" not in planned(*words, "objective.type=dpo")["memory_gib"]


@pytest.mark.parametrize(
    ("family", "sizes", "code", "message"),
    [
        ("mistral", {}, 2, "has another vocabulary than"),
        ("llama", {"vocab_size": 1000}, 0, "the last 24 rows of the student's head are padding"),
        ("llama", {"vocab_size": 1088}, 0, "the last 64 rows of its head are padding"),
    ],
)
def test_a_teachers_vocabulary_is_checked_without_its_weights(family, sizes, code, message):
    teacher = resized(family, "teacher", weights=False, **sizes)
    Path(teacher, "model.safetensors").write_text("not weights")
    found, _, err = command("check", tiny_recipe(), *TAUGHT, f"objective.teacher={teacher}")

    assert found == code and message in err


def test_a_missing_teacher_is_named_by_its_own_key():
    code, _, err = command("check", tiny_recipe(), *TAUGHT, "objective.teacher=./no/such/folder")

    assert code == 2 and 'objective.teacher: "./no/such/folder"' in err and "model.name" not in err


def test_a_pod_must_be_able_to_see_the_teacher():
    Path("here").mkdir()
    with pytest.raises(UnfitError, match=r'objective\.teacher: "here" is a path on this machine'):
        pack("quickstart", [*TAUGHT, "objective.teacher=here"], smoke=False)

    on_volume = pack("quickstart", [*TAUGHT, "objective.teacher=/workspace/big"], smoke=False).on_volume
    assert on_volume == [("objective.teacher", "/workspace/big")]
