"""`trainer plan` and `trainer bench`."""

import json
from pathlib import Path

import pytest

from tests.support.processes import trainer
from tests.support.runs import column, manifest, tiny_recipe
from trainer.errors import UnfitError
from trainer.model.loading.source import find_architecture
from trainer.plan.forecast import Load, make_plan
from trainer.plan.gpus import parse_gpus, peak_operations
from trainer.plan.memory import Footprint
from trainer.recipe.load import load_recipe
from trainer.workflows.preflight.check import inspect_model


def plan(*words):
    return json.loads(trainer("plan", *words, "--json").ok().out)


@pytest.fixture(scope="module")
def glm():
    recipe = load_recipe("zen-coder-flash")
    return inspect_model(recipe, find_architecture(recipe.model), parse_gpus("H200")[0])


def plan_for(sizes, gpus, *overrides):
    recipe, (machine, ranks) = load_recipe("zen-coder-flash", overrides), parse_gpus(gpus)
    footprint = Footprint(recipe, sizes, machine, ranks, len(machine.gpus))
    return make_plan(footprint, recipe.execution.strategy, Load(recipe.data.max_length, ""), price=None)


def test_a_plan_needs_no_network_no_data_and_no_gpu():
    made = plan("zen-coder-flash", "--gpus", "8xH200")

    assert (made["parameters"], made["strategy"], made["fits"]) == (29_943_390_976, "zero3", True)
    assert made["hours"] is None and made["micro_batch_tokens"] >= 32768
    assert made["memory_gib"]["frozen_weights"] == pytest.approx(2 * made["parameters"] / 8 / 2**30, rel=1e-3)
    assert made["peak_gib"] == pytest.approx(sum(made["memory_gib"].values()), abs=0.01)


def test_hours_and_cost_follow_from_the_arithmetic():
    made = plan("zen-coder-flash", "--gpus=8xH200", "--tokens=1e9", "--price=3.5")
    at_40_percent = 3e9 / (8 * 6400) / 3600  # three epochs, at 62 GFLOP a token

    assert made["hours"] == pytest.approx([at_40_percent, 2 * at_40_percent], rel=0.02)
    assert made["cost_usd"] == pytest.approx([8 * 3.5 * hours for hours in made["hours"]])


def test_with_data_at_hand_a_plan_is_what_the_run_then_does():
    recipe = tiny_recipe(training={"epochs": 1})
    made, said = plan(recipe), trainer("train", recipe).ok().err

    assert made["tokens"] == sum(column("run", "computed_tokens"))
    assert made["trainable_parameters"] == manifest()["trainable_parameters"]
    assert f"{made['strategy']}, fp32, cpu, micro-batches of {made['micro_batch_tokens']} tokens" in said


def test_auto_takes_the_least_communication_and_recomputation_that_fit(glm):
    roomy = plan_for(glm, "8xH200", "execution.strategy=auto", "data.max_length=2048")
    tight = plan_for(glm, "8xH200", "execution.strategy=auto")
    sharded = plan_for(glm, "8xL40S", "execution.strategy=auto")

    assert (roomy.strategy, roomy.recomputed_layers) == ("ddp", 0)
    assert tight.strategy == "ddp" and 0 < tight.recomputed_layers < 47 and tight.keeps_attention
    assert 0 <= tight.usable_gib - tight.peak_gib < glm.kept_bytes * 32768 / 2**30  # no room to keep one layer more
    assert sharded.strategy == "zero3" and sharded.fits


def test_glm_takes_200_000_tokens_on_one_h200_with_little_more_arithmetic():
    words = ["zen-coder-flash", "execution.strategy=auto", "data.max_length=200000", "--gpus=H200"]
    made = plan(*words, "--host-memory=186")

    assert made["fits"] and made["offloads"] and made["keeps_attention"] and made["arithmetic"] <= 1.1
    assert made["host_gib"] == pytest.approx(47 * (2048 + 5120) * 2 * 200_000 / 2**30, abs=0.01)


def test_with_less_host_memory_attention_is_run_again_and_with_none_more_is_asked_for(glm):
    def with_host_memory(gib):
        recipe = load_recipe("zen-coder-flash", ["execution.strategy=ddp", "data.max_length=262144"])
        machine = parse_gpus("H200")[0].model_copy(update={"memory": gib * 2**30})
        return make_plan(Footprint(recipe, glm, machine, 1, 1), "ddp", Load(262144, ""), price=None)

    little, none = with_host_memory(64), with_host_memory(16)

    assert little.fits and little.offloads and not little.keeps_attention and little.arithmetic > 1.3
    assert not none.fits and "--host-memory 64" in none.changes


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("recompute=0", (0, False, False, None)),
        ("recompute=1", (47, False, False, None)),
        ("recompute=5", (5, True, False, None)),
        ("offload=true", (47, True, True, None)),
        ("recompute=5 offload=true tile_tokens=512", (5, True, True, 512)),
    ],
)
def test_recomputation_offloading_and_tiles_are_as_the_recipe_says(glm, words, wanted):
    made = plan_for(glm, "8xH200", "data.max_length=2048", *(f"execution.{word}" for word in words.split()))

    assert (made.recomputed_layers, made.keeps_attention, made.offloads, made.tile_tokens) == wanted


