"""What the probe admits and refuses, and what follows from a model's structure."""

import math
import re
from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tests.support.architectures import miniature, real_config, save_miniature
from tests.support.learners import CPU, learner_for, random_forest, random_pairs, resized, scorer_of, step_of, twin_of
from tests.support.oracle import answer_log_probabilities
from trainer.data.examples import Tokens
from trainer.engine.learner import Learner
from trainer.errors import UnfitError
from trainer.families import FAMILIES
from trainer.model import capabilities, probe
from trainer.model.adapters.targets import ending_in, resolve_targets, short_name
from trainer.model.assembly import assemble
from trainer.model.attention import forest
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.model.recurrent import delta_rule
from trainer.model.scorer import Batch
from trainer.objectives import attached_objective
from trainer.recipe import schema


def config_of(name):
    return find_model(schema.Model(name=name)).config()


@pytest.mark.parametrize(
    ("model_type", "settings", "why"),
    [
        ("stablelm", {}, "do not pass keywords on"),
        ("bloom", {}, "AttentionInterface"),
        ("mamba", {}, "a forest changes a log-probability|failed"),
        ("deepseek_v32", {}, "mask|does not know|failed"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "mask of its own|both ways|changes a log-probability"),
    ],
)
def test_a_model_that_a_forest_would_change_is_refused_with_the_reason(model_type, settings, why):
    assert re.search(why, capabilities.capabilities_of(AutoConfig.for_model(model_type, **settings)).obstacle)


@pytest.mark.parametrize(
    ("name", "owner", "part", "fault"),
    [
        ("Gemma 2", forest, "Modified", lambda whole: lambda *given, **more: whole(*given, sinks=more["sinks"])),
        ("Llama 4", forest, "_temperature_correction", lambda _: lambda *_: torch.ones(())),
        (
            "Qwen2 MoE",
            forest,
            "Reach",
            lambda whole: type("Wide", (whole,), {"size": property(lambda _: 99, lambda *_: None)}),
        ),
        ("Qwen3.5", delta_rule, "plain", lambda whole: lambda q, k, *rest: whole(q, 0.9 * k + 0.1 * k.detach(), *rest)),
    ],
    ids=["soft cap", "temperature", "window", "gradient"],
)
def test_it_notices_a_part_that_is_dropped_whatever_its_threshold(name, owner, part, fault, monkeypatch):
    monkeypatch.setattr(owner, part, fault(getattr(owner, part)))
    assert "a forest changes" in probe.probe(real_config(name)).obstacle


def test_its_finding_is_cached_and_it_leaves_the_callers_random_numbers_alone(monkeypatch):
    config, state = AutoConfig.for_model("cohere2", logit_scale=0.3), torch.get_rng_state()
    with torch.device("meta"), torch.no_grad():
        found = capabilities.capabilities_of(config)
    assert found == capabilities.Capabilities(logit_scale=0.3, caches_prefixes=True, takes_lean_forms=True)
    assert torch.equal(torch.get_rng_state(), state)

    monkeypatch.setattr(capabilities, "_PROBED", {})
    monkeypatch.delattr(probe, "_compare")
    assert capabilities.capabilities_of(config) == found


def within(parent, names):
    return [f"{parent}.{name}" for name in names.split()]


