"""The files in examples/ and the code in docs/guides/plugins.md run as they are written."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.support.oracle import answer_log_probabilities, corpus_of, reloaded
from tests.support.processes import ROOT, trainer
from tests.support.runs import column, manifest, tiny_recipe
from trainer.recipe.load import load_recipe


def printed_by(script, argument, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, argument])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_the_hinge_recipe_has_a_smoke_run():
    Path("examples").symlink_to(ROOT / "examples")
    trainer("train", "examples/hinge.yaml", "--smoke").ok()

    assert manifest("runs/hinge-smoke")["recipe"]["objective"] == {"type": "hinge", "example": "pair", "margin": 0.5}
    assert column("runs/hinge-smoke", "hinge_loss") == column("runs/hinge-smoke", "loss") != []


def test_choose_hardware(monkeypatch, capsys):
    counts, *plans = printed_by("choose_hardware.py", tiny_recipe(), monkeypatch, capsys)
    assert counts.startswith("9 examples") and [" fits under " in plan for plan in plans] == [True] * 3


@pytest.mark.slow
def test_from_rows(monkeypatch, capsys):
    losses, reply, *_ = printed_by("from_rows.py", "miniature:llama", monkeypatch, capsys)

    before, after = map(float, re.findall(r"\d+\.\d+", losses))
    assert after < before and reply.startswith("Set a timer for 10 minutes. -> ")
    assert Path("runs/timers/merged/model.safetensors").is_file()


def test_the_manuals_plugins():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "guides" / "plugins.md").read_text(), re.DOTALL)
    Path("manual.py").write_text("\n".join(blocks))
    # A random model gives each token about 1/1024, so only a large gamma makes the weights differ from 1.
    recipe = tiny_recipe(objective={"type": "focal", "gamma": 500})
    trainer("train", recipe, "plugins=manual.py").ok()

    model, held_out = reloaded("run"), corpus_of(load_recipe(tiny_recipe())).held_out
    scores = torch.cat([answer_log_probabilities(model, held_out[at][0]) for at in range(len(held_out))]).double()
    focal, nll = -((1 - scores.exp()) ** 500 * scores).mean().item(), -scores.mean().item()
    assert column("run", "eval_loss")[-1] == pytest.approx(focal, rel=1e-3) and focal < 0.8 * nll
    assert column("run", "eval_nll")[-1] == pytest.approx(nll, rel=1e-4) and len(column("run", "eval_bits")) == 2
