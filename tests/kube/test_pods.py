"""What a rendered job's command and environment do, run as processes. tests/cluster/test_restarts.py goes further."""

import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.kube.jobs import Pods, by_kind, container, render
from tests.support.processes import ROOT, trainer
from tests.support.runs import assert_same_training, column, manifest, steps

RUN = "runs/zen-coder-flash-smoke"


def test_two_pods_train_as_one_process_does_through_a_preemption():
    recipe = ["zen-coder-flash", "training.max_steps=8", "adapter.dropout=0"]
    job = Pods(render(*recipe, "--nodes=2", "--gpus=1"), "--smoke")
    job.run_until(lambda: steps(RUN))
    job.pods[1].signal(signal.SIGTERM)
    job.finish()

    assert job.codes == [[143, 0], [143, 0]], job.log
    assert set(column(RUN, "world_size")) == {2} and set(column(RUN, "strategy")) == {"zero3"}
    assert manifest(RUN)["starts"][1]["step"] >= 1 and manifest(RUN)["image"].startswith("recipe-trainer:")
    trainer("train", *recipe, "--smoke", "execution.strategy=ddp", "output.dir=alone").ok()
    assert_same_training(RUN, "alone")


def test_a_shipped_recipe_file_runs_without_the_files_that_it_extends():
    Path("base.yaml").write_text("extends: llama3-orpo\nadapter: {rank: 4}\n")
    Path("mine.yaml").write_text("extends: base.yaml\ntraining: {seed: 7}\n")
    objects = render("mine.yaml", "training.max_steps=1", "--smoke")
    for name in ("base.yaml", "mine.yaml"):
        Path(name).unlink()
    Pods(objects, nodes=1).finish()

    recipe = manifest("runs/mine-smoke")["recipe"]
    assert (recipe["adapter"]["rank"], recipe["training"]["seed"], recipe["objective"]["type"]) == (4, 7, "orpo")


class _PrivateHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)

    def log_message(self, *_):
        pass


def test_private_data_without_a_token_ends_the_job_for_good_and_names_the_secret():
    words, variables = container(by_kind((ROOT / "k8s/pytorchjob.yaml").read_text()))
    with HTTPServer(("127.0.0.1", 0), _PrivateHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        line = [sys.executable, "-m", "trainer", *words, "model.name=miniature:glm4_moe_lite"]
        done = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
        hub.shutdown()

    assert done.returncode == 2, done.stderr
    assert "hanzoai/zen-agentic-dataset-private" in done.stderr
    assert "kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=" in done.stderr
    assert not Path("runs").exists()
