"""The manifests and the `k8s` commands against a real API server, scheduler and volume binder."""

import json
import re
from pathlib import Path

import pytest
import yaml

from scripts.manifests import MANIFESTS
from tests.cluster.jobs import by_kind, command, container_words, pod_spec, render_claim
from tests.cluster.live.control_plane import ControlPlane, eventually
from tests.cluster.live.namespace import Namespace, refused
from tests.cluster.test_render import AWKWARD
from tests.support.processes import ROOT, free_port

H200 = {"nvidia.com/gpu.product": "NVIDIA-H200"}
NEBIUS = {"node.kubernetes.io/instance-type": "gpu-h200-sxm"}
# What each file's nodes offer.
NODES = {
    "pytorchjob.yaml": (H200, {}),
    "job.yaml": (H200, {}),
    "pytorchjob-infiniband.yaml": (NEBIUS, {"rdma/shared_device": "63"}),
    "trainjob.yaml": (NEBIUS, {}),
    "pools/nebius.yaml": (NEBIUS, {}),
    "pools/gke.yaml": ({"cloud.google.com/gke-accelerator": "nvidia-h200-141gb"}, {"cpu": "223", "memory": "2800Gi"}),
    "pools/eks.yaml": ({"node.kubernetes.io/instance-type": "p5en.48xlarge"}, {"cpu": "191", "memory": "1900Gi"}),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_applies_strictly_and_its_pods_are_scheduled_on_8_gpu_nodes(space, name):
    path, nodes = ROOT / "k8s" / name, 2 if "infiniband" in name else 1
    if "infiniband" in name:
        space.enforce("privileged")
    space.provide_volume(MANIFESTS[name].name)
    files = [f"--filename={file}" for file in (ROOT / "k8s" / MANIFESTS[name].claim_file, path)]
    assert space.kubectl("apply", "--validate=strict", *files).stderr == ""
    stored = {item["kind"]: item for item in space.get(*files)["items"]}
    labels, offers = NODES[name]
    space.add_node("small", labels, gpus=4, **offers)
    space.add_node("other", {"nvidia.com/gpu.product": "NVIDIA-A100"}, **offers)
    fitting = {space.add_node(f"h200-{node}", labels, **offers) for node in range(nodes)}

    for node in range(nodes):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{node}"}, "spec": pod_spec(stored, node)}
        assert space.kubectl("create", "--dry-run=server", "--filename=-", given=pod).stderr == ""
        space.kubectl("create", "--filename=-", given=pod)
    assert {space.node_of(f"pod-{node}") for node in range(nodes)} == fitting
    if "TrainingRuntime" in stored:  # JobSet makes a Job of this
        (part,) = stored["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
        space.create("Job", "nodes", version="batch/v1", spec=part["template"]["spec"])
    space.kubectl("delete", f"--filename={path}")
    assert "deletionTimestamp" not in space.get("persistentvolumeclaim", MANIFESTS[name].name)["metadata"]


def test_kubectl_reads_a_rendered_job_as_submit_sends_it(space):
    words = ["quickstart", *AWKWARD, "--name=y", "--queue=1e3"]
    Path("job.yaml").write_text(command("k8s", "render", *words).ok().out)
    space.kubectl("apply", "--validate=strict", "--filename=job.yaml")
    applied = space.get("pytorchjob", "y")
    space.k8s("delete", "y").ok()
    space.k8s("submit", *words).ok()

    assert space.get("pytorchjob", "y")["spec"] == applied["spec"]
    assert container_words({"PyTorchJob": applied}) == ["train", "quickstart", *AWKWARD]


@pytest.mark.parametrize(
    ("kind", "parts"), [("PyTorchJob", []), ("TrainJob", ["TrainingRuntime/mine"]), ("Job", ["Service/mine"])]
)
def test_the_documented_role_takes_a_job_from_submit_to_delete_and_the_claim_stays(space, kind, parts):
    space.grant_documented_role()
    Path("mine.yaml").write_text("extends: quickstart\ntraining: {seed: 7}\n")

    def k8s(*words):
        return space.k8s(*words, "--context=member")

    def state():
        (listed,) = json.loads(k8s("list", "--json").ok().out)
        assert json.loads(k8s("status", "mine", "--json").ok().out).items() >= listed.items()
        return listed["state"]

    submit = ["submit", "mine.yaml", f"--kind={kind.lower()}", "--image=registry.example.com/trainer:1"]
    assert "Nothing was created" in k8s(*submit, "--dry-run").ok().err and space.names() == set()
    assert "Warning" not in k8s(*submit).ok().err
    assert space.names() == {f"{kind}/mine", "PersistentVolumeClaim/mine", "ConfigMap/mine-recipe", *parts}
    assert yaml.safe_load(space.get("configmap", "mine-recipe")["data"]["recipe.yaml"])["training"]["seed"] == 7
    refused(k8s("submit", "mine.yaml"), 'A job named "mine" exists', "--name")
    assert state() == "Pending" and re.search(f"mine +{kind} +Pending +1", k8s("list").out)
    assert ("operator has not acted" in k8s("status", "mine").out) == (kind != "Job")
    k8s("suspend", "mine").ok()
    assert state() == "Suspended"
    refused(k8s("logs", "mine"), "It is suspended")
    k8s("resume", "mine").ok()
    assert state() == "Pending"
    k8s("delete", "mine").ok()
    assert space.names() == {"PersistentVolumeClaim/mine"}
    assert "deletionTimestamp" not in space.get("persistentvolumeclaim", "mine")["metadata"]
    assert "existing claim mine" in k8s(*submit).ok().err


def test_a_recipe_left_by_kubectl_delete_is_replaced(space):
    Path("mine.yaml").write_text("extends: quickstart\n")
    space.k8s("submit", "mine.yaml").ok()
    space.kubectl("delete", "pytorchjob", "mine")
    space.k8s("submit", "mine.yaml", "output.keep=9").ok()
    assert "keep: 9" in space.get("configmap", "mine-recipe")["data"]["recipe.yaml"]


def test_status_names_a_missing_claim_with_the_command_that_makes_it(space):
    space.enforce("baseline")
    Path("job.yaml").write_text(command("k8s", "render", "quickstart", "--nodes=2", "--pool=nebius").ok().out)
    space.kubectl("apply", "--filename=job.yaml")
    said = space.k8s("status", "quickstart").ok().out
    (line,) = re.findall(r"The claim quickstart is missing.* trainer (.*) \| kubectl apply -f -", said)
    space.kubectl("apply", "--filename=-", given=yaml.safe_load(command(*line.split()).ok().out))

    claim = space.get("persistentvolumeclaim", "quickstart")["spec"]
    assert (claim["accessModes"], claim["storageClassName"]) == (["ReadWriteMany"], "csi-mounted-fs-path-sc")
    assert "over TCP" in said and "missing" not in space.k8s("status", "quickstart").ok().out


def test_a_queued_job_is_suspended_through_its_kueue_workload(space):
    space.k8s("submit", "quickstart", "--queue=research").ok()
    assert "is Kueue installed?" in space.k8s("status", "quickstart").ok().out
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "kueue.x-k8s.io", "scope": "Namespaced", "names": {"kind": "Workload", "plural": "workloads"}}
    spec["versions"] = [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}]
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    approval = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
    crd["metadata"] = {"name": "workloads.kueue.x-k8s.io", "annotations": approval}
    space.kubectl("create", "--filename=-", given=crd)
    eventually(lambda: space.kubectl("get", "workloads", check=False).returncode == 0)
    labels = {"kueue.x-k8s.io/job-uid": space.get("pytorchjob", "quickstart")["metadata"]["uid"]}
    space.create("Workload", "queued", labels, "kueue.x-k8s.io/v1beta2", spec={"active": True})

    space.k8s("suspend", "quickstart").ok()
    assert not space.get("workload", "queued")["spec"]["active"]
    assert "held out of the queue research" in space.k8s("status", "quickstart").out
    space.k8s("resume", "quickstart").ok()
    assert space.get("workload", "queued")["spec"]["active"]
    assert space.get("pytorchjob", "quickstart")["spec"]["runPolicy"]["suspend"]  # lifting that is Kueue's part


