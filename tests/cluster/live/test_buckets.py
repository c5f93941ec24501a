"""Data, models and output.remote in a real S3 server, with faults in the middle of an upload."""

import gzip
import itertools
import json
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.cluster.live.control_plane import eventually
from tests.cluster.live.s3 import SECRET, serving
from tests.support import starts
from tests.support.processes import Process, trainer
from tests.support.runs import assert_same_adapter, manifest, steps, tiny_recipe
from trainer.model.loading.source import find_model
from trainer.recipe.schema import Model

_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with serving(tmp_path_factory.mktemp("s3")) as store:
            yield store


@pytest.fixture
def store(server):
    server.folder = f"team/run-{next(_numbers)}"
    server.relay.cutting = server.relay.stalling = None
    server.relay.hit.clear()
    return server


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    recipe = tiny_recipe(folder=folder, output={"save_every": 1, "keep": 2})
    trainer("train", recipe).ok()
    return recipe, folder / "run"


@pytest.fixture
def pod(store, unbroken):
    """Starts the same job on an empty disk."""

    def start(*words, target=starts.impatient, keep_disk=False, **variables):
        if not keep_disk:
            shutil.rmtree("run", ignore_errors=True)
        words = ["train", unbroken[0], "output.dir=run", f"output.remote=s3://{store.folder}", *words]
        return Process(*words, target=target, env=store.environment | variables)

    return start


def whole(store):
    return [
        int(name.split("/")[1][5:])
        for name in store.names(store.folder)
        if name.startswith("checkpoints/") and name.endswith("/state.json")
    ]


def status(store):
    return json.loads(store.get(f"{store.folder}/manifest.json"))["status"]


def test_a_pod_with_an_empty_disk_resumes_and_the_remote_keeps_what_the_disk_does(store, pod, unbroken):
    assert pod(STOP_AT="3").wait().code == 143 and whole(store) == [2, 3] and status(store) == "stopped"
    other = pod("training.seed=1").wait()
    assert other.code == 2 and "training.seed: 42 -> 1" in other.err
    resumed = pod().wait().ok()

    assert [start["step"] for start in manifest()["starts"]] == [0, 3]
    assert_same_adapter("run", unbroken[1])
    assert whole(store) == [5, 6] and status(store) == "finished"
    assert {name.split("/")[1] for name in store.names(store.folder) if "checkpoints/" in name} == {"step-5", "step-6"}
    assert "already finished" in pod().wait().ok().err
    assert_same_adapter("run", unbroken[1])
    logs = trainer("logs", f"s3://{store.folder}", env=store.environment).ok().out
    assert "Stopped by SIGTERM. Step 3 is saved" in logs and SECRET not in logs + resumed.err

    pod("--restart", "training.max_steps=1").wait().ok()
    assert whole(store) == [1]
    adapter = "final/adapter_model.safetensors"  # which is over the limit of one copy request, as set for tests
    assert store.get(f"{store.folder}/old-2/{adapter}") == (unbroken[1] / adapter).read_bytes()
    assert [request for request in store.relay.requests if request.startswith(f"GET /{store.folder}/{adapter}")]


def test_the_refusal_on_an_empty_disk_gives_a_command_that_goes_on_from_the_bucket(store, pod, unbroken):
    pod(STOP_AT="3").wait()
    refused = pod("training.learning_rate=1e-3").wait()
    [offered] = [shlex.split(line) for line in refused.err.splitlines() if "resume_from" in line]
    theirs = store.names(store.folder)
    assert trainer(*offered[1:], target=starts.impatient, env=store.environment | {"STOP_AT": "4"}).code == 143
    shutil.rmtree("run-2")
    trainer(*offered[1:], target=starts.impatient, env=store.environment).ok()

    rates = [line["learning_rate"] for line in steps(unbroken[1])]
    assert [line["learning_rate"] for line in steps("run-2")] == pytest.approx(rates[:3] + [r / 2 for r in rates[3:]])
    assert manifest("run-2")["lineage"][0]["run"] == f"s3://{store.folder}" and store.names(store.folder) == theirs
    assert [start["step"] for start in manifest("run-2")["starts"]] == [3, 4]


def test_a_pod_that_is_killed_in_an_upload_leaves_no_half_checkpoint(store, pod, unbroken):
    assert pod(STOP_AT="2").wait().code == 143
    store.relay.stalling = r"PUT \S+/step-[34]/tensors"
    killed = pod(STOP_AT="5", STOP_WITH=f"{signal.SIGKILL:d}", WAIT_FOR_GO="")
    killed.wait_until(lambda: store.relay.hit.is_set() and len(steps()) == 5)  # no step has waited for the upload
    Path("go").touch()
    assert killed.wait().code == -9 and whole(store) == [1, 2]

    store.relay.stalling = None
    assert "was killed without a word" in pod().wait().ok().err
    assert manifest()["starts"][-1]["step"] == 2 and whole(store) == [5, 6]
    assert_same_adapter("run", unbroken[1])


