"""Jobs of two real pods, which find each other by the cluster's DNS and share a volume."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.cluster.live.namespace import PACING, cpu_pool
from tests.cluster.live.node import IMAGE, socket_in_network_of
from tests.cluster.live.training_operator import operating
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, column, manifest, steps

RECIPE = ["zen-coder-flash", "training.max_steps=8", "output.save_every=2", "adapter.dropout=0"]
RUN = "runs/zen-coder-flash-smoke"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone") / "run"
    trainer("train", *RECIPE, "--smoke", "execution.strategy=ddp", f"output.dir={run}").ok()
    return run


def assert_trained_as_one_process(run, alone):
    assert set(column(run, "world_size")) == {2} and set(column(run, "strategy")) == {"zero3"}
    assert manifest(run)["status"] == "finished"
    assert_same_training(run, alone)


def test_a_pytorchjob_survives_a_lost_worker_and_a_deleted_master(live, alone):
    volume = live.volume("two")
    for name in ("hold-at-3", "hold-at-6"):
        (volume / name).touch()
    live.enforce("baseline")
    with operating(live):
        live.submit(*RECIPE, PACING, "--name=two", "--nodes=2", "--smoke")
        live.until_held("two", 3)
        live.kill_pod("two-worker")
        (volume / "hold-at-3").unlink()
        live.until_held("two", 6)
        live.delete_pod("two-master")
        live.until(lambda: live.exit_codes("two").count(0) == 2)

    assert live.exit_codes("two-master") == [200, 143, 0] and live.exit_codes("two-worker") == [137, 143, 0]
    assert live.k8s("logs", "two", "--node=1", "--saved").ok().out.count("-node-1.log <==") == 3
    assert_trained_as_one_process(volume / RUN, alone)


def test_a_plain_job_under_the_deepspeed_launcher_survives_a_suspension_and_the_loss_of_its_first_node(live, alone):
    volume = live.volume("two")
    for name in ("hold-at-3", "hold-at-6"):
        (volume / name).touch()
    submitted = live.submit(*RECIPE, PACING, "--name=two", "--nodes=2", "--smoke", "--kind=job", "--launcher=deepspeed")
    live.until_held("two", 3)
    assert "over TCP" in submitted.err and "over TCP" in live.k8s("status", "two").ok().out
    live.k8s("suspend", "two").ok()
    live.until(lambda: all("deletionTimestamp" in pod["metadata"] for pod in live.pods("two")))
    live.k8s("resume", "two").ok()  # while the old pods are still saving
    live.until_held("two", 6)
    live.kill_pod("two-0")
    (volume / "hold-at-6").unlink()
    live.until_state("two", "Succeeded")

    assert live.exit_codes("two-0") == [143, 137, 0] and live.exit_codes("two-1") == [143, 200, 0]
    assert_trained_as_one_process(volume / RUN, alone)


def test_a_first_node_that_waits_for_a_pending_peer_stops_when_the_job_is_suspended(live):
    live.volume("two")
    live.enforce("baseline")
    live.submit(*RECIPE, "--name=two", "--nodes=2", "--smoke")
    nowhere = {"Worker": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "absent"}}}}}
    patch = json.dumps({"spec": {"pytorchReplicaSpecs": nowhere}})
    live.kubectl("patch", "pytorchjob", "two", "--type=merge", f"--patch={patch}")
    with operating(live):
        address = live.running_pod("two-master")["status"]["podIP"]

        def listens():
            with ThreadPoolExecutor(1) as thread, thread.submit(socket_in_network_of, live.plane.pid).result() as probe:
                return probe.connect_ex((address, 23456)) == 0

        live.until(listens)
        live.k8s("suspend", "two").ok()
        live.until(lambda: not live.pods("two"))
    assert live.exit_codes("two-master") == [143]


@pytest.mark.slow
def test_a_real_model_trains_on_two_pods_through_the_loss_of_one_and_its_result_is_fetched(live, smol, shared):
    volume, pool = live.volume("stocks"), cpu_pool()
    rows, held_out = (shared / "data" / f"stock_toolcall_{split}.jsonl" for split in ("train", "valid"))
    model = snapshot_download(smol, allow_patterns="config.json")
    for source, target in {model: "stocks:model", rows: "stocks:train.jsonl"}.items():
        live.k8s("cp", source, target, f"--image={IMAGE}", "--nodes=2").ok()
    Path("stocks.yaml").write_text(
        "model: {name: /workspace/model}\n"
        "data: {train: /workspace/train.jsonl, eval_fraction: 0}\n"
        "training: {max_steps: 4, batch_size: 8, learning_rate: 1e-3, warmup: 0}\n"
        "execution: {strategy: zero3}\n"
        "output: {save_every: 2}\n"
    )
    (volume / "hold-at-3").touch()
    live.submit("stocks.yaml", PACING, pool, "--nodes=2", "--kind=job")
    live.until_held("stocks", 3)
    live.kill_pod("stocks-1")
    (volume / "hold-at-3").unlink()
    live.until_state("stocks", "Succeeded")
    live.k8s("cp", "stocks:runs/stocks", ".").ok()

    assert live.exit_codes("stocks-0") == [200, 0] and live.exit_codes("stocks-1") == [137, 0]
    assert [start["step"] for start in manifest("stocks")["starts"]] == [0, 2]
    assert [(line["step"], line["world_size"], line["strategy"]) for line in steps("stocks")] == [
        (step, 2, "zero3") for step in (1, 2, 3, 4)
    ]
    assert all(line["computed_tokens"] < 0.7 * line["tokens"] for line in steps("stocks"))
    evaluated = trainer("eval", "stocks/final", f"model.name={model}", "--rows=0", f"--data={held_out}", "--json").ok()
    result = json.loads(evaluated.out)
    assert result["tuned"]["loss"] < result["base"]["loss"]