def test_a_setting_that_cannot_be_followed_is_refused(glm):
    with pytest.raises(UnfitError, match="recompute is 48, and the model has 47 layers"):
        plan_for(glm, "8xH200", "execution.recompute=48")
    with pytest.raises(UnfitError, match="only recomputed layers are offloaded"):
        plan_for(glm, "8xH200", "execution.recompute=false", "execution.offload=true")


def test_any_card_can_be_given_by_its_memory_and_its_peak(glm):
    machine, ranks = parse_gpus("4 x 47.5 GiB, 362 TFLOP/s")

    assert (ranks, machine.gpu_memory, peak_operations(machine.gpus[0])) == (4, 47.5 * 2**30, 362e12)
    assert plan_for(glm, "8x139.8GiB,989TFLOPS").peak_gib == plan_for(glm, "8xH200").peak_gib


def test_the_plan_and_the_loop_count_the_same_operations():
    recipe = tiny_recipe(objective={"type": "dpo"}, training={"epochs": 1})
    words = [recipe, "model.dtype=bf16", "execution.micro_batch_tokens=512"]
    made = plan(*words, "--gpus=8GiB,1TFLOPS")
    trainer("train", *words).ok()

    assert made["hours"][0] * 3600 * 0.4 * 1e12 == pytest.approx(sum(column("run", "operations")))


def test_each_change_that_is_offered_makes_it_fit(glm):
    made = plan_for(glm, "1xL40S")

    assert not made.fits and {change.split("=")[0].split()[0] for change in made.changes} >= {
        "model.quantization",
        "--gpus",
    }
    for change in made.changes:
        words = change.split()
        assert (plan_for(glm, words[1]) if words[0] == "--gpus" else plan_for(glm, "1xL40S", *words)).fits, change


def test_gpus_are_named_as_people_and_the_driver_write_them():
    assert [parse_gpus(text)[1] for text in ("8xH200", "h100", "16 × A100", "2xRTX 4090", "1xl40s")] == [8, 1, 16, 2, 1]
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA GeForce RTX 4090",
        "Tesla T4",
    ]
    blackwell = ["B200", "B300 SXM6 AC", "GeForce RTX 5090", "RTX PRO 6000 Blackwell Server Edition"]
    assert [peak_operations(f"NVIDIA {name}") for name in blackwell] == [2250e12, 2250e12, 210e12, 504e12]
    assert [parse_gpus(text)[0].gpus for text in ("RTX PRO 6000", "5090")] == [["RTX-PRO-6000"], ["RTX5090"]]
    assert [peak_operations(name) for name in names] == [989e12, 756e12, 312e12, 165e12, None]
    for text in ("8xB9", "0xH200", "", "0GiB,5TFLOPS"):
        with pytest.raises(UnfitError, match="like 8xH200"):
            parse_gpus(text)


@pytest.mark.parametrize(
    "words",
    [
        ["quickstart", "--layers=1"],
        ["zen-coder-flash-qlora", "model.name=miniature:glm4_moe_lite", "--layers=2"],
        ["llama3-orpo", "model.name=miniature:llama"],
    ],
    ids=lambda words: words[0],
)
def test_bench_runs_offline_and_leaves_nothing_behind(words):
    Path("tmp").mkdir()
    arguments = [*words, "data.max_length=64", "--steps=1", "--rows=2", "--peak-tflops=2", "--json"]
    found = json.loads(trainer("bench", *arguments, env={"TMPDIR": str(Path("tmp").absolute())}).ok().out)

    assert found["tokens_per_step"] == (256 if words[0] == "llama3-orpo" else 128)
    assert found["tokens_per_second"] == pytest.approx(found["tokens_per_step"] / found["seconds_per_step"])
    assert found["mfu"] == pytest.approx(found["teraflops_per_rank"] / 2) and found["peak_gib"] > 0
    assert not list(Path().glob("*/trainer-bench-*")) and not Path("runs").exists()
    if words[0] == "quickstart":  # SmolLM2's embeddings, one of its layers, and the last norm
        assert found["parameters"] == 49152 * 576 + (134_515_008 - 49152 * 576 - 576) // 30 + 576
