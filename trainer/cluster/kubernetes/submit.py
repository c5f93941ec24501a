"""Create a job's objects, once the server has accepted each of them, and their pods, in a dry run."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from trainer.cluster.kubernetes import claims, render
from trainer.cluster.kubernetes.client import Cluster, ExistsError, NoRightsError, RefusedError
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.manage import find_job, is_ours
from trainer.cluster.kubernetes.pod import Object
from trainer.console import say, warn
from trainer.errors import UnfitError

_INIT_RESOURCES = {"limits": {"cpu": "100m", "memory": "20Mi"}}  # a quota refuses a container without any


def submit(cluster: Cluster, job: Job, dry_run: bool) -> None:
    if not job.needs_claim and is_ours(cluster.get("PersistentVolumeClaim", job.name), job.name):
        job = replace(job, claim=job.name)  # it holds an earlier job's run, or prepared data
    *parts, main = render.objects(job)
    cluster.get(main["kind"], job.name)  # a missing CRD is the first thing to hear of
    if is_ours(find_job(cluster, job.name), job.name):
        raise UnfitError(
            f'A job named "{job.name}" exists in {cluster.namespace}. Give this one another --name, or remove that '
            f"one with `trainer k8s delete {job.name}`, which keeps its volume."
        )
    new_claim = claims.to_create(cluster, job) if job.needs_claim else None
    left_over = [part for part in parts if _is_left_over(cluster, part, job)]
    for item in (*parts, main):
        for role, template in render.pod_templates(item).items():
            try_pod(cluster, job.name, role, template, job.infiniband)
    _try_job(cluster, main)
    with suppress(NoRightsError):  # a right that submitting does not need
        if not job.smoke and cluster.get("Secret", job.secret) is None:
            warn(f'{cluster.namespace} has no secret "{job.secret}", so the job has no HF_TOKEN for private sources.')
    if dry_run:
        say(f"The cluster accepts {main['kind']} {job.name}. Nothing was created.")
        return

    if new_claim:
        cluster.create(new_claim)
    for part in left_over:
        cluster.delete(part["kind"], part["metadata"]["name"])
    with ExitStack() as undo:
        for item in (*parts, main):
            cluster.create(item)
            undo.callback(_remove, cluster, item)
        undo.pop_all()
    volume = f"on the {'new' if new_claim else 'existing'} claim {job.claim_name}"
    volume = volume if job.needs_claim else f"in {job.payload.remote} and no claim"
    say(f"Created {main['kind']} {job.name} in {cluster.namespace} ({cluster.context}), with its run {volume}.")


def _remove(cluster: Cluster, item: Object) -> None:
    with suppress(UnfitError):  # the error that led here is the one to show
        cluster.delete(item["kind"], item["metadata"]["name"])


def _is_left_over(cluster: Cluster, part: Object, job: Job) -> bool:
    """Dry-run one object, and tell whether an earlier job of this name, deleted with kubectl, has left it behind."""
    kind, name = part["kind"], part["metadata"]["name"]
    try:
        cluster.create(part, dry_run=True)
    except ExistsError as error:
        if not is_ours(cluster.get(kind, name), job.name):
            raise UnfitError(f'A {kind} named "{name}" exists, and is not this job\'s. Give another --name.') from error
        return True
    return False


def _try_job(cluster: Cluster, main: Object) -> None:
    try:
        cluster.create(main, dry_run=True)
    except ExistsError as error:
        name = main["metadata"]["name"]
        raise UnfitError(f'A {main["kind"]} named "{name}" exists, and is not ours. Give another --name.') from error
    except RefusedError as error:
        # Kubeflow Trainer's webhook looks for the runtime, which a dry run has not stored.
        if not (main["kind"] == "TrainJob" and "webhook" in str(error) and "spec.runtimeref" in str(error).lower()):
            raise


def try_pod(cluster: Cluster, name: str, role: str, template: Object, infiniband: bool = False) -> None:
    """Dry-run a pod. The server accepts jobs whose pods it will refuse, and those would fail out of sight."""
    spec = template["spec"] | {"restartPolicy": "Never"}
    if role == "Worker":  # the operator adds one like it, which waits for the master and has no security context
        image = spec["containers"][0]["image"]
        spec["initContainers"] = [{"name": "init-pytorch", "image": image, "resources": _INIT_RESOURCES}]
    metadata = template["metadata"] | {"generateName": f"{name}-"}
    try:
        cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, dry_run=True)
    except NoRightsError:
        warn(f"the {role} pod was not tried in a dry run, since you may not create pods in {cluster.namespace}.")
    except RefusedError as error:
        # The server gives every refusal of admission one status and reason, so only its words tell them apart.
        if "exceeded quota" in str(error):
            warn(f"the job will wait until the quota has room. {error}")
        elif "violates PodSecurity" in str(error) and (infiniband or role == "Worker"):
            cause, level = ("--infiniband", "privileged") if infiniband else ("A worker's init container", "baseline")
            advice = "" if infiniband else " --kind job has none."
            raise UnfitError(
                f"{error}\n{cause} needs a namespace at the {level} Pod Security level.{advice}"
            ) from error
        else:
            raise
