"""A step whose micro-batches read their prefixes from the cache equals plain transformers, one example at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.architectures import real_config
from tests.support.learners import (
    CPU,
    assert_same_gradients,
    cached_step_of,
    gradients_of,
    holding,
    learner_for,
    random_forest,
    random_pairs,
    scorer_of,
    step_of,
    twin_of,
)
from tests.support.oracle import answer_log_probabilities
from trainer.data.examples import Example, Group, Tokens, join
from trainer.model import probe
from trainer.model.frozen import keep_nothing_in_frozen_layers
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.model.prefix_cache import CacheAccess
from trainer.model.scorer import Batch, Scorer
from trainer.recipe import objectives
from trainer.recipe.schema import Model

FAMILIES = ["llama", "gemma3", "glm4_moe_lite", "qwen3_5_moe"]  # grouped keys, windows, latents, a hybrid
LEAN = {"layers": 99, "offloads": True, "tile_tokens": 8}


def nested(seed):
    """Two random forests after one system prompt, and one example that shares nothing."""
    system = Tokens(np.arange(1, 10), np.arange(9) > 6)
    trees = [*random_forest(seed, longest=40), *random_forest(seed + 10, longest=40)]
    return [(join(system, tokens),) for (tokens,) in trees] + [trees[0]]


@pytest.mark.parametrize("lean", [False, True], ids=["kept", "recomputed, offloaded and tiled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_those_of_each_example_alone(family, lean):
    learner = learner_for(f"miniature:{family}")
    twin, examples = twin_of(learner), nested(seed=3 + lean)
    targets = sum(tokens.targets for (tokens,) in examples)
    expected = -sum(answer_log_probabilities(twin, tokens).sum() for (tokens,) in examples) / targets

    loss, gradients, work = cached_step_of(holding(learner, **LEAN) if lean else learner, examples, budget=30)

    assert len(work.stages[0].batches) > 1, "some prefixes should go on from cached ones"
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients, gradients_of(twin, expected))


def short_branches():
    system = Tokens(np.arange(1, 13), np.arange(12) > 6)
    return [(join(system, Tokens(np.arange(8 + n) + 20 * n + 20, np.ones(8 + n, bool))),) for n in range(5)]


@pytest.mark.parametrize(("family", "lean"), [("llama", False), ("glm4_moe_lite", True), ("qwen3_5_moe", True)])
def test_prefixes_that_keep_their_graph_run_once_and_give_the_same_step(family, lean):
    learner, examples = learner_for(f"miniature:{family}"), short_branches()
    expected, _, plain = step_of(learner, examples, share=False)

    loss, gradients, work = cached_step_of(holding(learner, **LEAN) if lean else learner, examples, 36, True)

    assert len(work.stages) == 2 and len(work.stages[1].batches) > 1
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(gradients, plain)


def groups(seed):
    generator = np.random.default_rng(seed)
    pairs = random_pairs(seed)
    return [Group(tuple(Example.of(replace(side, advantage=generator.normal())) for side in pair)) for pair in pairs]


OBJECTIVES = {
    "orpo": (objectives.Orpo(type="orpo"), random_pairs),
    "dpo": (objectives.Dpo(type="dpo"), random_pairs),
    "grpo": (objectives.Grpo(type="grpo", rewards=["length"], beta=0.1), groups),
    "distill": (objectives.Distill(type="distill", teacher="miniature:gemma3", on_policy=False), random_forest),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_with_its_reference_or_teacher_gives_the_step_that_shares_nothing(name):
    settings, make = OBJECTIVES[name]
    learner, examples = learner_for("miniature:llama", settings), make(0)
    if settings.taught_by:
        teacher = load.load_model(find_model(Model(name=settings.teacher)), torch.float32, device=CPU)
        learner.scorer.set_frozen(scorer_of(teacher))
    expected, _, plain = step_of(learner, examples, share=False)

    loss, gradients, _ = cached_step_of(learner, examples, budget=20)

    assert loss == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(gradients, plain)


def test_a_teacher_fills_its_cache_beside_prefixes_that_keep_their_graph():
    settings, _ = OBJECTIVES["distill"]
    learner = learner_for("miniature:llama", settings)
    teacher = load.load_model(find_model(Model(name=settings.teacher)), torch.float32, device=CPU)
    learner.scorer.set_frozen(scorer_of(teacher))
    expected, _, plain = step_of(learner, short_branches(), share=False)

    loss, gradients, _ = cached_step_of(learner, short_branches(), 36, keeps_graphs=True)

    assert loss == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(gradients, plain)


def test_the_routers_balancing_loss_counts_cached_tokens():
    learner, examples = learner_for("miniature:qwen3_5_moe", type="none"), random_forest(3)
    learner.scorer.balancing_weight = 1.0
    learner.metrics["balancing_loss"] = replace(learner.metrics["balancing_loss"], weight=1.0)
    expected, _, plain = step_of(learner, examples, share=False)

    loss, gradients, _ = cached_step_of(learner, examples, budget=30)

    assert loss == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(gradients, plain)


def test_with_dropout_both_passes_over_the_prefixes_give_the_same_states():
    learner = holding(learner_for("miniature:glm4_moe_lite", dropout=0.5, targets=["attention", "experts"]), **LEAN)
    states = []
    learner.model.model.norm.register_forward_hook(lambda _, __, output: states.append(output.detach()))
    prefixes = len(cached_step_of(learner, nested(3), budget=30)[2].stages[0].batches)

    for first, second in zip(states[:prefixes], states[::-1], strict=False):
        assert torch.equal(first, second)


def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_computed():
    """Other masks in the prefixes' second pass would give the gradient of another function."""
    learner = holding(learner_for("miniature:llama", dropout=0.5), **LEAN)
    examples, parameters = random_forest(3), learner.trainable_parameters()

    def step():
        torch.manual_seed(0)
        return cached_step_of(learner, examples, budget=30)

    _, gradients, _ = step()
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()

    def loss_after(distance):
        for name, parameter in parameters.items():
            parameter.data += distance * gradients[name] / norm
        return step()[0]

    assert (loss_after(0.002) - loss_after(-0.004)) / 0.004 == pytest.approx(float(norm), rel=5e-3)


