"""Runs that release 0.1 stopped after step 2. Never write these files again: add a migration instead.

The SFT run read a Windows-1252 file, cut its long rows, and held out rows that repeat training rows.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.processes import trainer
from tests.support.runs import column
from trainer.recipe.load import load_recipe
from trainer.run import migrations
from trainer.run.manifest import require_manifest


@pytest.fixture(autouse=True)
def _stored_runs(_own_folder):
    shutil.copytree(Path(__file__).parent / "release-0.1", ".", dirs_exist_ok=True)
    shutil.copytree(Path(__file__).parent / "format-1" / "model", "model")


@pytest.mark.parametrize("run", ["sft", "grpo"])
def test_it_resumes_by_the_same_command_to_the_unbroken_runs_losses(run):
    assert f"Resuming from {run}/checkpoints/step-2" in trainer("train", f"{run}.yaml").ok().err

    unbroken = [json.loads(line) for line in Path(f"{run}-unbroken-metrics.jsonl").read_text().splitlines()]
    for key in ("step", "loss", "grad_norm", "eval_loss", "reward"):
        expected = [line[key] for line in unbroken if key in line]
        assert column(run, key) == pytest.approx(expected, rel=1e-4, abs=1e-6), key


def test_only_a_key_at_todays_default_takes_the_value_that_the_run_began_with(monkeypatch):
    stored = json.loads(Path("sft/manifest.json").read_text())
    del stored["recipe"]["training"]["seed"]
    Path("sft/manifest.json").write_text(json.dumps(stored))
    monkeypatch.setitem(migrations.EARLIER_DEFAULTS["0.1.0"], "training.seed", 7)
    manifest = require_manifest(Path("sft"))

    assert manifest.as_begun(load_recipe("sft.yaml")).training.seed == 7
    assert manifest.as_begun(load_recipe("sft.yaml", ["training.seed=8"])).training.seed == 8


def test_a_run_keeps_its_encodings_and_passes_over_the_columns_that_it_did_not_use():
    stored = json.loads(Path("sft/manifest.json").read_text())
    stored["data_summary"]["notes"].append("columns that are not used: id, is_good, screenshot")
    Path("sft/manifest.json").write_text(json.dumps(stored))
    data = require_manifest(Path("sft")).as_begun(load_recipe("sft.yaml")).data
    (source,) = data.train_sources()

    assert (data.holdout, data.ignore) == ("as_given", ["is_good", "screenshot"])
    assert [source.encoding_of(name) for name in ("/moved/chats.csv", "my_chats.csv")] == ["windows-1252", "utf-8"]