def test_an_upload_that_is_cut_is_repeated_and_a_run_does_not_succeed_without_its_result(store, pod, unbroken):
    store.relay.cutting = r"PUT \S+/(step-1/tensors|final/adapter_model)"
    running = pod(STOP_AT="2", STOP_WITH="0", WAIT_FOR_GO="")
    running.wait_until(lambda: "an upload failed" in running.err)
    assert whole(store) == []
    store.relay.cutting = r"PUT \S+/final/adapter_model"
    eventually(lambda: whole(store) == [1])
    Path("go").touch()
    result = running.wait()
    assert result.code == 200 and "lacks the end of this start" in result.err and status(store) == "running"

    store.relay.cutting = None
    pod(keep_disk=True).wait().ok()
    adapter = "final/adapter_model.safetensors"
    assert (
        status(store) == "finished" and store.get(f"{store.folder}/{adapter}") == (unbroken[1] / adapter).read_bytes()
    )


def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(store, pod, unbroken):
    pod(STOP_AT="3").wait()
    store.put(f"{store.folder}/checkpoints/step-3/tensors-00000.safetensors", b"rotten")
    assert "is damaged" in pod().wait().ok().err and manifest()["starts"][-1]["step"] == 2
    assert_same_adapter("run", unbroken[1])


def test_deaths_are_counted_across_empty_disks(pod):
    assert [pod(target=starts.killed_while_preparing).wait().code for _ in range(7)] == [-9] * 5 + [1, -9]


def test_a_store_that_refuses_is_final_and_one_that_is_down_is_not_taken_for_empty(store, pod):
    for words, variables in [([], {"AWS_SECRET_ACCESS_KEY": "wrong"}), ([], {"AWS_ACCESS_KEY_ID": "unknown"})]:
        refused = pod(*words, **variables).wait()
        assert refused.code == 2 and "AWS_ACCESS_KEY_ID" in refused.err and not Path("run").exists(), refused.err
    store.put(f"{store.folder}/final/model.bin", b"someone else's")
    assert "but is not a run" in pod().wait().err
    store.relay.cutting = "/"
    down = pod().wait()
    assert down.code == 1 and "cannot be reached" in down.err and "Trying again" in down.err and not steps()


def test_data_and_a_model_in_a_bucket_train_as_those_on_the_disk_do(store, unbroken):
    recipe, reference = unbroken
    for path in find_model(Model(name="miniature:llama")).folder.iterdir():
        store.put(f"{store.folder}/model/{path.name}", path.read_bytes())
    rows = Path(recipe).with_name("train.jsonl").read_bytes().splitlines(keepends=True)
    store.put(f"{store.folder}/data/part 1.jsonl", b"".join(rows[:4]))
    store.put(f"{store.folder}/data/part 2.jsonl.gz", gzip.compress(b"".join(rows[4:])))
    store.put(f"{store.folder}/eval.jsonl", Path(recipe).with_name("eval.jsonl").read_bytes())
    url = f"s3://{store.folder}"

    def run(command, data, *words):
        sources = [f"model.name={url}/model", f"data.train={url}/{data}", f"data.eval={url}/eval.jsonl"]
        return trainer(command, recipe, *sources, "output.dir=run", *words, env=store.environment)

    def previewed(data):
        return [json.loads(line)["source"] for line in run("preview", data, "--json").ok().out.splitlines()]

    assert len(previewed("data/")) == 9 and previewed("data/*.jsonl")[0].startswith(f"{url}/data/part 1.jsonl:")
    assert not [request for request in store.relay.requests if f"{store.folder}/model/model.safetensors" in request]
    run("train", "data/part*").ok()
    assert_same_adapter("run", reference)
    assert (
        manifest()["model"]["name"] == f"{url}/model" and manifest()["recipe"]["data"]["train"] == f"{url}/data/part*"
    )
    trainer("eval", "run", "--rows=0", env=store.environment | {"TRAINER_CACHE": "empty"}).ok()

    time.sleep(1)  # S3 tells times in seconds
    store.put(f"{store.folder}/data/part 1.jsonl", b"".join(reversed(rows[:4])))
    assert "the training data has changed" in run("train", "data/part*").err
    store.files.delete_file(f"{store.folder}/data/part 1.jsonl")
    assert len(previewed("data")) == 5
    absent = run("check", "absent.jsonl")
    assert absent.code == 2 and "there is nothing at" in absent.err
