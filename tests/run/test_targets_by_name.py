"""A run that 0789e93 stopped, on a hybrid whose Mamba layer it took for `mlp` and whose experts it did not quantize."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.processes import trainer
from tests.support.runs import column

MOVED = ["model.name=model", "data.train=train.jsonl", "data.eval=eval.jsonl"]


def test_it_resumes_and_evaluates_with_the_targets_and_weights_that_it_began_with():
    shutil.copytree(Path(__file__).parent / "format-1", ".", ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    shutil.copytree(Path(__file__).parent / "targets-by-name", ".", dirs_exist_ok=True)
    unbroken = [json.loads(line) for line in Path("unbroken-metrics.jsonl").read_text().splitlines()]

    said = trainer("train", "run/recipe.yaml", *MOVED).ok().err
    assert "Resuming from run/checkpoints/step-1" in said and "mamba.in_proj" in said
    for key in ("step", "loss", "grad_norm", "eval_loss"):
        assert column("run", key) == pytest.approx([line[key] for line in unbroken if key in line], rel=1e-4), key
    figures = json.loads(trainer("eval", "run", *MOVED[::2], "--json", "--rows", 0).ok().out)
    assert figures["tuned"]["loss"] == pytest.approx(column("run", "eval_loss")[-1], rel=1e-5)

    assert "mamba.in_proj" not in trainer("train", "recipe.yaml", "output.dir=new", "training.max_steps=1").ok().err
    assert not json.loads(Path("new/manifest.json").read_text())["model"]["by_name"]
