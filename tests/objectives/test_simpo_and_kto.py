"""SimPO and KTO equal TRL's trainers, which are given the step as one micro-batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.objectives.test_preferences import PAIRS, SETTINGS, padded, parts
from tests.support.learners import CPU, assert_same_gradients, gradients_of, learner_for, step_of, twin_of
from trainer.batching.mismatch import mismatched
from trainer.model.scorer import Batch
from trainer.objectives.base import log_ratios
from trainer.recipe.objectives import Kto, Simpo

LABELLED = [(PAIRS[0][0],), *((replace(bad, desirable=False),) for _, bad in PAIRS[1:3]), (PAIRS[3][0],)]
LABELLED += [(PAIRS[1][0],)]


@pytest.mark.parametrize("nll_weight", [0, 0.7])
def test_simpo(nll_weight, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    learner = learner_for("miniature:llama", Simpo(type="simpo", beta=2.5, gamma=0.8, nll_weight=nll_weight))
    config = CPOConfig(loss_type="simpo", beta=2.5, simpo_gamma=0.8, cpo_alpha=nll_weight, **SETTINGS)
    peer, batch = CPOTrainer(args=config, **parts(learner)), {}
    for name, side in zip(("chosen", "rejected"), zip(*PAIRS, strict=True), strict=True):
        batch[f"{name}_input_ids"] = padded([tokens.ids for tokens in side], 0)
        batch[f"{name}_attention_mask"] = padded([[1] * len(tokens) for tokens in side], 0)
        batch[f"{name}_labels"] = padded([np.where(tokens.trained, tokens.ids, -100) for tokens in side], -100)
    wanted, theirs = peer.get_batch_loss_metrics(peer.model, batch)
    loss, ours, gradients = step_of(learner, PAIRS)

    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert ours["reward_chosen"] == pytest.approx(theirs["rewards/chosen"], rel=1e-5)
    assert_same_gradients(gradients, gradients_of(peer.model, wanted), tolerance=1e-4)


@pytest.mark.parametrize("raised", [True, False], ids=["a positive baseline", "one clamped at 0"])
def test_kto(raised):
    from trl import KTOConfig, KTOTrainer

    weights = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.6}
    learner, limit = learner_for("miniature:llama", Kto(type="kto", **weights)), max(len(s) for (s,) in LABELLED)
    mixed = Batch([sequence for (sequence,) in mismatched(LABELLED, limit)], True, True)
    optimizer = torch.optim.Adam(learner.trainable_parameters().values(), 5e-3, maximize=raised)
    learner.scorer(mixed, CPU)[0].sum().backward()
    optimizer.step(), optimizer.zero_grad()
    rows = Dataset.from_list([{"prompt": "a", "completion": " b", "label": label} for label in (True, False)])
    config = KTOConfig(max_length=limit, **weights, **SETTINGS)
    peer = KTOTrainer(args=config, ref_model=twin_of(learner).unload(), **parts(learner) | {"train_dataset": rows})
    answers = [s.ids[s.trained].tolist() for (s,) in LABELLED]
    rows = [
        {"prompt_ids": s.ids[~s.trained].tolist(), "label": s.desirable}
        | {"completion_ids": answers[at], "KL_completion_ids": answers[at - 1]}
        for at, (s,) in enumerate(LABELLED)
    ]
    peer.model.train()
    wanted = peer.compute_loss(peer.model, peer.data_collator(rows))

    with torch.no_grad():
        baseline = log_ratios(learner.scorer, mixed, CPU)[0].mean().item()
    loss, kl = 0.0, 0.0
    for part in (LABELLED[:2], LABELLED[2:]):
        batch = Batch([sequence for (sequence,) in part], True, True)
        learner.objective.baseline = baseline
        share, figures = learner(batch, learner.objective.counts(LABELLED))
        share.backward()
        loss, kl = loss + share.item(), kl + figures[1].item()
    gradients = {name: parameter.grad for name, parameter in learner.trainable_parameters().items()}

    assert (kl > 0.1) == raised and kl == pytest.approx(peer._metrics["train"]["kl"][-1], abs=1e-4)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_same_gradients(gradients, gradients_of(peer.model, wanted), tolerance=1e-4)
