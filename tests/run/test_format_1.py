"""A run that format 1 stored, stopped after step 3 of 6. Never write these files again: add a migration instead."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.oracle import assert_reloads_with_trained_loss
from tests.support.processes import trainer
from tests.support.runs import checkpoints, column

STORED = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/recipe.yaml"])
def test_it_opens_and_resumes_to_the_unbroken_runs_losses(recipe):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert checkpoints() == ["step-3"]
    moved = ["model.name=model", "data.train=train.jsonl", "data.eval=eval.jsonl"]

    assert "Resuming from run/checkpoints/step-3" in trainer("train", recipe, *moved).ok().err
    unbroken = [json.loads(line) for line in Path("unbroken-metrics.jsonl").read_text().splitlines()]
    for key in ("step", "loss", "grad_norm", "eval_loss"):
        assert column("run", key) == pytest.approx([line[key] for line in unbroken if key in line], rel=1e-4), key
    assert_reloads_with_trained_loss("run")
