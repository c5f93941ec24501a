"""gs:// addresses, against an emulator on loopback. test_buckets.py has the faults, on a real S3 server."""

import shutil
from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server

from tests.support import starts
from tests.support.processes import free_port, trainer
from tests.support.runs import assert_same_adapter, manifest, tiny_recipe
from trainer.storage.buckets import Folder


@pytest.fixture
def bucket(monkeypatch):
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")  # with that, the token is a made-up one
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="team")
    server.start()
    yield Folder("gs://team", "bucket")
    server.stop()


def test_a_run_on_data_in_a_bucket_resumes_from_there_on_an_empty_disk(bucket):
    recipe = tiny_recipe(output={"save_every": 1, "keep": 1})
    trainer("train", recipe, "output.dir=unbroken").ok()
    bucket.write("data/deep/train.jsonl", Path("train.jsonl").read_bytes())
    words = ["train", recipe, "data.train=gs://team/data", "output.remote=gs://team/run"]
    assert trainer(*words, target=starts.impatient, env={"STOP_AT": "3"}).code == 143
    shutil.rmtree("run")
    trainer(*words, target=starts.impatient).ok()

    assert [start["step"] for start in manifest()["starts"]] == [0, 3]
    assert_same_adapter("run", "unbroken")
    assert {name.split("/")[2] for name in bucket.list("run/checkpoints")} == {"step-6"}
    assert bucket.read("run/final/README.md") == Path("run/final/README.md").read_bytes()
