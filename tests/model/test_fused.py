"""The parts that run only on a GPU, with their logic on the CPU."""

import pytest
import torch

from tests.support.learners import CPU, assert_same_gradients, learner_for, random_forest, step_of
from trainer.families import FAMILIES
from trainer.model import assembly, experts
from trainer.model.adapters import lora
from trainer.model.kernels import fused
from trainer.model.kernels.fused_forms import use_fused_forms


@pytest.fixture(autouse=True)
def own_norms_and_mlps(monkeypatch):
    """As in bf16."""
    monkeypatch.setattr(assembly, "use_lean_forms", lambda *_: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_norms_and_activations_change_no_gradient_and_no_name(family):
    learner = learner_for(f"miniature:{family}", type="none")
    for name, parameter in learner.trainable_parameters().items():
        if "norm" in name:
            parameter.data += torch.rand_like(parameter)
    *_, wanted = step_of(learner, random_forest(0))
    torch.compiler.reset()
    lines = fused.fuse(learner.model, CPU, torch.float32, at_least=0, backend="eager")

    assert [line.split(" (")[0] for line in lines] == ["Norms: fused", "Activations: fused"]
    assert {fused.Norm, fused.GatedMlp} <= {type(module) for module in learner.modules()}
    assert_same_gradients(step_of(learner, random_forest(0))[2], wanted)


def test_a_part_that_is_wrong_or_no_faster_is_left_and_named(monkeypatch):
    monkeypatch.setattr(fused, "rms_norm", lambda x, *_: 2 * x)
    learner = learner_for("miniature:llama")
    norms, activations = fused.fuse(learner.model, CPU, torch.float32, at_least=1000, backend="eager")

    assert norms.startswith("Norms: not fused (its output differs") and "not fused" in activations
    assert not {fused.Norm, fused.GatedMlp} & {type(module) for module in learner.modules()}


def test_fused_lora_and_routing_are_checked_and_change_no_gradient(monkeypatch):
    def gradients():
        learner = learner_for("miniature:glm4_moe_lite", targets=["attention", "mlp", "experts"], dropout=0.1)
        torch.compiler.reset()
        lines = use_fused_forms(learner.model, CPU, torch.float32, backend="eager", at_least=0)
        torch.manual_seed(0)
        return [line.split(" (")[0] for line in lines], step_of(learner, random_forest(0))[2]

    plain = learner_for("miniature:glm4_moe_lite", targets=["attention", "mlp", "experts"], dropout=0.1)
    torch.manual_seed(0)
    wanted, (lines, got) = step_of(plain, random_forest(0))[2], gradients()
    assert_same_gradients(got, wanted)
    assert lines == ["LoRA: fused", "Expert routing: fused", "Expert activations: fused", "Latent keys: fused"]

    monkeypatch.setattr(lora, "apply_mask", lambda values, *_: values)
    monkeypatch.setattr(experts, "_gather", lambda x, index: x[index if index.dim() == 1 else index[:, 0]])
    lines, got = gradients()
    assert lines == ["LoRA: not fused", "Expert routing: not fused", "Expert activations: fused", "Latent keys: fused"]
    assert_same_gradients(got, wanted)


def test_grouped_products_equal_the_loop_over_experts():
    module = learner_for("miniature:glm4_moe_lite", targets=["experts"]).model.model.layers[1].mlp.experts
    hidden, weights = torch.randn(12, 64, requires_grad=True), torch.rand(12, 2)
    routing = torch.stack([torch.arange(12) % 3, 4 + torch.arange(12) % 2], dim=1)  # three experts get nothing
    inputs, upstream = [hidden, *(p for p in module.parameters() if p.requires_grad)], torch.randn(12, 64)

    def run(use_kernel):
        output = experts.routed_experts(module, hidden, routing, weights, use_kernel)
        return output, *torch.autograd.grad(output, inputs, upstream)

    torch.testing.assert_close(run(True), run(False))
