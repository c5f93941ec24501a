"""No strategy and no number of ranks changes the result. Plain LoRA is in test_launchers.py."""

import json
from pathlib import Path

import pytest

from tests.support.learners import resized
from tests.support.oracle import assert_reloads_with_trained_loss
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, column, tiny_recipe
from tests.support.sharding import PREFETCHING, counting_compilations, noting_the_timeout, rebuilding_inputs

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
EMBEDDINGS = {"train_modules": ["embed_tokens", "lm_head"]}
NF4 = {"model": {"quantization": "nf4"}}
CASES = {  # a family, the recipe's sections, and the strategies that `make test` runs; `make test-slow` has the others
    "full": ("gemma3", {"adapter": {"type": "none"}, "training": {"learning_rate": 1e-4}}, ["zero1", "zero3", "fsdp"]),
    "dora": ("mistral", {"adapter": {"type": "dora"}, "training": {"max_grad_norm": 0}}, ["zero3"]),
    "experts": ("qwen3_5_moe", {"adapter": {"targets": ["attention", "mlp", "experts"]}}, ["fsdp"]),
    "nf4": ("glm4_moe_lite", NF4 | {"adapter": {"targets": ["mlp", "experts"]}}, ["zero3"]),
    "orpo": ("llama", NF4 | {"objective": {"type": "orpo"}, "adapter": EMBEDDINGS}, ["ddp", "fsdp"]),
    "dpo": ("qwen3_5_moe", {"objective": {"type": "dpo"}, "adapter": {"train_modules": ["lm_head"]}}, ["zero2"]),
}
MATRIX = [
    pytest.param(case, strategy, marks=[] if strategy in quick else [pytest.mark.slow])
    for case, (_, _, quick) in CASES.items()
    for strategy in STRATEGIES
]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    done = {}

    def run(case):
        if case not in done:
            folder = tmp_path_factory.mktemp(case)
            family, sections, _ = CASES[case]
            recipe = tiny_recipe(family, folder=folder, **sections)
            trainer("train", recipe, "execution.share_prefixes=false").ok()
            done[case] = recipe, folder / "run"
        return done[case]

    return run


@pytest.mark.parametrize(("case", "strategy"), MATRIX)
def test_two_ranks_train_as_one_does_also_on_a_step_with_one_example(one_rank, case, strategy):
    recipe, reference = one_rank(case)
    execution = [f"execution.strategy={strategy}", "execution.micro_batch_tokens=64", "execution.recompute=true"]
    if strategy == "zero3":
        execution.append(f"execution.deepspeed_config={json.dumps(PREFETCHING)}")
    trainer("train", recipe, "output.dir=run", *execution, ranks=2).ok()

    assert column("run", "examples") == [4, 4, 1] * 2
    assert set(column("run", "strategy")) == {strategy} and set(column("run", "world_size")) == {2}
    assert_same_training("run", reference)
    assert_reloads_with_trained_loss("run")


def test_the_held_out_loss_survives_fsdps_handling_of_inputs_on_a_gpu(one_rank):
    recipe, reference = one_rank("experts")
    trainer("train", recipe, "output.dir=run", "execution.strategy=fsdp", target=rebuilding_inputs).ok()

    assert_same_training("run", reference)


def test_zero3_saves_after_an_evaluation_that_has_left_weights_in_flight():
    recipe = tiny_recipe(
        adapter={"type": "none"}, training={"max_steps": 3}, execution={"deepspeed_config": PREFETCHING}
    )
    trainer("train", recipe, "output.eval_every=1", "evaluation.best=eval_loss", ranks=2).ok()

    assert_reloads_with_trained_loss("run")


def test_under_zero3_the_experts_activation_is_one_graph_for_all_layers():
    model = resized("glm4_moe_lite", "model", num_hidden_layers=11, mlp_layer_types=None)
    recipe = tiny_recipe(model={"name": model}, training={"max_steps": 1}, execution={"strategy": "zero3"})
    trainer("train", recipe, "data.eval=null", "execution.recompute=false", target=counting_compilations).ok()

    counts = json.loads(Path("compiled.json").read_text())
    assert counts["breaks"] == 0 and counts["runs"] == 10  # one for each layer with experts
    assert counts["graphs"] <= 4  # the trial's width and the model's, and which inputs need a gradient


def test_zero2_waits_for_a_slow_save_as_long_as_the_other_groups_do():
    recipe = tiny_recipe(training={"max_steps": 1}, execution={"strategy": "zero2"})
    trainer("train", recipe, "data.eval=null", target=noting_the_timeout).ok()

    assert float(Path("timeout").read_text()) == 7200
