"""Why a job is in the state that it is in, gathered from the job, its pods, their claims and their events."""

from collections.abc import Iterator
from contextlib import suppress

from trainer import errors
from trainer.cluster.kubernetes import manage, render
from trainer.cluster.kubernetes.client import Cluster, NoRightsError
from trainer.cluster.kubernetes.pod import TCP_NOTICE, Object, uses_tcp
from trainer.cluster.kubernetes.progress import latest_progress
from trainer.console import warn
from trainer.run.logs import EARLIER_START

_EXIT_CODES = {
    errors.FAILED: "the run failed, and is not restarted",
    errors.UNFIT: "the recipe, the data or the machine is unfit, so nothing was trained",
    129: "stopped with its work saved; a restart resumes",
    137: "killed; a restart resumes from the last checkpoint",
    143: "stopped with its work saved; a restart resumes",
    errors.RETRYABLE: "a peer, a card or a server failed; a restart resumes",
}
_IMAGE_ADVICE = "Push the image to a registry that the nodes can read, and name it with --image."


def summary(job: Object) -> Object:
    metadata = job["metadata"]
    about = {"name": metadata["name"], "kind": job["kind"], "state": manage.state_of(job)}
    return about | {"nodes": manage.node_count(job), "created": metadata["creationTimestamp"]}


def status(cluster: Cluster, name: str) -> Object:
    job = manage.require_job(cluster, name)
    pods = manage.pods_of(cluster, job)
    try:
        events = [event for event in cluster.all("Event") if event.get("type") == "Warning"]
    except NoRightsError:
        warn(f"you may not list events in {cluster.namespace}, so some causes may be missing.")
        events = []
    events.sort(key=lambda event: event["metadata"]["creationTimestamp"])
    described = [
        {
            "name": pod["metadata"]["name"],
            "phase": "Terminating" if pod["metadata"].get("deletionTimestamp") else pod["status"]["phase"],
            "node": pod["spec"].get("nodeName"),
            "reasons": list(
                dict.fromkeys([*pod_reasons(pod), *_waits_for(cluster, pod, events), *_death(cluster, pod)])
            ),
        }
        for pod in pods
    ]
    reasons = [*_job_reasons(cluster, job, pods), *_template_reasons(cluster, job), *_warnings(job, events)]
    progress = latest_progress(cluster, [pod for pod in pods if manage.node_rank(pod) == 0])
    if manage.state_of(job) in manage.ENDED:
        progress["seconds_left"] = None
    return summary(job) | progress | {"reasons": list(dict.fromkeys(reasons)), "pods": described}


def _template_reasons(cluster: Cluster, job: Object) -> Iterator[str]:
    """Yield the claims that the job's pods lack, with or without a pod to wait for them, and a slow network."""
    try:
        spec = manage.template_of(cluster, job)["spec"]
    except errors.UnfitError as error:
        yield str(error)
        return
    nodes = manage.node_count(job)
    for name in manage.claims_of(spec).values():
        if cluster.get("PersistentVolumeClaim", name) is None:
            missing = f"The claim {name} is missing, so no pod can start."
            command = render.claim_command(name, cluster.namespace, manage.pool_of(job), nodes)
            is_own = name == job["metadata"]["name"]
            yield f"{missing} Create it: {command} | kubectl apply -f -" if is_own else missing
    if uses_tcp(spec, nodes):
        yield TCP_NOTICE


def _job_reasons(cluster: Cluster, job: Object, pods: list[Object]) -> Iterator[str]:
    conditions, state = manage.true_conditions(job), manage.state_of(job)
    yield from (entry["message"] for entry in conditions[-1:] if entry.get("message"))
    if state == "Suspended" and (queue := manage.queue_of(job)):
        workloads = manage.workloads_of(cluster, job)
        if any(not workload["spec"].get("active", True) for workload in workloads):
            yield f"It is held out of the queue {queue} until it is resumed."
        elif workloads:
            yield f"It waits in the queue {queue}."
        else:
            yield f"It waits in the queue {queue}. Kueue has not seen it: is Kueue installed?"
        for workload in workloads:
            yield from (c["message"] for c in workload.get("status", {}).get("conditions", []) if c.get("message"))
    elif state == "Restarting" and job["kind"] == "Job":
        yield "Kubernetes replaces a pod after 10 s, and doubles that wait each time, up to 10 minutes."
    elif state == "Pending" and job["kind"] != "Job" and not pods and not job.get("status"):
        yield "The operator has not acted on it. If this lasts, check that the operator's own pod runs."


def pod_reasons(pod: Object) -> Iterator[str]:
    state = pod["status"]
    if state.get("reason"):
        yield f"{state['reason']}: {state.get('message', '')}"
    for condition in state.get("conditions", []):
        if (condition["type"], condition["status"]) in (("PodScheduled", "False"), ("DisruptionTarget", "True")):
            yield f"{condition.get('reason', condition['type'])}: {condition.get('message', '')}"
    for container in state.get("initContainerStatuses", []):
        if "running" in container["state"]:
            yield "It waits for the first node's pod."
    for container in [*state.get("initContainerStatuses", []), *state.get("containerStatuses", [])]:
        if waiting := container["state"].get("waiting"):
            reason = waiting.get("reason", "Waiting")
            yield ": ".join(filter(None, [reason, waiting.get("message")]))
            if "Image" in reason:
                yield _IMAGE_ADVICE
        elif (ended := container["state"].get("terminated")) and (code := ended["exitCode"]):
            meaning = _EXIT_CODES.get(code, ended.get("reason", "an unknown cause"))
            if ended.get("reason") == "OOMKilled":
                meaning = "OOMKilled, since the pod ran out of host memory; raise the pool's memory_gib"
            yield f"Exit code {code}: {meaning}."
            yield from filter(None, [ended.get("message", "").strip()])


def _death(cluster: Cluster, pod: Object) -> Iterator[str]:
    """Yield how the pod's predecessor died. The operator has deleted that one, but each start begins by saying so."""
    if any("running" in container["state"] for container in pod["status"].get("containerStatuses", [])):
        query = {"container": pod["spec"]["containers"][0]["name"], "limitBytes": 2**14}
        with suppress(errors.UnfitError):  # the node may be out of reach, and the rest of the status still holds
            lines = [line.decode(errors="replace") for line in cluster.log(pod["metadata"]["name"], query, wait=10)]
            yield from (line[line.index(EARLIER_START) :] for line in lines if EARLIER_START in line)


def _waits_for(cluster: Cluster, pod: Object, events: list[Object]) -> Iterator[str]:
    if pod["status"]["phase"] != "Pending":
        return
    yield from _warnings(pod, [event for event in events if event.get("reason") != "FailedScheduling"])
    for name in manage.claims_of(pod["spec"]).values():
        claim = cluster.get("PersistentVolumeClaim", name)
        if claim and claim["status"].get("phase") != "Bound":
            storage_class = claim["spec"].get("storageClassName") or "none, and the cluster has no default"
            yield f"The claim {name} has no volume yet (storage class: {storage_class})."
            yield from _warnings(claim, events)


def _warnings(item: Object, events: list[Object]) -> list[str]:
    """Return the latest warning of each kind about an object."""
    own = [event for event in events if event["involvedObject"].get("uid") == item["metadata"]["uid"]]
    return list({event.get("reason"): f"{event.get('reason')}: {event.get('message')}" for event in own}.values())
