"""Two pods of a rendered job are stopped and killed at different moments, and each is restarted on its own."""

import signal
import socket
from contextlib import suppress

import psutil
import pytest

from tests.cluster.jobs import Pods, container, render
from tests.support.processes import Process, free_port, trainer
from tests.support.runs import assert_same_training, column, manifest, steps

RECIPE = ["zen-coder-flash", "training.max_steps=24", "output.save_every=5", "adapter.dropout=0"]
RUN = "runs/zen-coder-flash-smoke"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone") / "run"
    trainer("train", *RECIPE, "--smoke", "execution.strategy=ddp", f"output.dir={run}").ok()
    return run


def _has_rank(pod):
    """The launcher has started a rank, which is still importing."""
    with suppress(psutil.Error):
        return any("LOCAL_RANK" in process.environ() for process in pod.descendants())
    return False


def interrupt(job, nodes, at, kill=False):
    """Then wait until those pods have been replaced."""
    before = {node: len(job.codes[node]) for node in nodes}
    job.run_until(lambda: len(steps(RUN)) >= at if isinstance(at, int) else all(map(_has_rank, job.pods)))
    for node in nodes:
        job.pods[node].kill() if kill else job.pods[node].signal(signal.SIGTERM)
    job.run_until(lambda: all(len(job.codes[node]) > before[node] for node in nodes))


def test_a_pytorchjob_survives_the_loss_of_either_pod_at_any_moment(alone):
    job = Pods(render(*RECIPE, "--nodes=2", "--smoke"))
    interrupt(job, [1], at="start-up")
    interrupt(job, [0], at=2)
    job.run_until(lambda: len(job.codes[1]) == 2)
    interrupt(job, [0], at="start-up")
    interrupt(job, [1], at=12, kill=True)
    job.finish()

    # A pod that is still starting up, and has met nobody, waits for its peer's replacement.
    assert job.codes == [[143, 143, 200, 0], [143, 143, 137, 0]], job.log
    assert set(column(RUN, "world_size")) == {2} and manifest(RUN)["status"] == "finished"
    assert_same_training(RUN, alone)


def test_a_first_node_that_waits_for_a_pending_peer_stops_on_sigterm():
    port = free_port()
    words, variables = container(render(*RECIPE, "--nodes=2", "--smoke"), 0, port)
    pod = Process(*words, env=variables)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    pod.wait_until(listens)
    pod.signal(signal.SIGTERM)
    assert pod.wait(seconds=30).code == 143


def test_a_trainjob_under_the_deepspeed_launcher_survives_a_suspension(alone):
    job = Pods(render(*RECIPE, "--nodes=2", "--smoke", "--kind=trainjob", "--launcher=deepspeed"))
    interrupt(job, [0, 1], at=2)
    job.finish()

    assert job.codes == [[143, 0], [143, 0]], job.log
    assert set(column(RUN, "world_size")) == {2} and manifest(RUN)["starts"][1]["step"] >= 2
    assert_same_training(RUN, alone)
