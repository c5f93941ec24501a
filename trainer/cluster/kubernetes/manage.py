"""Find, suspend, resume and delete the jobs in a namespace."""

from collections.abc import Callable
from contextlib import suppress

from trainer.cluster.kubernetes.client import AbsentError, Cluster, NoRightsError, NotInstalledError
from trainer.cluster.kubernetes.pod import Object, files_name
from trainer.cluster.kubernetes.render import (
    INDEX_KEY,
    MANAGED,
    POOL_ANNOTATION,
    QUEUE_LABEL,
    RUN_ANNOTATION,
    labels_of,
    pod_templates,
)
from trainer.errors import UnfitError

KINDS = ("PyTorchJob", "TrainJob", "Job")
ENDED = ("Succeeded", "Failed")
_POD_LABELS = {
    "PyTorchJob": "training.kubeflow.org/job-name",
    "TrainJob": "jobset.sigs.k8s.io/jobset-name",
}


def _of_each_kind(look: Callable[[str], list[Object]]) -> list[Object]:
    """Gather what `look` finds of each kind. A cluster may lack an operator, and a user the rights to some kinds."""
    found, refusals = [], []
    for kind in KINDS:
        try:
            found += look(kind)
        except (NotInstalledError, NoRightsError) as error:
            refusals.append(error)
    if len(refusals) == len(KINDS):
        raise next(error for error in refusals if isinstance(error, NoRightsError))
    return found


def all_jobs(cluster: Cluster) -> list[Object]:
    """Return the training jobs and the Jobs of `k8s run`, but not the Jobs that a TrainJob owns."""
    jobs = _of_each_kind(lambda kind: cluster.all(kind, MANAGED))
    return [job for job in jobs if job["kind"] != "Job" or not job["metadata"].get("ownerReferences")]


def find_job(cluster: Cluster, name: str) -> Object | None:
    """Return the job of this name. Where several kinds have one, ours comes first."""

    def look(kind: str) -> list[Object]:
        job = cluster.get(kind, name)
        return [job] if job else []

    return max(_of_each_kind(look), key=lambda job: is_ours(job, name), default=None)


def template_of(cluster: Cluster, job: Object) -> Object:
    """Return the template of the job's first pod."""
    holder = cluster.get("TrainingRuntime", job["metadata"]["name"]) if job["kind"] == "TrainJob" else job
    if holder is None:
        raise UnfitError(f"The TrainingRuntime of {job['metadata']['name']} is gone. Delete the job, and submit it.")
    return next(iter(pod_templates(holder).values()))


def run_of(job: Object) -> str | None:
    return job.get("metadata", {}).get("annotations", {}).get(RUN_ANNOTATION) or None


def pool_of(job: Object) -> str:
    """Return the --pool with which the job was rendered."""
    return str(job["metadata"].get("annotations", {}).get(POOL_ANNOTATION, "plain"))


def claims_of(pod_spec: Object) -> dict[str, str]:
    """Return the claims that a pod mounts, by the names of their volumes. The run's is "workspace"."""
    volumes = [volume for volume in pod_spec.get("volumes", []) if "persistentVolumeClaim" in volume]
    return {volume["name"]: volume["persistentVolumeClaim"]["claimName"] for volume in volumes}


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
    if held & {"Failed", "FailureTarget"}:  # a Job has the second while its other pods are stopping
        return "Failed"
    if held & {"Succeeded", "Complete"}:
        return "Succeeded"
    if job["spec"].get("runPolicy", job["spec"]).get("suspend"):
        return "Suspended"
    if any(part.get("ready") for part in job.get("status", {}).get("jobsStatus", [job.get("status", {})])):
        return "Running"
    if job["kind"] == "Job" and job.get("status", {}).get("failed"):
        return "Restarting"
    return next((state for state in ("Restarting", "Running") if state in held), "Pending")


def workloads_of(cluster: Cluster, job: Object) -> list[Object]:
    """Return Kueue's records of the job. Kueue undoes a change of `suspend`, so these stop a queued job."""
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
    """Delete the job and what was made for it, but not its claim."""
    job = require_job(cluster, name)
    parts = [("ConfigMap", files_name(name))]
    if job["kind"] == "TrainJob":
        parts.append(("TrainingRuntime", name))
    if job["spec"].get("completionMode") == "Indexed":
        parts.append(("Service", name))
    own = [part for part in parts if is_ours(cluster.get(*part), name)]
    for part in [(job["kind"], name), *own]:
        with suppress(AbsentError):  # a part that the job owns goes with it
            cluster.delete(*part)


def pods_of(cluster: Cluster, job: Object) -> list[Object]:
    """Return the job's pods by node, and within a node the oldest first."""
    if job["kind"] == "Job":  # by its id, since the pods of a deleted Job of this name may still be saving
        labels = job["spec"]["selector"]["matchLabels"]
    else:
        labels = {_POD_LABELS[job["kind"]]: job["metadata"]["name"]}
    pods = cluster.all("Pod", labels)
    return sorted(pods, key=lambda pod: (node_rank(pod), pod["metadata"]["creationTimestamp"]))


def node_rank(pod: Object) -> int:
    labels = pod["metadata"]["labels"]
    if labels.get("training.kubeflow.org/replica-type") == "worker":
        return int(labels["training.kubeflow.org/replica-index"]) + 1
    return int(labels.get(INDEX_KEY, 0))


def node_count(job: Object) -> int:
    if job["kind"] == "Job":
        return int(job["spec"].get("completions", 1))
    if job["kind"] == "TrainJob":
        return int(job["spec"].get("trainer", {}).get("numNodes", 1))
    return sum(replica.get("replicas", 1) for replica in job["spec"]["pytorchReplicaSpecs"].values())
