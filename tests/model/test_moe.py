"""Routers, the balancing loss, and 4-bit experts."""

import json

import pytest
import torch

from tests.support.learners import (
    assert_same_gradients,
    gradients_of,
    learner_for,
    random_forest,
    step_of,
    twin_of,
)
from tests.support.oracle import sft_loss
from trainer.model import measure
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.model.scorer import Batch
from trainer.plan.memory import NF4_BYTES
from trainer.recipe.schema import Model


@pytest.mark.parametrize("family", ["glm4_moe_lite", "qwen3_5_moe"])
def test_routers_stay_frozen_unless_named(family):
    def routers(**adapter):
        trained = learner_for(f"miniature:{family}", **adapter).trainable_parameters()
        return [name for name in trained if ".gate." in name or "shared_expert_gate" in name]

    assert not routers(targets=["all-linear", "experts"])
    assert len(routers(targets=["attention", "mlp.gate"])) == 2


def test_a_full_fine_tune_keeps_the_models_balancing_loss():
    learner, example = learner_for("miniature:qwen3_5_moe", type="none"), max(random_forest(0), key=lambda e: len(e[0]))
    twin = twin_of(learner)
    balancing = twin(input_ids=torch.tensor(example[0].ids)[None], output_router_logits=True).aux_loss
    wanted = sft_loss(twin, example) + twin.config.text_config.router_aux_loss_coef * balancing
    loss, figures, gradients = step_of(learner, [example])

    assert figures["balancing_loss"] == pytest.approx(balancing.item(), rel=1e-5)
    assert loss == pytest.approx(wanted.item(), rel=1e-6)
    assert_same_gradients(gradients, gradients_of(twin, wanted))


def test_glm_routes_in_fp32_under_bf16_as_it_does_at_inference():
    learner, seen = learner_for("miniature:glm4_moe_lite", dtype=torch.bfloat16), []
    block = learner.model.model.layers[1].mlp
    for module in (block.gate, block.shared_experts):
        module.register_forward_hook(lambda _, __, output: seen.append(output[0].dtype))
    step_of(learner, random_forest(0)[:1])

    assert seen == [torch.float32, torch.bfloat16]


def test_dropout_reaches_the_experts_adapters_in_training_alone():
    learner, examples = learner_for("miniature:glm4_moe_lite", targets=["experts"], dropout=0.5), random_forest(0)

    assert step_of(learner, examples)[0] != step_of(learner, examples)[0]
    assert step_of(learner.eval(), examples)[0] == step_of(learner, examples)[0]


def test_nf4_covers_the_experts_so_that_the_real_model_takes_under_20_gib(shared):
    model = learner_for("miniature:glm4_moe_lite", nf4=True, dtype=torch.bfloat16).model
    stored = values = 0
    unquantized = load.load_model(find_model(Model(name="miniature:glm4_moe_lite")), torch.bfloat16).state_dict()
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        states = getattr(module, "quant_states", None) or {"weight": getattr(own.get("weight"), "quant_state", None)}
        for name, parameter in own.items():
            if state := states.get(name):
                stored += parameter.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes
                values += state.shape.numel()
            elif not parameter.requires_grad:
                assert parameter.dtype == unquantized[f"{path}.{name}"].dtype  # nothing is cast up

    def sizes_of(config):
        skeleton = load.empty_model(config, torch.bfloat16)
        return measure.measure(skeleton, skeleton.num_parameters(), torch.bfloat16)

    assert values == sizes_of(find_model(Model(name="miniature:glm4_moe_lite")).config()).quantizable
    assert stored / values == pytest.approx(NF4_BYTES, abs=0.002)
    real = sizes_of(type(model.config)(**json.loads((shared / "model-configs/glm-4.7-flash.json").read_text())))
    assert real.quantizable > 0.97 * real.parameters
    assert real.quantizable * stored / values + 2 * (real.parameters - real.quantizable) < 16 * 2**30


def test_no_dequantized_weight_is_kept_for_the_backward_pass():
    learner, examples = learner_for("miniature:glm4_moe_lite", nf4=True, targets=["mlp", "experts"]), random_forest(0)
    plain = learner_for("miniature:glm4_moe_lite", targets=["mlp", "experts"])
    for layer in plain.modules():
        layer.fused = False  # as beside a 4-bit layer

    def kept_besides_parameters(learner):
        parameters, kept = {p.untyped_storage().data_ptr() for p in learner.parameters()}, {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner(Batch([tokens for (tokens,) in examples], True, True), learner.objective.counts(examples))
        return sum(tensor.untyped_storage().nbytes() for at, tensor in kept.items() if at not in parameters)

    assert 0 < kept_besides_parameters(learner) <= kept_besides_parameters(plain)