def test_latent_attention_caches_latents_and_not_their_expansion():
    learner = learner_for("miniature:glm4_moe_lite")
    config = learner.model.config
    _, _, work = cached_step_of(learner, random_forest(3), budget=30)

    per_token = sum(slot.values[0].numel() for slot in work.cache.slots.values())
    assert per_token == config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) + config.hidden_size


def test_cached_keys_need_no_gradient_below_the_first_trained_layer():
    """Or a rank that reads them would gather sharded weights in its backward pass, and the others would not."""
    learner, needs = learner_for("miniature:llama", layers=[-1]), []
    learner.model.model.layers[0].register_forward_hook(lambda _, __, output: needs.append(output.requires_grad))
    cached_step_of(learner, random_forest(3), budget=30)

    assert needs and not any(needs)


@pytest.mark.parametrize("family", ["llama", "glm4_moe_lite", "qwen3_5_moe"])
def test_every_pass_of_a_stage_uses_the_modules_in_one_order(family):
    """ZeRO-3 gathers a module's weights where either pass reaches it, and all ranks must do so together."""
    targets = ["attention"] if family == "llama" else ["attention", "experts"]
    learner, calls = holding(learner_for(f"miniature:{family}", targets=targets), 99, keeps_attention=False), []
    keep_nothing_in_frozen_layers(learner.model)

    def note(name, _, __, output):
        calls[-1].append(name)
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _: calls[-1].append(f"{name} backward"))

    for name, module in learner.model.named_modules():
        if any(True for _ in module.parameters(recurse=False)):
            module.register_forward_hook(partial(note, name))
    learner.register_forward_pre_hook(lambda *_: calls.append([]))
    text = [(Tokens(np.arange(500, 560), np.arange(60) > 0),)]  # of which nearly every token is scored
    filling, reading, _ = cached_step_of(learner, nested(3) + text, budget=30)[2].stages
    learner(Batch(text[0], packed=True, share=True), {}, Scorer.run_prefixes).backward()

    first, second = len(filling.batches), len(filling.batches) + len(reading.batches)
    for stage in (calls[:first], calls[first:second], calls[second:]):
        assert all(own == stage[0] for own in stage)


def test_a_sequence_that_lies_wholly_in_a_cached_prefix_is_still_trained():
    ids = np.arange(1, 41)
    rows = [ids[:10], ids[:10], ids[:30], np.append(ids[:30], [7, 8]), ids]
    learner, examples = learner_for("miniature:qwen3_5_moe"), [(Tokens(row, np.arange(len(row)) > 0),) for row in rows]
    expected, _, plain = step_of(learner, examples, share=False)

    loss, gradients, _ = cached_step_of(learner, examples, budget=2)

    assert loss == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(gradients, plain)


def test_a_model_that_the_cache_gets_wrong_still_shares_within_a_micro_batch(monkeypatch):
    assert probe.probe(real_config("Gemma 2")).caches_prefixes

    extend = CacheAccess.extend
    monkeypatch.setattr(CacheAccess, "extend", lambda self, name, own: extend(self, name, own).flip(0))
    found = probe.probe(real_config("Gemma 2"))
    assert found.runs_on_forests and not found.caches_prefixes
