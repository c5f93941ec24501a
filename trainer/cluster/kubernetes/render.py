"""The objects of a job, and apart from them its claim, so that deleting a job never deletes its run."""

import shlex
import textwrap

from trainer import errors
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.pod import Object, arguments, files_name, pod_metadata, pod_spec, ranks_per_node
from trainer.cluster.kubernetes.pool import Pool
from trainer.recipe import text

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
POOL_ANNOTATION = "recipe-trainer/pool"  # its --pool, with which a missing claim is made
JOB_LABEL = "batch.kubernetes.io/job-name"  # this and the next are Kubernetes' own, on the pods of a Job
INDEX_KEY = "batch.kubernetes.io/job-completion-index"
_RESTARTS = 1000  # preemptions included. What ends a loop is the count of starts in run/deaths.py
TOPOLOGY_VARIABLES = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NODE_RANK")
_PORT = 29500


def labels_of(job_name: str) -> dict[str, str]:
    return {"app.kubernetes.io/instance": job_name} | MANAGED


def _metadata(job_name: str, namespace: str | None, pool: Pool) -> Object:
    metadata: Object = {"name": job_name}
    if namespace:
        metadata["namespace"] = namespace
    metadata["labels"] = pool.labels | labels_of(job_name)
    if pool.annotations:
        metadata["annotations"] = dict(pool.annotations)
    return metadata


def _object(job: Job, kind: str, name: str, labels: dict[str, str] | None = None, **body: object) -> Object:
    metadata = _metadata(job.name, job.namespace, job.pool)
    metadata["name"] = name
    metadata["labels"] |= labels or {}
    if kind in ("PyTorchJob", "TrainJob", "Job"):
        run = job.payload.run if job.needs_claim else str(job.payload.remote)
        metadata["annotations"] = job.pool.annotations | {RUN_ANNOTATION: run, POOL_ANNOTATION: job.pool_option}
    return {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata} | body


def claim(name: str, namespace: str | None, pool: Pool, nodes: int) -> Object:
    """Return the claim for a job of this name."""
    storage_class = pool.shared_storage_class if nodes > 1 else pool.storage_class
    spec: Object = {
        "accessModes": ["ReadWriteMany" if nodes > 1 else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{pool.storage_gib}Gi"}},
    }
    if storage_class:
        spec["storageClassName"] = storage_class
    metadata = _metadata(name, namespace, pool)
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def claim_command(name: str, namespace: str | None, pool: str, nodes: int) -> str:
    """Return the command that prints that claim."""
    words = ["trainer", "k8s", "render-claim", name]
    if nodes > 1:
        words += ["--nodes", str(nodes)]
    if pool != "plain":
        words += ["--pool", pool]
    if namespace:
        words += ["--namespace", namespace]
    return shlex.join(words)


def failure_policy() -> Object:
    """Return the rule by which a Job ends on an exit code that no restart would cure."""
    final = {"operator": "In", "values": [errors.FAILED, errors.UNFIT]}
    return {"rules": [{"action": "FailJob", "onExitCodes": final}]}


def _queueing(job: Job) -> tuple[dict[str, str], Object]:
    """Return a queued job's labels and its suspension, which Kueue lifts when it admits the job."""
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
    """Return a TrainJob with a runtime of its own, since only a runtime can say when to restart."""
    nodes = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {
            "backoffLimit": 0,
            "podFailurePolicy": failure_policy(),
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


def _indexed_job(job: Job) -> list[Object]:
    """Return an Indexed Job that sets what an operator would, and the Service that gives its pods their names."""
    values = {
        "PET_NNODES": str(job.nodes),
        "PET_NPROC_PER_NODE": str(ranks_per_node(job)),
        "PET_MASTER_ADDR": f"{job.name}-0.{job.name}",
        "PET_MASTER_PORT": str(_PORT),
    }
    variables: list[Object] = [{"name": name, "value": value} for name, value in values.items()]
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX_KEY}']"}}
    variables.append({"name": "PET_NODE_RANK", "valueFrom": index})
    pod = pod_spec(job, {"name": "trainer", "args": arguments(job), "env": variables})
    labels, suspension = _queueing(job)
    spec = suspension | {
        "completionMode": "Indexed",
        "completions": job.nodes,
        "parallelism": job.nodes,
        # By index, since the delay before a new pod doubles with every failure counted, and all nodes fail together.
        "backoffLimitPerIndex": _RESTARTS,
        "maxFailedIndexes": 0,
        "podFailurePolicy": failure_policy(),
        "podReplacementPolicy": "Failed",  # the old pod holds the run's lock until it has saved
        "template": {
            "metadata": pod_metadata(job, labels_of(job.name)),
            "spec": pod | {"subdomain": job.name, "restartPolicy": "Never"},
        },
    }
    service = {"clusterIP": "None", "selector": {JOB_LABEL: job.name}, "publishNotReadyAddresses": True}
    return [_object(job, "Service", job.name, spec=service), _object(job, "Job", job.name, labels, spec=spec)]


def objects(job: Job) -> list[Object]:
    """Return what is created for a job and deleted with it, in the order of creation. The job itself is last."""
    files = [_object(job, "ConfigMap", files_name(job.name), data=job.payload.files)] if job.payload.files else []
    of_kind = {"pytorchjob": _pytorchjob, "trainjob": _trainjob, "job": _indexed_job}[job.kind]
    return files + of_kind(job)


def pod_templates(item: Object) -> dict[str, Object]:
    """Return the pod templates in one object, by role."""
    if item["kind"] == "Job":
        return {"Job": item["spec"]["template"]}
    if item["kind"] == "PyTorchJob":
        return {role: replica["template"] for role, replica in item["spec"]["pytorchReplicaSpecs"].items()}
    if item["kind"] == "TrainingRuntime":
        parts = item["spec"]["template"]["spec"]["replicatedJobs"]
        return {part["name"]: part["template"]["spec"]["template"] for part in parts}
    return {}


def as_yaml(items: list[Object], header: str = "") -> str:
    comment = textwrap.indent(header, "# ", lambda line: True)
    return comment + text.dump_documents(items)


def claim_advice(job: Job) -> str:
    """Say how to create the job's own claim. A job that has none needs no advice."""
    if job.claim or not job.needs_claim:
        return ""
    return (
        f"The run is kept on the claim {job.name}, which is not in this manifest and so outlives it. Create it once:\n"
        f"  {claim_command(job.name, job.namespace, job.pool_option, job.nodes)} | kubectl apply -f -\n"
    )
