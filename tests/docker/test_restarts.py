"""Containers that are stopped, killed or cut off, and then resumed. Each run must end like one that met no trouble."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.docker import manual
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, checkpoints, column, manifest

RUN = Path("runs/zen-coder-flash-smoke")
# Without dropout, whose draws depend on the number of ranks.
OVERRIDES = ["plugins=[pace.py]", "adapter.dropout=0", "training.max_steps=8", "output.save_every=2"]
TRAIN = ["train", "zen-coder-flash", "--smoke", *OVERRIDES]


@pytest.fixture(scope="module")
def one_process(image, tmp_path_factory):
    """The same run, unbroken and outside Docker."""
    run = tmp_path_factory.mktemp("one-process") / "run"
    trainer(*TRAIN, "plugins=[]", f"output.dir={run}").ok()
    return run


@pytest.fixture(autouse=True)
def _workspace():
    Path.cwd().chmod(0o777)
    shutil.copy(Path(__file__).with_name("pace.py"), "pace.py")


def hold_at(step):
    Path(f"hold-at-{step}").touch()


def until_holding(engine, name, step):
    while not Path(f"holding-{step}").exists():
        assert engine.inspect(name)["State"]["Running"], engine.docker("logs", name).stdout
        time.sleep(1)


def release(step):
    Path(f"hold-at-{step}").unlink()


def assert_ends_with(engine, name, code):
    ended = int(engine.docker("wait", name, timeout=900).stdout)
    assert ended == code, engine.docker("logs", name).stdout


@pytest.mark.parametrize(
    ("user", "ranks"),
    [
        ("4321:4321", 1),
        pytest.param("4321:4321", 2, marks=pytest.mark.slow),
        pytest.param("10001:10001", 1, marks=pytest.mark.slow),
        pytest.param("0:0", 1, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_after_docker_stop_and_after_its_memory_limit(engine, image, one_process, user, ranks):
    options = ["--detach", "--stop-timeout=600", "--memory=3g", "--memory-swap=3g", "--network=none"]
    options += [f"--user={user}", f"--volume={Path.cwd()}:/workspace"]

    def start():
        return engine.docker("run", *options, image, *TRAIN, f"--nproc={ranks}", stderr=None).stdout.strip()

    hold_at(3)
    stopped = start()
    until_holding(engine, stopped, 3)
    stopping = subprocess.Popen(["docker", "stop", stopped], env=engine.environment, stdout=subprocess.DEVNULL)
    while "signal=15" not in engine.docker("events", "--since=0", "--until=0s", f"--filter=container={stopped}").stdout:
        time.sleep(0.1)
    time.sleep(1)  # for tini and the supervisor to pass the signal on
    release(3)
    assert stopping.wait() == 0
    assert_ends_with(engine, stopped, 143)
    assert "step-3" in checkpoints(RUN)

    Path("take-memory-at-5").touch()
    killed = start()
    assert_ends_with(engine, killed, 137 if ranks == 1 else 200)
    assert engine.inspect(killed)["State"]["OOMKilled"]

    Path("take-memory-at-5").unlink()
    assert_ends_with(engine, start(), 0)
    assert [start["step"] for start in manifest(RUN)["starts"]] == [0, 3, 4]
    assert (RUN / "final").stat().st_uid == int(user.partition(":")[0])
    assert_same_training(RUN, one_process)


@pytest.fixture
def network(engine):
    name = f"nodes-{os.urandom(4).hex()}"
    engine.docker("network", "create", "--subnet=10.99.0.0/24", name)
    yield name
    engine.remove_containers()
    engine.docker("network", "rm", name)


@pytest.mark.parametrize("strategy", ["zero3", pytest.param("ddp", marks=pytest.mark.slow)])
def test_two_nodes_resume_after_a_kill_and_after_a_cut_network(engine, image, one_process, network, strategy):
    """By the manual's command, but with an address for each container, as two machines have."""
    command = manual.sections()["Several machines"].rstrip().replace("--rm", "--detach --name node-$NODE")
    command = command.replace("--network host", f"--network {network} --ip 10.99.0.1$NODE")
    words = [*OVERRIDES, f"execution.strategy={strategy}", "execution.timeout_seconds=45"]
    Path("cache").mkdir()

    def start():
        engine.remove_containers()
        for node in "01":
            variables = {"NODE": node, "FIRST": "10.99.0.10", "IMAGE": image}
            engine.run("bash", "-c", f'{command} "$@"', "bash", *words, variables=variables)

    hold_at(3)
    start()
    until_holding(engine, "node-0", 3)
    engine.docker("kill", "node-1")
    release(3)
    assert_ends_with(engine, "node-0", 200)

    hold_at(5)
    start()
    until_holding(engine, "node-0", 5)
    engine.docker("network", "disconnect", network, "node-1")
    release(5)
    assert_ends_with(engine, "node-0", 200)
    assert_ends_with(engine, "node-1", 200)

    start()
    assert_ends_with(engine, "node-0", 0)
    assert_ends_with(engine, "node-1", 0)
    assert [start["step"] for start in manifest(RUN)["starts"]] == [0, 2, 4]
    assert set(column(RUN, "world_size")) == {2}
    assert_same_training(RUN, one_process)
