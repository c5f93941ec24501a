"""What `make train` gives its container: GPUs, paths, servers on the host, credentials and signals."""

import base64
import json
import os
import pty
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from gcp_storage_emulator.server import create_server

from tests.docker.image import BUILD_ARGS, make
from tests.support.rewarded import rewarded_recipe
from tests.support.runs import checkpoints, manifest, steps, tiny_recipe
from tests.support.vllm_server import serving
from trainer.model.miniature.build import miniature_folder
from trainer.storage.buckets import Folder

NO_TOOLKIT = 'could not select device driver "" with capabilities: [[gpu]]'
REWARD = """
import os
from pathlib import Path

def judge(completion_ids, api_key):
    assert api_key == "key-of-the-judge" and "UNRELATED" not in os.environ
    assert Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_text() == "{}"
    return [ids[0] % 3 for ids in completion_ids]
"""


def train(engine, *words, **options):
    return make(engine, "train", *words, folder=Path.cwd(), **options)


def test_without_the_nvidia_runtime_it_trains_locally(engine, repository):
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/trainer").symlink_to("/bin/echo")
    Path(".venv/.base").touch()
    assert train(engine).stdout.endswith("(Docker has no NVIDIA runtime).\ntrain quickstart\n")


def test_with_the_nvidia_runtime_it_asks_docker_for_the_gpus(engine, repository):
    engine.configure(runtimes={"nvidia": {"path": "runc"}})
    try:
        while "nvidia" not in engine.docker("info", "--format={{.Runtimes}}").stdout:
            time.sleep(0.1)
        assert NO_TOOLKIT in train(engine, check=False).stdout
    finally:
        engine.configure(runtimes={})


def test_docker_1_never_leaves_a_machines_gpus_unused(engine, repository):
    Path("bin").mkdir()
    Path("bin/nvidia-smi").symlink_to("/bin/true")
    path = {"PATH": f"{Path.cwd()}/bin:{engine.environment['PATH']}"}
    assert NO_TOOLKIT in train(engine, "DOCKER=1", check=False, variables=path).stdout


def test_a_bad_recipe_gets_its_own_message_once(engine, repository):
    done = train(engine, "DOCKER=1", "ARGS=training.learning_rat=1", check=False)
    assert done.returncode and done.stdout.count("training.learning_rate") == 1, done.stdout[-2000:]


class _Mlflow(BaseHTTPRequestHandler):
    """Notes who calls, and refuses. The run goes on without its tracker."""

    def do_GET(self):
        self.server.callers.add(self.headers["Authorization"])
        self.send_error(403)

    def log_message(self, *_):
        pass


@contextmanager
def mlflow_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Mlflow) as server:
        server.callers = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def google_bucket(monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://127.0.0.1:9023")
    server = create_server("127.0.0.1", 9023, in_memory=True, default_bucket="team")
    server.start()
    try:
        yield Folder("gs://team", "bucket")
    finally:
        server.stop()


def test_servers_on_the_host_and_their_credentials_reach_the_run(engine, repository, monkeypatch):
    model = shutil.copytree(miniature_folder("llama"), "llama")
    Path("judge.py").write_text(REWARD)
    Path("../google key.json").write_text("{}")
    with engine.host_network(), serving(model) as vllm, mlflow_server() as mlflow, google_bucket(monkeypatch) as bucket:
        vllm.key = "key-of-the-server"
        rewarded_recipe(
            {"name": "judge.py:judge", "options": {"api_key": "${env:JUDGE_KEY}"}},
            objective={"sampler": "vllm"},
            model={"name": "./llama"},
            data={"train": "gs://team/train.jsonl"},
            execution={"vllm_url": vllm.url},
            output={"dir": "runs/served", "trackers": ["mlflow"]},
        )
        bucket.write("train.jsonl", Path("train.jsonl").read_bytes())
        variables = {
            "VLLM_API_KEY": vllm.key,
            "JUDGE_KEY": "key-of-the-judge",
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{mlflow.server_port}",
            "MLFLOW_TRACKING_USERNAME": "me",
            "MLFLOW_TRACKING_PASSWORD": "password-1",
            "STORAGE_EMULATOR_HOST": os.environ["STORAGE_EMULATOR_HOST"],
            "GOOGLE_APPLICATION_CREDENTIALS": "../google key.json",
            "UNRELATED": "1",
        }
        train(engine, "DOCKER=1", "RECIPE=tiny.yaml", variables=variables)
    assert manifest("runs/served")["status"] == "finished" and len(vllm.loaded) >= 3
    assert mlflow.callers == {"Basic " + base64.b64encode(b"me:password-1").decode()}


def test_ctrl_c_saves_a_run_whose_files_lie_outside_the_repository(engine, repository, tmp_path):
    """The recipe and its data have absolute paths, and runs/ is a link to another disk."""
    for name in ("inputs", "disk"):
        (tmp_path / name).mkdir()
    Path("runs").symlink_to(tmp_path / "disk")
    recipe = tiny_recipe(folder=tmp_path / "inputs", training={"max_steps": 10**5}, output={"dir": "runs/long"})
    words = ["train", "DOCKER=1", f"RECIPE={recipe}", f"BUILD_ARGS={BUILD_ARGS}"]
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shown = bytearray()

    def read():
        with suppress(OSError):
            while chunk := os.read(keyboard, 2**16):
                shown.extend(chunk)

    threading.Thread(target=read, daemon=True).start()
    with subprocess.Popen(["setsid", "--ctty", "make", *words], env=engine.environment, **streams) as process:
        os.close(terminal)
        while not steps("runs/long"):
            assert process.poll() is None, shown.decode()[-3000:]
            time.sleep(0.1)
        (container,) = engine.docker("ps", "--quiet").stdout.split()
        mounts = json.loads(engine.docker("inspect", "--format={{json .Mounts}}", container).stdout)
        os.write(keyboard, b"\x03")
        try:
            assert process.wait(300) == -signal.SIGINT
        finally:
            engine.remove_containers()
    assert checkpoints(tmp_path / "disk/long") == [f"step-{len(steps('runs/long'))}"], shown.decode()[-3000:]
    assert [mount["RW"] for mount in mounts if "/inputs/" in mount["Source"]] == [False] * 3
