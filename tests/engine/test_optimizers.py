"""Optimizers and schedules against the libraries' own, and their checkpoints on other ranks."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers

import trainer as api
from tests.run.test_resume import stop_in
from tests.support.learners import CPU, learner_for
from tests.support.oracle import assert_reloads_with_trained_loss
from tests.support.processes import trainer
from tests.support.runs import assert_same_adapter, assert_same_training, checkpoints, column, manifest, tiny_recipe
from trainer.batching.schedule import Schedule
from trainer.engine.optim.learning_rate import learning_rate_factor
from trainer.engine.strategies.ddp import Ddp
from trainer.engine.watchdog import Watchdog
from trainer.errors import AgreedError
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Training

ADAM = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-5}


def library_optimizer(name, matrices):
    import bitsandbytes

    if name == "muon":
        return torch.optim.Muon(matrices, lr=1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    if name == "adamw_8bit":
        return bitsandbytes.optim.AdamW8bit(matrices, weight_decay=0.1, min_8bit_size=0, **ADAM)
    return torch.optim.AdamW(matrices, weight_decay=0.1, **ADAM)


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit", "muon"])
def test_updates_are_the_librarys_own_with_adamw_for_embeddings_and_norms(name):
    learner = learner_for("miniature:llama", type="none", layers=[0], train_modules=["lm_head"])
    training = Training(optimizer=name, betas=[0.8, 0.95], epsilon=1e-5, weight_decay=0.1, max_grad_norm=0)
    job, world = SimpleNamespace(recipe=SimpleNamespace(training=training)), SimpleNamespace(device=CPU, size=1, rank=0)
    strategy, ours = Ddp(learner, job, world), learner.trainable_parameters()
    twins = {key: parameter.detach().clone() for key, parameter in ours.items()}
    theirs = [
        library_optimizer(name, [twins[key] for key in twins if "_proj" in key]),
        torch.optim.AdamW([twins["lm_head.weight"]], weight_decay=0.1, **ADAM),
        torch.optim.AdamW([twins[key] for key in twins if "norm" in key], weight_decay=0.0, **ADAM),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for key, twin in twins.items():
            twin.grad = 1e-4 * torch.randn(twin.shape, generator=generator)
            ours[key].grad.copy_(twin.grad)
        strategy.update(1e-2)
        for optimizer in theirs:
            optimizer.step()
    for key, twin in twins.items():
        torch.testing.assert_close(ours[key].detach(), twin, atol=1e-6, rtol=0)


def test_muon_orthogonalizes_each_expert_apart():
    from trainer.engine.optim.optimizers import Muon

    rule, gradient = Muon(Training(), CPU), torch.randn(2, 8, 4) * torch.tensor([1.0, 1e-3])[:, None, None]
    rule.update(stack := torch.zeros(2, 8, 4), gradient, rule.new_state(stack.shape), 0.1, 1)
    for together, own in zip(stack, gradient, strict=True):
        rule.update(alone := torch.zeros(8, 4), own, rule.new_state(alone.shape), 0.1, 1)
        assert alone.any() and together.equal(alone)


def rates(steps=20, **training):
    factor = learning_rate_factor(Training(learning_rate=1.0, **training), Schedule(100, 1, steps, None))
    return [factor(taken) for taken in range(steps)]


def test_the_rate_warms_up_stays_and_decays_to_its_minimum():
    wsd = {"schedule": "wsd", "warmup": 2, "decay": 0.2, "min_learning_rate": 0.2}
    assert rates(**wsd, decay_shape="linear") == pytest.approx([0, 0.5] + [1] * 15 + [0.8, 0.6, 0.4])
    assert rates(**wsd)[17] == pytest.approx(0.2 + 0.4 * (1 + math.cos(math.pi / 4)))
    assert rates(**wsd, decay_shape="1-sqrt")[17] == pytest.approx(0.6)
    assert rates(4, schedule="wsd", warmup=2, decay=100, decay_shape="linear") == [0, 0.5, 1, 0.5]
    assert "cut to those" in Schedule(100, 1, 4, None).decay_warning(Training(schedule="wsd", warmup=2, decay=100))
    unused = torch.optim.SGD([torch.zeros(1)])
    theirs = transformers.get_scheduler("cosine_with_min_lr", unused, 3, 20, {"min_lr_rate": 0.1}).lr_lambdas[0]
    assert rates(warmup=3, min_learning_rate=0.1) == pytest.approx([theirs(taken) for taken in range(20)])


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "muon"])
def test_zero_is_refused_and_never_chosen(optimizer):
    own = {"training.optimizer": optimizer}
    for execution in ({"strategy": "zero2"}, {"deepspeed_config": {"zero_optimization": {"stage": 3}}}):
        with pytest.raises(api.TrainerError, match=r"flat slices.*\nSet execution.strategy to auto, ddp or fsdp"):
            api.check(tiny_recipe(execution=execution), own)


def test_the_plan_counts_each_optimizers_state_and_shards_it_with_fsdp():
    from trainer.plan.choose import choose_execution
    from trainer.plan.gpus import parse_gpus
    from trainer.plan.memory import Footprint
    from trainer.workflows.preflight.check import find_model, inspect_model

    recipe, (machine, _) = load_recipe(tiny_recipe(adapter={"type": "none"})), parse_gpus("8xH100")
    sizes = inspect_model(recipe, find_model(recipe.model), machine)
    weights = learner_for("miniature:llama", type="none").trainable_parameters()
    matrices = sum(weight.numel() for name, weight in weights.items() if "_proj" in name)
    for name, each, sharded in (("adamw", 8, "zero"), ("adamw_8bit", 2 + 8 / 256, "fsdp"), ("muon", 4, "fsdp")):
        footprint = Footprint(recipe.changed("training", optimizer=name), sizes, machine, 8, 8)
        assert footprint.state("ddp")["optimizer"] == each * matrices + 8 * (sizes.trainable - matrices)
        large = sizes.model_copy(update={"trainable": 9 * 10**9, "trained_in_matrices": 8 * 10**9})
        assert choose_execution(Footprint(footprint.recipe, large, machine, 8, 8), "auto", 64).strategy.startswith(
            sharded
        )


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw_8bit", 1e-3), ("muon", 3e-3)])
@pytest.mark.parametrize(("family", "adapter"), [("llama", {}), ("glm4_moe_lite", {"type": "none"})])
def test_a_checkpoint_resumes_on_other_ranks(optimizer, tolerance, family, adapter):
    recipe = tiny_recipe(family, adapter=adapter, training={"optimizer": optimizer})
    trainer("train", recipe, "output.dir=unbroken").ok()
    stop_in(2, "train", recipe, "execution.strategy=fsdp", ranks=2)
    stop_in(4, "train", recipe)
    trainer("train", recipe, "execution.strategy=fsdp", ranks=3).ok()
    assert column("run", "world_size") == [2, 2, 1, 1, 3, 3]
    assert_same_training("run", "unbroken", tolerance)
    assert_reloads_with_trained_loss("run")
    if not adapter:
        stop_in(4, "train", recipe, "output.dir=same")
        trainer("train", recipe, "output.dir=same").ok()
        assert_same_adapter("same", "unbroken")


def test_only_steps_in_a_row_above_the_limit_count():
    watchdog = Watchdog(Training(max_loss=5), [6, 6, 4, 6])
    watchdog.check(5, 6)
    with pytest.raises(AgreedError, match=r"Step 6: the loss is 7, and has been above training.max_loss=5 for 3 step"):
        watchdog.check(6, 7)


@pytest.mark.slow
def test_a_runaway_loss_ends_the_run_at_the_same_step_after_a_resume():
    recipe = tiny_recipe(training={"max_loss": 1, "max_loss_patience": 4}, output={"save_every": 2})
    for ranks in (1, 2):
        stopped = trainer("train", recipe, ranks=ranks)
        assert stopped.code == 1 and "Step 4: the loss is" in stopped.err
        assert checkpoints() == ["step-2"] and manifest()["status"] == "failed"
    trainer("train", recipe, "training.max_loss=20").ok()
    assert [start["step"] for start in manifest()["starts"]] == [0, 2, 2]


def test_a_batch_in_tokens_gives_way_to_a_later_size_in_examples():
    recipe = tiny_recipe(training={"batch_tokens_per_rank": 100})
    assert load_recipe(recipe, ["training.batch_size=2"]).training.batch_tokens_per_rank is None
    assert load_recipe(recipe, ["training.batch_tokens=50"]).training.batch_tokens_per_rank is None
    with pytest.raises(api.TrainerError, match="each give the batch size"):
        load_recipe(recipe, ["training.batch_tokens=50", "training.batch_size_per_rank=2"])


@pytest.mark.slow
def test_a_batch_in_tokens_is_settled_by_the_first_start():
    rows = [{"input_ids": list(range(10, 10 + length))} for length in [10, 30] * 6]
    recipe = tiny_recipe(rows=rows, training={"batch_tokens_per_rank": 31, "epochs": 1})
    stop_in(2, "train", recipe, ranks=2)
    stop_in(3, "train", recipe)
    trainer("train", "run/recipe.yaml").ok()
    assert column("run", "examples") == [3] * 4 and manifest()["recipe"]["training"]["batch_tokens"] == 62
    assert "training.batch_tokens: 62 -> 80" in trainer("train", recipe, "training.batch_tokens=80").err
