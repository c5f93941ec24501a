"""Distillation equals TRL's loss, and a divergence from plain transformers' full logits."""

import pytest
import torch

from tests.objectives.test_preferences import SETTINGS, padded, parts
from tests.support.learners import (
    CPU,
    assert_same_gradients,
    gradients_of,
    learner_for,
    random_forest,
    random_pairs,
    scorer_of,
    step_of,
    twin_of,
)
from tests.support.oracle import plain_model
from trainer.model import divergence
from trainer.model.capability_record import Capabilities
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.model.scorer import Scorer
from trainer.recipe.objectives import Distill
from trainer.recipe.schema import Model


def taught(student, teacher, capabilities=None, adapter=None, **settings):
    learner = learner_for(student, Distill(type="distill", teacher=teacher, **settings), **adapter or {})
    source = find_model(Model(name=teacher))
    model = load.load_model(source, torch.float32, device=CPU)
    learner.scorer.set_frozen(Scorer(model, capabilities) if capabilities else scorer_of(model))
    return learner.train(), plain_model(source.folder)


@pytest.mark.parametrize(("beta", "temperature", "kind"), [(1.0, 1.0, "lora"), (0.0, 2.0, "none"), (0.3, 0.7, "lora")])
def test_the_loss_is_trls(beta, temperature, kind):
    from trl import DistillationConfig, DistillationTrainer

    settings = {"beta": beta, "temperature": temperature}
    learner, teacher = taught("miniature:llama", "miniature:gemma3", adapter={"type": kind}, **settings)
    given = parts(learner)
    given["train_dataset"] = given["train_dataset"].select_columns("prompt")
    peer = DistillationTrainer(args=DistillationConfig(**settings, **SETTINGS), teacher_model=teacher, **given)
    sequences = [sequence for pair in random_pairs(1, 3) for sequence in pair]
    prompts, replies = ([s.ids[s.trained == is_reply] for s in sequences] for is_reply in (False, True))
    inputs = {
        "prompt_ids": padded([ids[::-1].copy() for ids in prompts], 0).flip(1),
        "prompt_mask": padded([[1] * len(ids) for ids in prompts], 0).flip(1),
        "completion_ids": padded(replies, 0),
        "completion_mask": padded([[1] * len(ids) for ids in replies], 0),
    }
    wanted = peer.compute_loss(peer.model, inputs)
    loss, _, gradients = step_of(learner, [(sequence,) for sequence in sequences])

    assert loss == pytest.approx(wanted.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of(peer.model, wanted), tolerance=1e-4)


@pytest.mark.parametrize("on_forests", [True, False], ids=["a hybrid teacher", "a teacher that makes its own logits"])
def test_any_forest_gives_the_divergence_of_full_logits(on_forests, monkeypatch):
    monkeypatch.setattr(divergence, "DIVERGENCE_LOGITS", 7 * 1024)
    capabilities, adapter = None if on_forests else Capabilities("unproven"), {"train_modules": ["lm_head"]}
    learner, teacher = taught("miniature:llama", "miniature:qwen3_5_moe", capabilities, adapter)
    examples = random_forest(3, longest=30)[: None if on_forests else 1]
    twin, terms = twin_of(learner), []
    for (tokens,) in examples:
        ids, trained = torch.tensor(tokens.ids)[None], torch.tensor(tokens.trained[1:])
        own, wanted = (
            model(input_ids=ids).logits[0, :-1][trained].double().log_softmax(-1) for model in (twin, teacher)
        )
        terms.append((own.exp() * (own - wanted.detach())).sum(-1))
    wanted = torch.cat(terms).mean()
    loss, _, gradients = step_of(learner, examples)

    assert loss == pytest.approx(wanted.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of(twin, wanted), tolerance=1e-4)


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_the_loss_and_its_gradient_are_zero_when_the_teacher_is_the_student(beta):
    learner, _ = taught("miniature:llama", "miniature:llama", adapter={"type": "none"}, beta=beta)
    loss, figures, gradients = step_of(learner, random_forest(0))

    assert loss == 0 and figures["entropy"] > 1
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_the_gpus_form_equals_the_cpus_with_a_bias_a_soft_cap_and_a_padded_teacher(beta):
    torch.manual_seed(0)
    own = [torch.randn(shape, requires_grad=True) for shape in [(5, 8), (40, 8), (40,)]]
    teacher = divergence.Logits(torch.randn(5, 6), torch.randn(48, 6), torch.randn(48), 4.0).of_first(40)
    found = []
    for form in (divergence.in_chunks, divergence.in_tiles):
        total, entropy = form(divergence.Logits(*own, 3.0), teacher, torch.tensor([1.0, 2, 1, 3, 1]), beta, 1.5)
        found.append([total, entropy, *torch.autograd.grad(0.3 * total, own)])

    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
