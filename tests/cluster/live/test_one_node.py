"""Jobs of one pod on a real kubelet, with the image's entrypoint and the manifests' own security contexts."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

from tests.cluster.jobs import pod_spec
from tests.cluster.live.namespace import PACING, cpu_pool, refused
from tests.cluster.live.node import ADDRESS, IMAGE, socket_in_network_of
from tests.cluster.live.training_operator import operating
from tests.support.processes import ROOT, trainer
from tests.support.runs import assert_same_training, column, manifest, steps, tiny_recipe
from trainer import __version__


def apply_shipped(live, file, *more_words):
    """With this node's image and sizes, and `more_words` after the recipe's name."""
    text = (ROOT / "k8s" / file).read_text().replace(f"recipe-trainer:{__version__}", IMAGE)
    objects = {item["kind"]: item for item in yaml.safe_load_all(text)}
    (container,) = pod_spec(objects)["containers"]
    container["args"] += more_words
    container["resources"] = {"requests": {"cpu": "1"}, "limits": {"memory": "4Gi"}}
    for entry in container["env"]:
        entry |= {"TRAINER_GPUS": {"value": "0"}, "PET_NPROC_PER_NODE": {"value": "1"}}.get(entry["name"], {})
    if "PyTorchJob" in objects:
        objects["PyTorchJob"]["spec"]["nprocPerNode"] = "1"
    Path(file).write_text(yaml.safe_dump_all(objects.values()))
    live.kubectl("apply", f"--filename={file}")


def test_the_shipped_pytorchjob_finishes_its_smoke_run_which_outlives_kubectl_delete(live):
    run = live.volume("zen-coder-flash") / "runs/zen-coder-flash-smoke"
    live.kubectl("apply", f"--filename={ROOT}/k8s/claims/zen-coder-flash.yaml")
    with operating(live):
        apply_shipped(live, "pytorchjob.yaml", "--smoke")
        assert live.until(lambda: live.exit_codes("zen")) == [0]
    assert "Finished 4 steps" in live.k8s("logs", "zen-coder-flash").ok().out
    live.kubectl("delete", "--filename=pytorchjob.yaml")

    live.until(lambda: live.names() == {"PersistentVolumeClaim/zen-coder-flash"})
    assert (manifest(run)["status"], manifest(run)["image"], len(steps(run))) == ("finished", IMAGE, 4)
    assert (run / "final").stat().st_uid == 10001


class _PrivateHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)

    def log_message(self, *_):
        pass


def test_the_shipped_job_waits_for_its_claim_and_without_a_token_fails_for_good_and_names_the_secret(live):
    with HTTPServer((ADDRESS, 0), _PrivateHub, bind_and_activate=False) as hub, ThreadPoolExecutor(1) as thread:
        hub.socket.close()
        hub.socket = thread.submit(socket_in_network_of, live.plane.pid).result()
        hub.socket.bind((ADDRESS, 8080))
        hub.server_activate()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"--from-literal=HF_ENDPOINT=http://{ADDRESS}:8080"
        live.kubectl("create", "secret", "generic", "trainer-secrets", endpoint)
        apply_shipped(live, "job.yaml", "model.name=miniature:glm4_moe_lite")
        assert "The claim zen-coder-flash is missing" in live.k8s("status", "zen-coder-flash").ok().out
        live.kubectl("apply", f"--filename={ROOT}/k8s/claims/zen-coder-flash.yaml")
        live.until(lambda: "has no volume yet" in live.k8s("status", "zen-coder-flash").ok().out)
        live.volume("zen-coder-flash")
        followed = live.k8s("logs", "--follow", "zen-coder-flash")
        hub.shutdown()

    assert followed.code == 1 and "hanzoai/zen-agentic-dataset-private" in followed.out, followed
    said = live.k8s("status", "zen-coder-flash").ok().out
    assert "zen-coder-flash: Failed" in said and "Exit code 2: the recipe, the data or the machine is unfit" in said
    assert "kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=" in said
    assert len(live.pods("zen")) == 1
    refused(live.k8s("resume", "zen-coder-flash"), "has failed", "trainer k8s delete zen-coder-flash")


def test_status_says_why_a_pod_waits(live):
    live.volume("large")
    live.submit("quickstart", "--name=large", "--kind=job")
    live.until(lambda: "Insufficient cpu" in live.k8s("status", "large").ok().out)
    live.volume("unknown")
    live.k8s("submit", "quickstart", "--name=unknown", "--kind=job", "--smoke", f"--image={ADDRESS}:1/absent:1").ok()
    live.until(lambda: "name it with --image" in live.k8s("status", "unknown").ok().out)
    refused(live.k8s("logs", "unknown"), "has no log", "Image")


def test_a_job_survives_a_deleted_pod_a_suspension_and_running_out_of_memory(live):
    Path("data").mkdir()
    output = {"dir": "runs/mine", "save_every": 2, "log_every": 1}
    tiny_recipe(folder="data", training={"epochs": 4}, output=output)
    Path("mine.yaml").write_text("extends: data/tiny.yaml\nname: mine\n")  # neither file is on the volume
    volume, pool = live.volume("mine"), cpu_pool(memory_gib=3)
    run, data = volume / "runs/mine", ["data.train=/workspace/data/train.jsonl", "data.eval=/workspace/data/eval.jsonl"]
    for name in ("train", "eval"):
        live.k8s("cp", f"data/{name}.jsonl", "mine:data/", f"--image={IMAGE}").ok()
    for name in ("hold-at-2", "hold-at-3", "hold-at-5", "leak-at-9", "hold-at-11"):
        (volume / name).touch()
    live.submit("mine.yaml", *data, PACING, pool, "--kind=job")
    follower, relay = live.follow_through_a_relay("mine")

    live.until(lambda: "step 1/12" in follower.out)
    relay.cut()
    (volume / "hold-at-2").unlink()
    live.until_held("mine", 3)
    status = live.status("mine")
    assert (status["state"], status["step"], status["steps"]) == ("Running", 2, 12) and status["seconds_left"] >= 0
    assert status["loss"] == round(column(run, "loss")[1], 4)
    assert re.search(r"step 2 of 12, loss \d\.\d{4}, \d+:\d\d:\d\d left", live.k8s("status", "mine").ok().out)
    live.k8s("cp", "mine:runs/mine", "so-far").ok()
    assert steps("so-far") == steps(run)
    live.until(lambda: "step 2/12" in follower.out)
    live.delete_pod("mine-0")
    live.until_held("mine", 5)
    live.k8s("suspend", "mine").ok()
    live.until(lambda: not live.pods("mine-0"))
    assert live.status("mine")["state"] == "Suspended"
    live.k8s("resume", "mine").ok()
    live.until(lambda: "OOMKilled, since the pod ran out of host memory" in live.k8s("status", "mine").ok().out)
    live.until_held("mine", 11)
    assert "The last start here was killed without a word" in live.k8s("status", "mine").ok().out
    (volume / "hold-at-11").unlink()
    followed = follower.wait(seconds=900).ok()

    assert live.exit_codes("mine-0") == [143, 143, 137, 0]
    assert [int(step) for step in re.findall(r"^step (\d+)/12", followed.out, re.MULTILINE)] == list(range(1, 13))
    assert "may be missing" not in followed.err
    assert live.status("mine").items() >= {"state": "Succeeded", "step": 12, "seconds_left": None}.items()
    assert live.k8s("logs", "mine", "--tail=1").ok().out == followed.out.splitlines(True)[-1]
    refused(live.k8s("logs", "mine", "--node=1"), "1 node(s)")
    assert live.k8s("logs", "mine", "--saved").ok().out.count("==> logs/") == 4
    trainer("train", "mine.yaml", "output.dir=alone").ok()
    assert_same_training(run, "alone")

    evaluated = live.k8s("run", "mine", "--gpus=0", "--follow", after=["--", "eval", "runs/mine"]).ok()
    assert f"{column(run, 'eval_loss')[-1]:.4f}" in evaluated.out and (run / "eval.json").is_file()


def test_a_pod_gets_googles_credentials_and_other_values_from_the_secret(live):
    Path("key.json").write_text(json.dumps({"type": "service_account"}))
    values = ["--from-file=google-credentials.json=key.json", "--from-literal=MLFLOW_TRACKING_URI=http://tracker"]
    live.kubectl("create", "secret", "generic", "trainer-secrets", *values, "--from-literal=UNRELATED=1")
    Path("look.py").write_text(
        "import os, pathlib\n"
        "(pathlib.Path.home() / '.config/other').mkdir()\n"
        "key = pathlib.Path.home() / '.config/gcloud/application_default_credentials.json'\n"
        "print('seen', key.read_text(), os.environ['MLFLOW_TRACKING_URI'], os.environ.get('UNRELATED'), flush=True)\n"
        "os._exit(0)\n"
    )
    live.volume("mine")
    words = ["prepare", "quickstart", "data.train=gs://team/rows.jsonl", "output.trackers=[mlflow]", "plugins=look.py"]
    done = live.k8s("run", "mine", f"--image={IMAGE}", "--cpus=1", "--memory=2", "-f", after=["--", *words]).ok()
    assert 'seen {"type": "service_account"} http://tracker None' in done.out
