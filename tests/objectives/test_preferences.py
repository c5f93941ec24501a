"""ORPO and DPO equal TRL's trainers on one micro-batch."""

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from tests.support.learners import assert_same_gradients, gradients_of, learner_for, random_pairs, step_of, twin_of
from tests.support.oracle import answer_log_probabilities
from trainer.batching.forest import lay_out
from trainer.model.loading.source import find_model
from trainer.recipe.objectives import Dpo, Orpo
from trainer.recipe.schema import Model

SETTINGS = {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
PAIRS = random_pairs(0)


def parts(learner):
    rows = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])  # only for its constructor
    tokenizer = find_model(Model(name=str(learner.folder))).tokenizer()
    return {"model": twin_of(learner), "train_dataset": rows, "processing_class": tokenizer}


def padded(rows, value):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=value)


@pytest.mark.parametrize("adapter", [{}, {"train_modules": ["embed_tokens", "lm_head"], "nf4": True}], ids=str)
def test_orpo(adapter, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    learner = learner_for("miniature:llama", Orpo(type="orpo", beta=0.3), **adapter)
    peer = ORPOTrainer(args=ORPOConfig(beta=0.3, **SETTINGS), **parts(learner))
    batch = {}
    for name, side in zip(("chosen", "rejected"), zip(*PAIRS, strict=True), strict=True):
        batch[f"{name}_input_ids"] = padded([tokens.ids for tokens in side], 0)
        batch[f"{name}_attention_mask"] = padded([[1] * len(tokens) for tokens in side], 0)
        batch[f"{name}_labels"] = padded([tokens.ids * tokens.trained - 100 * ~tokens.trained for tokens in side], -100)
    wanted, theirs = peer.get_batch_loss_metrics(peer.model, batch)
    loss, ours, gradients = step_of(learner, PAIRS)

    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert ours["nll_loss"] == pytest.approx(theirs["nll_loss"], rel=1e-5)
    assert ours["odds_ratio_loss"] == pytest.approx(-theirs["log_odds_ratio"], rel=1e-5)
    assert ours["reward_accuracy"] == theirs["rewards/accuracies"]
    assert ours["reward_margin"] == pytest.approx(theirs["rewards/margins"], rel=1e-3)
    assert_same_gradients(gradients, gradients_of(peer.model, wanted), tolerance=1e-4)


def test_orpo_can_leave_the_prompt_out_of_its_likelihood():
    learner = learner_for("miniature:llama", Orpo(type="orpo", prompt_loss=False))
    twin = twin_of(learner)
    wanted = -torch.cat([answer_log_probabilities(twin, chosen) for chosen, _ in PAIRS]).mean()

    assert step_of(learner, PAIRS)[1]["nll_loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_dpo():
    from trl import DPOConfig, DPOTrainer

    learner = learner_for("miniature:llama", Dpo(type="dpo", beta=0.3))
    given = parts(learner)
    peer = DPOTrainer(args=DPOConfig(beta=0.3, **SETTINGS), ref_model=twin_of(learner).unload(), **given)
    rows = [
        {"prompt_ids": a.ids[~a.trained].tolist(), "chosen_ids": a.ids[a.trained].tolist()}
        | {"rejected_ids": b.ids[b.trained].tolist()}
        for a, b in PAIRS
    ]
    wanted = peer.compute_loss(peer.model, peer.data_collator(rows))
    loss, _, gradients = step_of(learner, PAIRS)

    assert loss == pytest.approx(wanted.item(), rel=1e-4) and loss != pytest.approx(0.6931, abs=1e-3)
    assert_same_gradients(gradients, gradients_of(peer.model, wanted), tolerance=1e-4)


def test_a_pairs_prompt_is_computed_once():
    chosen, rejected = PAIRS[0]

    assert len(lay_out([chosen, rejected], share=True).ids) == len(chosen) + rejected.targets