GATED = "gate_proj up_proj down_proj"
DENSE = {"attention": within("self_attn", "q_proj k_proj v_proj o_proj"), "mlp": within("mlp", GATED)}
TARGETS = {
    "glm4_moe_lite": {
        "attention": within("self_attn", "q_a_proj q_b_proj q_proj kv_a_proj_with_mqa kv_b_proj o_proj"),
        "mlp": within("mlp", GATED) + within("shared_experts", GATED),
    },
    "qwen3_5_moe": {
        "attention": DENSE["attention"] + within("linear_attn", "in_proj_qkv in_proj_z in_proj_b in_proj_a out_proj"),
        "mlp": within("shared_expert", GATED),
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_in_family_has_what_the_probe_finds_and_the_right_targets(family):
    config, expected = config_of(f"miniature:{family}"), TARGETS.get(family, DENSE)
    assert probe.probe(config) == capabilities.capabilities_of(config)

    model = load.empty_model(config, torch.float32)
    linear = resolve_targets(model, schema.Adapter(targets="all-linear")).linear
    for group, by_name in product(("attention", "mlp"), (False, True)):
        assert resolve_targets(model, schema.Adapter(targets=[group]), by_name).linear == ending_in(
            linear, expected[group]
        )


@pytest.mark.parametrize(
    ("name", "attention", "mlp"),
    [
        ("LFM2", "conv.in_proj", "feed_forward.w1"),
        ("Granite hybrid", "mamba.in_proj", "shared_mlp.input_linear"),
        ("Nemotron-H", "mixer.in_proj", "mixer.up_proj"),
    ],
)
def test_targets_follow_what_a_layer_does_and_not_its_name(name, attention, mlp):
    model = load.empty_model(real_config(name), torch.float32)
    found = [
        set(map(short_name, resolve_targets(model, schema.Adapter(targets=[group])).linear))
        for group in ("attention", "mlp")
    ]
    assert attention in found[0] - found[1] and mlp in found[1] - found[0]


def test_rotary_scaling_by_length_packs_up_to_its_threshold_and_has_no_memory_past_it():
    folder = resized(
        "llama",
        "model",
        weights=False,
        max_position_embeddings=40,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    )
    learner = learner_for(save_miniature(config_of(folder), folder))
    short, shorter, long, longer = (Tokens(np.arange(n) + 5, np.arange(n) > 0) for n in (40, 20, 50, 90))

    def alone(*sequences):
        return torch.cat([answer_log_probabilities(twin_of(learner), tokens) for tokens in sequences])

    for sequences, packed in [([longer, long], False), ([shorter, short], True)]:
        torch.testing.assert_close(
            learner.scorer(Batch(sequences, packed, True), CPU)[0], alone(*sequences), atol=1e-4, rtol=0
        )
    with pytest.raises(UnfitError, match="past 40 tokens"):
        learner.scorer(Batch([short, long], True, True), CPU)


@pytest.mark.parametrize("paired", [False, True])
def test_a_balancing_loss_is_each_sequences_own_however_they_are_packed(paired):
    learner = learner_for("miniature:qwen3_5_moe", type="none")
    learner.scorer.paired, twin = paired, twin_of(learner)
    examples = random_pairs(0) if paired else random_forest(0)
    losses = [
        np.mean([twin(torch.tensor(tokens.ids)[None], output_router_logits=True).aux_loss.item() for tokens in example])
        for example in examples
    ]
    wanted = np.average(losses, weights=[sum(tokens.targets for tokens in example) for example in examples])
    assert step_of(learner, examples)[1]["balancing_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "noise"), [("GPT-2", {}), ("Mixtral", {"router_jitter_noise": 0.3, "attention_dropout": 0.3})]
)
def test_dpo_starts_at_ln_2_though_the_base_has_dropout(name, noise):
    config = config_of(miniature(name))
    config.update(noise)
    folder = save_miniature(config, "model")
    recipe = schema.Recipe(
        name="a",
        output={"dir": "run"},
        model={"name": folder},
        data={"train": "a"},
        objective={"type": "dpo"},
        adapter={"targets": ["attention"], "dropout": 0.2},
    )
    source = find_model(recipe.model)
    model, _ = assemble(source, recipe, torch.float32, CPU)
    learner = Learner(scorer_of(model), attached_objective(recipe, model, source), torch.float32, CPU).train()

    assert step_of(learner, random_pairs(0))[0] == pytest.approx(math.log(2), abs=1e-5)
    assert {module.p for key, module in model.named_modules() if key.endswith("lora_dropout.default")} == {0.2}


def test_the_last_feed_forward_layer_sees_only_scored_tokens():
    learner, seen = learner_for("miniature:llama"), []
    for block in learner.model.model.layers:
        block.mlp.up_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    learner.scorer(Batch([Tokens(np.arange(30), np.arange(30) >= 26)], True, True), CPU)
    assert seen == [30, 4]
