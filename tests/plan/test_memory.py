"""The memory model, against the allocations that torch's profiler sees."""

import numpy as np
import pytest

from tests.support.allocations import bytes_in_use
from tests.support.learners import choices, holding, learner_for, recomputing, resized
from trainer.data.examples import Tokens
from trainer.model.loading.source import find_model
from trainer.model.scorer import Batch
from trainer.plan.machine import Machine
from trainer.plan.memory import Choices, Footprint
from trainer.recipe.load import load_recipe
from trainer.workflows.preflight.check import inspect_model

LAPTOP = Machine(processor="", cores=2, memory=2**34)
MID = {"hidden_size": 256, "num_hidden_layers": 6, "vocab_size": 4096}
DENSE = MID | {"intermediate_size": 768, "head_dim": 64}
SIZES = {
    "llama": DENSE,
    "mistral": DENSE | {"sliding_window": 4096},
    "gemma3": DENSE | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "glm4_moe_lite": MID | {"intermediate_size": 768, "moe_intermediate_size": 192, "mlp_layer_types": None},
    "qwen3_5_moe": MID
    | {"moe_intermediate_size": 128, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
    | {"num_hidden_layers": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
TOKENS = 768
UNSHARED = "execution.share_prefixes=false"  # as the measured micro-batches are


def measured_peak(learner, tokens=TOKENS, count=2):
    """Parameters, gradients, Adam's two moments, and the most that a micro-batch adds to them."""
    for parameter in learner.trainable_parameters().values():
        parameter.grad = parameter.detach() * 0
    held = sum(parameter.nbytes * (4 if parameter.requires_grad else 1) for parameter in learner.parameters())
    count = count if learner.scorer.packs else 1
    rows = np.random.default_rng(0).integers(1000, size=(count, tokens // count))
    batch = Batch([Tokens(ids, np.arange(len(ids)) > 0) for ids in rows], learner.scorer.packs, share=False)
    with bytes_in_use() as in_use:
        learner(batch, {"target_tokens": 1})[0].backward()
    return held + max(in_use)


@pytest.mark.parametrize(
    ("family", "adapter"),
    [*((family, {}) for family in SIZES), ("llama", {"type": "none"}), ("glm4_moe_lite", {"dropout": 0.1})],
    ids=str,
)
def test_predicted_tensor_memory_is_within_15_percent(family, adapter, record_property):
    folder = resized(family, "model", **SIZES[family])
    overrides = [f"model.name={folder}", "adapter.rank=8", UNSHARED, *(f"adapter.{k}={v}" for k, v in adapter.items())]
    recipe = load_recipe("quickstart", overrides)
    sizes = inspect_model(recipe, find_model(recipe.model), LAPTOP)
    learner, ratios = learner_for(folder, **adapter), []
    for layers, keeps in [(0, False), (3, sizes.packs), (sizes.layers, False)]:
        choices = Choices(
            dtype="fp32", strategy="ddp", micro_batch_tokens=TOKENS, recomputed_layers=layers, keeps_attention=keeps
        )
        predicted = Footprint(recipe, sizes, LAPTOP, 1, 1).peak(choices, TOKENS)
        ratios.append(round(float(predicted / measured_peak(recomputing(learner, layers, keeps))), 3))

    record_property("predicted_over_measured", ratios)
    assert ratios == pytest.approx([1, 1, 1], abs=0.15)


# GLM-4.7-Flash with each width divided by 64. It has a third of the layers, which leaves offloading less to gain.
SMALL_GLM = {"hidden_size": 32, "intermediate_size": 160, "moe_intermediate_size": 24, "num_hidden_layers": 16}
SMALL_GLM |= {"num_attention_heads": 1, "num_key_value_heads": 1, "qk_nope_head_dim": 60, "qk_rope_head_dim": 20}
SMALL_GLM |= {"v_head_dim": 80, "q_lora_rank": 12, "kv_lora_rank": 8, "num_experts_per_tok": 4, "vocab_size": 2420}
SMALL_GLM |= {"qk_head_dim": 80, "head_dim": 20, "mlp_layer_types": None}


@pytest.mark.slow
def test_offloading_and_tiles_leave_under_six_tenths_of_the_peak_at_16k_tokens_as_predicted(record_property):
    folder, tokens = resized("glm4_moe_lite", "model", **SMALL_GLM), 16384
    recipe = load_recipe("zen-coder-flash", [f"model.name={folder}", "adapter.rank=8", UNSHARED])
    footprint = Footprint(recipe, inspect_model(recipe, find_model(recipe.model), LAPTOP), LAPTOP, 1, 1)
    ways = {"recomputed": {"keeps_attention": False}, "lean": {"offloads": True, "tile_tokens": 1024}}
    measured, predicted = {}, {}
    for name, way in ways.items():
        measured[name] = measured_peak(holding(learner_for(folder, dropout=0.05), 16, **way), tokens, count=1) / 2**20
        predicted[name] = footprint.peak(choices(16, **way), tokens) / 2**20
    record_property("mib", {"measured": measured, "predicted": predicted})

    assert measured["lean"] <= 0.6 * measured["recomputed"]
    assert predicted == pytest.approx(measured, rel=0.15)
