"""Find, suspend, resume and delete the jobs in a namespace."""

from collections.abc import Callable
from contextlib import suppress

from trainer.cluster.kubernetes.client import Cluster, NoRightsError, NotInstalledError
from trainer.cluster.kubernetes.pod import Object, files_name
from trainer.cluster.kubernetes.render import MANAGED, QUEUE_LABEL, RUN_ANNOTATION, labels_of, pod_templates
from trainer.errors import UnfitError

KINDS = ("PyTorchJob", "TrainJob")
ENDED = ("Succeeded", "Failed")
_POD_LABELS = {
    "PyTorchJob": "training.kubeflow.org/job-name",
    "TrainJob": "jobset.sigs.k8s.io/jobset-name",
    "Job": "batch.kubernetes.io/job-name",
}


def _of_each_kind(look: Callable[[str], list[Object]]) -> list[Object]:
    """A cluster may have one of the two operators, and a user rights to one. Neither is an error."""
    found, refusals = [], []
    for kind in KINDS:
        try:
            found += look(kind)
        except (NotInstalledError, NoRightsError) as error:
            refusals.append(error)
    if len(refusals) == len(KINDS):
        raise next((error for error in refusals if isinstance(error, NoRightsError)), refusals[0])
    return found


def all_jobs(cluster: Cluster) -> list[Object]:
    """Return the training jobs, and then the plain Jobs of `k8s run`."""
    jobs = _of_each_kind(lambda kind: cluster.all(kind, MANAGED))
    with suppress(NoRightsError):
        plain = [job for job in cluster.all("Job", MANAGED) if not job["metadata"].get("ownerReferences")]
        jobs += [job | {"kind": "Job"} for job in plain]  # a list of a built-in kind leaves that out
    return jobs


def find_job(cluster: Cluster, name: str) -> Object | None:
    with suppress(NoRightsError):
        if is_ours(plain := cluster.get("Job", name), name):
            return plain
    return next(iter(_of_each_kind(lambda kind: [job] if (job := cluster.get(kind, name)) else [])), None)


def template_of(cluster: Cluster, job: Object) -> Object:
    """Return the template of the job's first pod."""
    if job["kind"] == "Job":
        return dict(job["spec"]["template"])
    holder = cluster.get("TrainingRuntime", job["metadata"]["name"]) if job["kind"] == "TrainJob" else job
    if holder is None:
        raise UnfitError(f"The TrainingRuntime of {job['metadata']['name']} is gone. Delete the job, and submit it.")
    return next(iter(pod_templates(holder).values()))


def run_of(job: Object) -> str | None:
    return job.get("metadata", {}).get("annotations", {}).get(RUN_ANNOTATION) or None


def is_ours(item: Object | None, job_name: str) -> bool:
    return item is not None and labels_of(job_name).items() <= item["metadata"].get("labels", {}).items()


def require_job(cluster: Cluster, name: str) -> Object:
    job = find_job(cluster, name) if name else None
    if job is None:
        raise UnfitError(f'There is no job "{name}" in {cluster.namespace}. `trainer k8s list` shows the jobs there.')
    if not MANAGED.items() <= job["metadata"].get("labels", {}).items():
        raise UnfitError(f'The {job["kind"]} "{name}" was not made by recipe-trainer. Manage it with kubectl.')
    return job


def queue_of(job: Object) -> str | None:
    return job["metadata"].get("labels", {}).get(QUEUE_LABEL) or None


def true_conditions(job: Object) -> list[Object]:
    return [entry for entry in job.get("status", {}).get("conditions") or [] if entry["status"] == "True"]


def state_of(job: Object) -> str:
    held = {entry["type"] for entry in true_conditions(job)}
    if held & {"Succeeded", "Complete", "Failed"}:
        return "Failed" if "Failed" in held else "Succeeded"
    if job["spec"].get("runPolicy", job["spec"]).get("suspend"):
        return "Suspended"
    if any(part.get("ready") for part in job.get("status", {}).get("jobsStatus", [job.get("status", {})])):
        return "Running"
    return next((state for state in ("Restarting", "Running") if state in held), "Pending")


def workloads_of(cluster: Cluster, job: Object) -> list[Object]:
    """Kueue's records of the job. It undoes a change of `suspend`, so a queued job is stopped through these."""
    with suppress(NotInstalledError):
        if queue_of(job):
            return cluster.all("Workload", {"kueue.x-k8s.io/job-uid": job["metadata"]["uid"]})
    return []


def set_suspended(cluster: Cluster, name: str, suspended: bool) -> None:
    job = require_job(cluster, name)
    if (state := state_of(job)) in ENDED:
        raise UnfitError(
            f"{name} has {state.lower()}, so there is nothing to {'suspend' if suspended else 'resume'}. To go on "
            f"from its last checkpoint, run `trainer k8s delete {name}` and submit it again."
        )
    workloads = workloads_of(cluster, job)
    for workload in workloads:
        cluster.patch("Workload", workload["metadata"]["name"], {"spec": {"active": not suspended}})
    if not workloads:
        change: Object = {"suspend": suspended}
        cluster.patch(job["kind"], name, {"spec": {"runPolicy": change} if job["kind"] == "PyTorchJob" else change})


def delete(cluster: Cluster, name: str) -> None:
    """The job and what was made for it, but for its claim."""
    kind = require_job(cluster, name)["kind"]
    parts = [("ConfigMap", files_name(name)), *([("TrainingRuntime", name)] if kind == "TrainJob" else [])]
    for part in [(kind, name), *(part for part in parts if is_ours(cluster.get(*part), name))]:
        cluster.delete(*part)


def pods_of(cluster: Cluster, job: Object) -> list[Object]:
    """By node, and within a node the oldest first."""
    pods = cluster.all("Pod", {_POD_LABELS[job["kind"]]: job["metadata"]["name"]})
    return sorted(pods, key=lambda pod: (node_rank(pod), pod["metadata"]["creationTimestamp"]))


def node_rank(pod: Object) -> int:
    labels = pod["metadata"]["labels"]
    if labels.get("training.kubeflow.org/replica-type") == "worker":
        return int(labels["training.kubeflow.org/replica-index"]) + 1
    return int(labels.get("batch.kubernetes.io/job-completion-index", 0))


def node_count(job: Object) -> int:
    if job["kind"] != "PyTorchJob":
        return int(job["spec"].get("trainer", {}).get("numNodes", 1))
    return sum(replica.get("replicas", 1) for replica in job["spec"]["pytorchReplicaSpecs"].values())
