"""The objects of a job, in the order in which they are created."""

import yaml

from trainer import errors
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.pod import Object, arguments, files_name, pod_metadata, pod_spec, ranks_per_node

MANAGED = {"app.kubernetes.io/managed-by": "recipe-trainer"}
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
API_VERSIONS = {
    "PyTorchJob": "kubeflow.org/v1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "TrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "Job": "batch/v1",
    "StorageClass": "storage.k8s.io/v1",
}
RUN_ANNOTATION = "recipe-trainer/run"  # where the job's run and its logs outlive its pods
_RESTARTS = 1000  # of a TrainJob, preemptions included. What ends a loop is the count of starts in run/deaths.py


def labels_of(job_name: str) -> dict[str, str]:
    return {"app.kubernetes.io/instance": job_name} | MANAGED


def _object(job: Job, kind: str, name: str, labels: dict[str, str] | None = None, **body: object) -> Object:
    metadata = {"name": name} | ({"namespace": job.namespace} if job.namespace else {})
    head = {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind}
    annotations = dict(job.pool.annotations)
    if kind in ("PyTorchJob", "TrainJob") and job.payload.run:
        annotations[RUN_ANNOTATION] = job.payload.run if job.needs_claim else str(job.payload.remote)
    about: Object = {"labels": job.pool.labels | labels_of(job.name) | (labels or {})}
    return head | {"metadata": metadata | about | ({"annotations": annotations} if annotations else {})} | body


def _claim(job: Job) -> Object:
    shared = job.nodes > 1
    storage_class = job.pool.shared_storage_class if shared else job.pool.storage_class
    spec = {
        "accessModes": ["ReadWriteMany" if shared else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{job.pool.storage_gib}Gi"}},
        **({"storageClassName": storage_class} if storage_class else {}),
    }
    return _object(job, "PersistentVolumeClaim", job.name, spec=spec)


def _queueing(job: Job) -> tuple[dict[str, str], Object]:
    """Kueue lifts the suspension when it admits the job."""
    return ({QUEUE_LABEL: job.queue}, {"suspend": True}) if job.queue else ({}, {})


def _pytorchjob(job: Job) -> list[Object]:
    port = {"name": "pytorchjob-port", "containerPort": 23456}
    template = {
        "metadata": pod_metadata(job, labels_of(job.name)),
        "spec": pod_spec(job, {"name": "pytorch", "args": arguments(job), "ports": [port]}),
    }
    labels, suspension = _queueing(job)
    spec = {
        "nprocPerNode": str(ranks_per_node(job)),
        # "Running" frees the GPUs of the other pods when one fails for good, and keeps that one's log.
        # There is no backoffLimit, since it counts containers' restarts, and ExitCode replaces the pod instead.
        "runPolicy": {"cleanPodPolicy": "Running"} | suspension,
        "pytorchReplicaSpecs": {
            role: {"replicas": count, "restartPolicy": "ExitCode", "template": template}
            for role, count in {"Master": 1, "Worker": job.nodes - 1}.items()
            if count
        },
    }
    return [_object(job, "PyTorchJob", job.name, labels, spec=spec)]


def _trainjob(job: Job) -> list[Object]:
    """A TrainJob cannot say when to restart, so it comes with a runtime of its own, which does as ExitCode does."""
    final = {"containerName": "node", "operator": "In", "values": [errors.FAILED, errors.UNFIT]}
    nodes = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": final}]},
            "template": {
                "metadata": pod_metadata(job, labels_of(job.name)),
                "spec": pod_spec(job, {"name": "node"}) | {"restartPolicy": "Never"},
            },
        },
    }
    job_set = {
        "failurePolicy": {
            "maxRestarts": _RESTARTS,
            "restartStrategy": "BlockingRecreate",  # the old pods hold the run's lock until they have saved
            "rules": [{"name": "final", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
        },
        "replicatedJobs": [{"name": "node", "template": nodes}],
    }
    runtime = {"mlPolicy": {"numNodes": job.nodes, "torch": {}}, "template": {"spec": job_set}}
    trainer = {"image": job.image, "args": arguments(job), "numNodes": job.nodes, "numProcPerNode": ranks_per_node(job)}
    labels, suspension = _queueing(job)
    spec = {"runtimeRef": {"kind": "TrainingRuntime", "name": job.name}, "trainer": trainer} | suspension
    return [
        _object(job, "TrainingRuntime", job.name, {"trainer.kubeflow.org/framework": "torch"}, spec=runtime),
        _object(job, "TrainJob", job.name, labels, spec=spec),
    ]


def objects(job: Job) -> list[Object]:
    files = [_object(job, "ConfigMap", files_name(job.name), data=job.payload.files)] if job.payload.files else []
    claim = [_claim(job)] if job.needs_claim and not job.claim else []
    return [*claim, *files, *(_pytorchjob if job.kind == "pytorchjob" else _trainjob)(job)]


def pod_templates(item: Object) -> dict[str, Object]:
    """The pod templates in one object, by role."""
    if item["kind"] == "PyTorchJob":
        return {role: replica["template"] for role, replica in item["spec"]["pytorchReplicaSpecs"].items()}
    if item["kind"] == "TrainingRuntime":
        parts = item["spec"]["template"]["spec"]["replicatedJobs"]
        return {part["name"]: part["template"]["spec"]["template"] for part in parts}
    return {}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, value: str) -> yaml.ScalarNode:
        """Quotes all that kubectl's YAML reads as a number or a boolean, which is more than PyYAML does."""
        risky = value.lower() in ("y", "n") or value[:1] in tuple("+-.0123456789")
        return self.represent_scalar("tag:yaml.org,2002:str", value, "|" if "\n" in value else '"' if risky else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def manifest(job: Job) -> str:
    return yaml.dump_all(objects(job), Dumper=_Dumper, sort_keys=False, width=1000)
