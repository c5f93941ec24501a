"""A company's pool file, storage classes, and plain Jobs on a run's volume, against a real API server."""

import json
from pathlib import Path

import pytest

from tests.cluster.jobs import container, pod_spec
from tests.cluster.live.control_plane import eventually
from tests.cluster.live.namespace import Kubelet
from tests.cluster.live.test_kubernetes import H200, documented, refused
from tests.support.processes import Process, trainer

POOL = """
extends: plain
service_account: research
priority_class: system-cluster-critical
labels: {cost-centre: 4711, audited: true}
annotations: {example.com/owner: "a: b"}
volumes: [{name: corpus, persistentVolumeClaim: {claimName: corpus}}]
volume_mounts: [{name: corpus, mountPath: /corpus, readOnly: true}]
"""


def plain_job(space, *words, command):
    """Returns the name and the pod of the Job that `k8s run` makes."""
    name = space.k8s("run", *words, after=["--", *command]).ok().out.strip()
    return name, space.get("job", name)["spec"]["template"]["spec"]


@pytest.mark.parametrize("kind", ["pytorchjob", "trainjob"])
def test_a_pools_rules_reach_every_pod_and_the_plain_jobs_beside_it(space, kind):
    Path("pool.yaml").write_text(POOL)
    words = ["submit", "quickstart", "data.train=/corpus/rows.jsonl", "--pool=pool.yaml", f"--kind={kind}"]
    refused(space.k8s(*words, "output.dir=/corpus/run"), "is not on the volume")
    space.k8s(*words, "--image=r.example.com/trainer:1").ok()
    stored = {item["kind"]: item for item in space.get("pytorchjobs,trainjobs,trainingruntimes,pvc")["items"]}
    name, beside = plain_job(space, "quickstart", command=["eval", "runs/quickstart", "--json"])

    assert all(item["metadata"]["labels"]["cost-centre"] == "4711" for item in stored.values())
    for pod in (pod_spec(stored), beside):
        assert (pod["serviceAccountName"], pod["priorityClassName"]) == ("research", "system-cluster-critical")
        assert {"name": "corpus", "mountPath": "/corpus", "readOnly": True} in pod["containers"][0]["volumeMounts"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == "quickstart"
    metadata = space.get("job", name)["spec"]["template"]["metadata"]
    assert metadata["labels"].items() >= {"sidecar.istio.io/inject": "false", "audited": "true"}.items()
    assert metadata["annotations"]["example.com/owner"] == "a: b"
    (own,) = beside["containers"]
    assert (own["image"], own["args"]) == ("r.example.com/trainer:1", ["eval", "runs/quickstart", "--json"])
    assert own["resources"]["requests"] == {"cpu": "8", "memory": "100Gi", "nvidia.com/gpu": "1"}


def test_submit_warns_of_a_missing_storage_class_unless_the_job_needs_no_claim(space):
    assert "no default storage class" in space.k8s("submit", "quickstart", "--dry-run").ok().err
    assert 'no storage class "gp3"' in space.k8s("submit", "quickstart", "--dry-run", "--pool=eks").ok().err
    assert "storage class" not in space.k8s("submit", "quickstart", "output.remote=s3://team/run").ok().err
    assert space.names() == {"PyTorchJob/quickstart"}
    refused(space.k8s("run", "quickstart", after=["--", "eval", "runs/quickstart"]), "its run is in s3://team/run")
    space.create("StorageClass", space.name, version="storage.k8s.io/v1", provisioner="example.com/none")
    try:
        space.kubectl("annotate", "storageclass", space.name, "storageclass.kubernetes.io/is-default-class=true")
        assert "storage class" not in space.k8s("submit", "quickstart", "--dry-run", "--name=other").ok().err
    finally:
        space.kubectl("delete", "storageclass", space.name)


def test_data_is_prepared_without_a_gpu_on_the_claim_that_the_job_then_uses(space):
    role = documented("Role")
    space.kubectl("apply", "--filename=-", given=role)
    space.kubectl("create", "rolebinding", "member", f"--role={role['metadata']['name']}", "--user=member")
    Path("mine.yaml").write_text("extends: quickstart\nmodel: {name: 'miniature:llama'}\n")
    refused(space.k8s("run", "mine", after=["--", "eval", "runs/mine"]), "neither a job nor a claim")
    refused(space.k8s("run", "mine", after=["--", "train", "mine.yaml"]), "trainer k8s submit")
    space.k8s("run", "mine", "--dry-run", after=["--", "prepare", "mine.yaml"]).ok()
    assert space.names() == set()
    name, pod = plain_job(space, "mine", "--context=member", command=["prepare", "mine.yaml", "data.max_examples=9"])

    assert "nvidia.com/gpu" not in pod["containers"][0]["resources"]["limits"] and "affinity" not in pod
    template = {"Master": {"replicas": 1, "template": {"spec": pod}}}
    objects = {"PyTorchJob": {"spec": {"pytorchReplicaSpecs": template, "nprocPerNode": 1}}}
    words, variables = container(objects | {"ConfigMap": space.get("configmap", f"{name}-recipe")})
    Path("mine.yaml").rename("moved.yaml")
    trainer(*words, env=variables).ok()
    assert any(Path("cache/recipe-trainer").iterdir())

    (listed,) = json.loads(space.k8s("list", "--json", "--context=member").ok().out)
    assert (listed["name"], listed["kind"], listed["state"]) == (name, "Job", "Pending")
    space.k8s("delete", name, "--context=member").ok()
    assert "existing claim mine" in space.k8s("submit", "moved.yaml", "--name=mine", "output.remote=s3://a/b").ok().err


def test_status_and_saved_logs_show_how_a_deleted_pod_died(space):
    with Kubelet(space.plane) as kubelet:
        node = space.add_node("h200", H200, kubelet_port=kubelet.server_port)
        space.k8s("submit", "quickstart").ok()
        space.provide_volume("quickstart")
        (pod,) = space.create_pods("quickstart")
        space.node_of(pod)
        space.set_container(pod, "Running", running={})
        kubelet.lines = ["The last start here ended with code 200: A GPU of node 7 has failed", "step 3"]
        assert "  The last start here ended with code 200" in space.k8s("status", "quickstart").ok().out

        words = ["k8s", "logs", "--saved", "quickstart", "-n", space.name]
        reader = Process(*words, env={"KUBECONFIG": str(space.plane.kubeconfig)})
        (job,) = eventually(lambda: space.get("jobs")["items"])
        name, template = job["metadata"]["name"], job["spec"]["template"]
        assert template["spec"]["containers"][0]["args"] == ["logs", "--node=0", "--", "runs/quickstart"]
        space.add_node("idle", H200)
        space.create("Pod", name, template["metadata"]["labels"], spec=template["spec"])
        assert space.node_of(name) == node  # where the volume is mounted
        space.set_container(name, "Succeeded", terminated={"exitCode": 0})
        now = "2026-01-01T00:00:00Z"
        conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
        space.set_status("job", name, conditions=conditions, startTime=now, completionTime=now, succeeded=1)

        assert reader.wait().ok().out.splitlines() == kubelet.lines and not space.get("jobs")["items"]
        kubelet.shutdown()