def test_data_on_a_volume_needs_a_claim_that_exists_and_can_serve_every_node(space):
    submit = ["submit", "quickstart", "data.train=/workspace/data/rows.jsonl"]
    refused(space.k8s(*submit), "new and empty", "trainer k8s cp")
    refused(space.k8s(*submit, "--claim=corpus"), 'no claim "corpus"')
    space.kubectl("apply", "--validate=strict", "--filename=-", given=render_claim("corpus"))
    refused(space.k8s(*submit, "--claim=corpus", "--nodes=2", "--kind=job"), "not ReadWriteMany")
    space.k8s(*submit, "--claim=corpus").ok()
    assert space.names() == {"PersistentVolumeClaim/corpus", "PyTorchJob/quickstart"}


def test_what_the_server_would_refuse_later_is_refused_before_anything_is_created(space):
    Path("pool.yaml").write_text("extends: plain\ntolerations: [{operator: Sometimes}]\n")
    refused(space.k8s("submit", "quickstart", "--pool=pool.yaml"), "refuses the Pod", "Sometimes")
    refused(space.k8s("submit", "quickstart", "--nodes=2"), "baseline Pod Security level")
    space.enforce("baseline")
    refused(space.k8s("submit", "quickstart", "--nodes=2", "--infiniband"), "privileged Pod Security level")
    assert space.names() == set()
    space.k8s("submit", "quickstart", "--nodes=2").ok()


