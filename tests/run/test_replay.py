"""The manifest holds what is needed to run a run again, and no credential."""

import json
import shutil
from pathlib import Path

from tests.support.processes import trainer
from tests.support.runs import assert_same_adapter, chats, manifest, metrics, tiny_recipe, write_jsonl


def test_the_manifest_pins_the_software_the_model_and_the_data(unbroken):
    recorded = manifest(unbroken()[1])

    assert recorded["format"] == 1 and recorded["status"] == "finished"
    assert recorded["versions"]["torch"].startswith("2.") and len(recorded["lock_hash"]) == 32 and "image" in recorded
    assert len(recorded["model"]["hash"]) == 32
    assert all(len(recorded["data"][split]["hash"]) == 32 for split in ("train", "eval"))
    assert recorded["starts"][0]["hardware"]["cores"] >= 1


def test_a_replay_matches_exactly_dropout_included(unbroken):
    _, reference = unbroken("adapter.dropout=0.2", "execution.strategy=ddp")
    said = trainer("replay", reference, "--output", "again").ok().err

    assert "The environment is the same" in said and "match exactly, in all 6 steps" in said
    assert_same_adapter("again", reference)


def test_a_replay_says_what_differs(unbroken):
    shutil.copytree(unbroken()[1], "run")
    recorded = manifest()
    recorded["starts"][0]["versions"]["peft"] = "0.1.0"
    Path("run/manifest.json").write_text(json.dumps(recorded))
    write_jsonl("run/metrics.jsonl", [line | {"loss": 1.0} if line["step"] == 5 else line for line in metrics()])
    result = trainer("replay", "run", "--output", "again")

    assert (
        result.code == 1 and "peft: 0.1.0 ->" in result.err and "differ in 1 of 6 steps, first in step 5" in result.err
    )


def test_credentials_stay_out_of_the_run_and_changed_data_is_not_replayed():
    secrets = {"HF_TOKEN": "hf_" + "a1" * 17, "WANDB_API_KEY": "0123456789abcdef" * 2}
    recipe = tiny_recipe(training={"max_steps": 1})
    done = trainer("train", recipe, f"output.tracker_run={secrets['WANDB_API_KEY']}", env=secrets).ok()
    refused = trainer("train", recipe, f"data.train=./{secrets['HF_TOKEN']}.jsonl", env=secrets)

    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert refused.code == 2
    for secret in secrets.values():
        assert secret.encode() not in written and secret not in done.err + done.out + refused.err

    write_jsonl("train.jsonl", chats(9, start=1))
    result = trainer("replay", "run", "--output", "again")
    assert result.code == 2 and "the training data has changed" in result.err
