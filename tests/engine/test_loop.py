"""Whole steps, against a loop written out in plain torch."""

from pathlib import Path

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from tests.support import faults
from tests.support.learners import resized
from tests.support.oracle import corpus_of, plain_model, sft_loss
from tests.support.processes import trainer
from tests.support.runs import column, manifest, metrics, tiny_recipe
from trainer.model.loading.source import find_model
from trainer.recipe.load import load_recipe


def test_a_run_takes_the_steps_of_a_plain_loop():
    training = {"learning_rate": 1e-3, "warmup": 2, "weight_decay": 0.5, "max_grad_norm": 0.5}
    path = tiny_recipe(adapter={"type": "none"}, data={"shuffle": False}, training=training, output={"eval_every": 4})
    trainer("train", path, "execution.micro_batch_tokens=90").ok()

    recipe = load_recipe(path)
    model, rows = plain_model(find_model(recipe.model).folder), corpus_of(recipe).train
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.5 * (n - 1)} for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule, wanted = (
        get_cosine_schedule_with_warmup(optimizer, 2, 6),
        {"loss": [], "grad_norm": [], "learning_rate": []},
    )
    for positions in [range(4), range(4, 8), range(8, 9)] * 2:
        loss = sft_loss(model, [rows[position][0] for position in positions])
        loss.backward()
        wanted["loss"].append(loss.item())
        wanted["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        wanted["learning_rate"].append(schedule.get_last_lr()[0])
        optimizer.step(), schedule.step(), optimizer.zero_grad()

    for key, values in wanted.items():
        assert column("run", key) == pytest.approx(values, rel=1e-4), key
    torch.testing.assert_close(plain_model("run/final").state_dict(), model.state_dict(), atol=2e-5, rtol=0)
    assert [line["step"] for line in metrics() if "eval_loss" in line] == [0, 4, 6]
    assert sum(column("run", "computed_tokens")) < sum(column("run", "tokens"))
    assert manifest()["starts"][0]["memory"].keys() == {"tokens", "predicted_gib", "measured_gib"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 3072, "num_hidden_layers": 16}
    return Path(resized("llama", tmp_path_factory.mktemp("large"), **sizes))


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak of a process's memory")
@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_a_rank_never_holds_the_whole_model_while_it_is_loaded_and_sharded(large, strategy):
    recipe = tiny_recipe(model={"name": str(large)}, execution={"strategy": strategy})
    trainer("train", recipe, ranks=2, target=faults.ending_after_loading).ok()

    assert 0.4 < int(Path("grew-1").read_text()) / (large / "model.safetensors").stat().st_size < 0.85
