"""A company's pool file, storage classes, and plain Jobs on a run's volume, against a real API server."""

import json
from pathlib import Path

import pytest

from tests.cluster.jobs import pod_spec
from tests.cluster.live.namespace import refused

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


@pytest.mark.parametrize("kind", ["pytorchjob", "trainjob", "job"])
def test_a_pools_rules_reach_every_pod_and_the_plain_jobs_beside_it(space, kind):
    Path("pool.yaml").write_text(POOL)
    words = ["submit", "quickstart", "data.train=/corpus/rows.jsonl", "--pool=pool.yaml", f"--kind={kind}"]
    refused(space.k8s(*words, "output.dir=/corpus/run"), "is not on the volume")
    space.k8s(*words, "--image=r.example.com/trainer:1").ok()
    stored = {
        item["kind"]: item for item in space.get("pytorchjobs,trainjobs,trainingruntimes,jobs,services,pvc")["items"]
    }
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
    space.grant_documented_role()
    Path("mine.yaml").write_text("extends: quickstart\nmodel: {name: 'miniature:llama'}\n")
    refused(space.k8s("run", "mine", after=["--", "eval", "runs/mine"]), "neither a job nor a claim")
    refused(space.k8s("run", "mine", after=["--", "train", "mine.yaml"]), "trainer k8s submit")
    space.k8s("run", "mine", "--dry-run", after=["--", "prepare", "mine.yaml"]).ok()
    assert space.names() == set()
    name, pod = plain_job(space, "mine", "--context=member", command=["prepare", "mine.yaml", "data.max_examples=9"])

    assert "nvidia.com/gpu" not in pod["containers"][0]["resources"]["limits"]
    assert list(pod["affinity"]["nodeAffinity"]) == ["preferredDuringSchedulingIgnoredDuringExecution"]  # for the zone
    assert "recipe.yaml" in space.get("configmap", f"{name}-recipe")["data"]
    Path("mine.yaml").rename("moved.yaml")

    (listed,) = json.loads(space.k8s("list", "--json", "--context=member").ok().out)
    assert (listed["name"], listed["kind"], listed["state"]) == (name, "Job", "Pending")
    space.k8s("delete", name, "--context=member").ok()
    assert "existing claim mine" in space.k8s("submit", "moved.yaml", "--name=mine", "output.remote=s3://a/b").ok().err
