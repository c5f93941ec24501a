"""The norms and MLPs that keep less. Every test of a loss in fp32 also runs them, against plain transformers."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama
from transformers.models.olmo2 import modeling_olmo2

from tests.support.learners import CPU, assert_same_gradients, learner_for, random_forest, step_of
from trainer.families import FAMILIES
from trainer.model import assembly
from trainer.model.activations.lean import LeanMlp, LeanNorm
from trainer.model.probe import probe
from trainer.model.scorer import Batch


def lean_and_plain(monkeypatch, name, **adapter):
    lean = learner_for(name, **adapter)
    monkeypatch.setattr(assembly, "use_lean_forms", lambda *_: None)
    return lean, learner_for(name, **adapter)


def saved_bytes(learner):
    parameters, saved = {id(parameter.untyped_storage()) for parameter in learner.parameters()}, {}

    def note(tensor):
        saved[id(tensor.untyped_storage())] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        learner.scorer(Batch([tokens for (tokens,) in random_forest(0)], packed=True, share=True), CPU)
    return sum(tensor.untyped_storage().nbytes() for key, tensor in saved.items() if key not in parameters)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_dropout_they_give_the_gradients_of_the_models_own(monkeypatch, family):
    lean, plain = lean_and_plain(monkeypatch, f"miniature:{family}", targets="all-linear", dropout=0.3)
    results = []
    for learner in (lean, plain):
        torch.manual_seed(0)
        results.append(step_of(learner, random_forest(0)))

    assert {LeanNorm, LeanMlp} <= {type(module) for module in lean.modules()}
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-6)
    assert_same_gradients(results[0][2], results[1][2])


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("scale", [0.0, 1e-38, -1e-20, 1e-6, -3.0])
def test_a_norm_that_hides_a_channel_still_has_the_right_gradients(scale, offset):
    generator = torch.Generator().manual_seed(0)
    x, upstream = torch.randn(2, 3, 5, 8, generator=generator)
    weight = torch.tensor([scale, scale, 1, 2, 0.5, 1, 1, 1]) - offset
    x[0, 0] = 0
    norm = LeanNorm(torch.nn.Parameter(weight), 1e-5, offset)
    wide = [tensor.double().requires_grad_() for tensor in (x, weight)]
    wanted = wide[0] / (wide[0].square().mean(-1, keepdim=True) + 1e-5).sqrt() * (wide[1] + offset)
    got = norm(x.requires_grad_())

    torch.testing.assert_close(got, wanted.float())
    torch.testing.assert_close(
        torch.autograd.grad(got, [x, norm.weight], upstream),
        [gradient.float() for gradient in torch.autograd.grad(wanted, wide, upstream.double())],
    )


def test_a_model_with_lora_keeps_a_quarter_less(monkeypatch):
    lean, plain = lean_and_plain(monkeypatch, "miniature:llama", targets="all-linear", dropout=0)

    assert 0 < saved_bytes(lean) < 0.75 * saved_bytes(plain)


def test_a_model_that_changes_a_norms_output_in_place_keeps_its_own_norms(monkeypatch):
    config = AutoConfig.for_model("olmo2")
    assert probe(config).takes_lean_forms

    rotate = modeling_olmo2.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_olmo2, "apply_rotary_pos_emb", lambda query, *rest: rotate(query.mul_(2), *rest))
    found = probe(config)
    assert found.runs_on_forests and not found.takes_lean_forms


@pytest.mark.parametrize("limit", [7, 500])
def test_an_mlp_that_clamps_is_left_as_it_is(monkeypatch, limit):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=limit))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)

    assert LeanMlp not in {type(module) for module in learner_for("miniature:llama", targets="all-linear").modules()}