def test_objects_that_are_not_the_jobs_own_are_left_alone(space):
    objects = by_kind((ROOT / "k8s/pytorchjob.yaml").read_text())
    space.create("PersistentVolumeClaim", "quickstart", spec=render_claim("quickstart")["spec"])
    space.create("PyTorchJob", "theirs", version="kubeflow.org/v1", spec=objects["PyTorchJob"]["spec"])
    space.create("ConfigMap", "mine-recipe")
    space.create("Service", "web", spec={"clusterIP": "None"})
    before = space.names()
    Path("mine.yaml").write_text("extends: quickstart\n")

    refused(space.k8s("submit", "quickstart"), "was not made for this job")
    refused(space.k8s("submit", "mine.yaml"), 'A ConfigMap named "mine-recipe" exists')
    refused(space.k8s("submit", "quickstart", "--name=web", "--kind=job"), 'A Service named "web" exists')
    refused(space.k8s("submit", "quickstart", "--name=theirs"), 'A PyTorchJob named "theirs" exists')
    refused(space.k8s("delete", "theirs"), "Manage it with kubectl")
    assert space.k8s("list", "--json").out == "[]\n" and space.names() == before


def test_missing_rights_names_and_namespaces_get_plain_messages(space):
    for words in (["submit", "quickstart"], ["list"], ["status", "quickstart"], ["delete", "quickstart"]):
        refused(space.k8s(*words, "--context=stranger"), "You lack a right", "pytorchjobs")
    for verb in ("status", "logs", "suspend", "resume", "delete"):
        refused(space.k8s(verb, "absent"), 'There is no job "absent"')
    refused(space.k8s("status", "a b?c"), 'There is no job "a b?c"')
    refused(space.k8s("list", "--context=absent"), "kubectl config get-contexts")
    environment = {"KUBECONFIG": str(space.plane.kubeconfig)}
    refused(command("k8s", "submit", "quickstart", "-n", "absent", env=environment), 'no namespace "absent"')


def test_a_cluster_out_of_reach_gets_a_plain_message(plane):
    config = plane.kubeconfig.read_text().replace("cert.pem", str(plane.folder / "cert.pem"))
    cases = {
        "cannot be reached at https://127.0.0.1": re.sub(r"127.0.0.1:\d+", f"127.0.0.1:{free_port()}", config),
        "certificate verify failed": re.sub(r".*certificate-authority.*\n", "", config),
        "Log in again": re.sub(r"token: .*", "token: expired", config),
        "names no server": re.sub(r".*server:.*\n", "", config),
        "cannot be used": "clusters: [",
    }
    refused(command("k8s", "list", env={"KUBECONFIG": "kubeconfig"}), "There is no kubeconfig")
    for message, content in cases.items():
        Path("kubeconfig").write_text(content)
        refused(command("k8s", "list", env={"KUBECONFIG": "kubeconfig"}), message)


def test_a_cluster_without_the_operator_advises_a_plain_job_which_every_command_then_serves(tmp_path):
    with ControlPlane(tmp_path) as plane:
        space = Namespace(plane.start(), "bare")
        refused(space.k8s("submit", "quickstart"), "no CRD for PyTorchJob", "--kind job", "training operator")
        refused(space.k8s("submit", "quickstart", "--kind=trainjob"), "no CRD for TrainJob", "Kubeflow Trainer")
        assert space.k8s("list", "--json").ok().out == "[]\n"
        space.k8s("submit", "quickstart", "--kind=job", "--nodes=2").ok()
        assert space.status("quickstart").items() >= {"kind": "Job", "nodes": 2, "step": None}.items()
        space.k8s("run", "quickstart", after=["--", "eval", "runs/quickstart"]).ok()
        space.k8s("delete", "quickstart").ok()
