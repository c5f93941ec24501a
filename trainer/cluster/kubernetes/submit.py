"""Create a job's objects, once the server has accepted each of them, and their pods, in a dry run."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from trainer.cluster.kubernetes import render
from trainer.cluster.kubernetes.client import Cluster, ExistsError, NoRightsError, RefusedError
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.manage import find_job, is_ours
from trainer.cluster.kubernetes.payload import unseen
from trainer.cluster.kubernetes.pod import Object
from trainer.console import say, warn
from trainer.errors import UnfitError


def submit(cluster: Cluster, job: Job, dry_run: bool) -> None:
    if not job.needs_claim and is_ours(cluster.get("PersistentVolumeClaim", job.name), job.name):
        job = replace(job, claim=job.name)  # it holds an earlier job's run, or prepared data
    *parts, main = render.objects(job)
    cluster.get(main["kind"], job.name)  # a missing CRD is the first thing to hear of
    if find_job(cluster, job.name):
        raise UnfitError(
            f'A job named "{job.name}" exists in {cluster.namespace}. Give this one another --name, or remove that '
            f"one with `trainer k8s delete {job.name}`, which keeps its volume."
        )
    claim_exists = job.needs_claim and has_claim(cluster, job)
    parts = [part for part in parts if not (claim_exists and part["kind"] == "PersistentVolumeClaim")]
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

    for part in left_over:
        cluster.delete(part["kind"], part["metadata"]["name"])
    with ExitStack() as undo:
        for item in (*parts, main):
            cluster.create(item)
            if item["kind"] != "PersistentVolumeClaim":
                undo.callback(_remove, cluster, item)
        undo.pop_all()
    volume = f"on the {'existing' if claim_exists else 'new'} claim {job.claim_name}"
    volume = volume if job.needs_claim else f"in {job.payload.remote} and no claim"
    say(f"Created {main['kind']} {job.name} in {cluster.namespace} ({cluster.context}), with its run {volume}.")


def _remove(cluster: Cluster, item: Object) -> None:
    with suppress(UnfitError):  # the error that led here is the one to show
        cluster.delete(item["kind"], item["metadata"]["name"])


def _warn_of_missing_storage_class(cluster: Cluster, job: Job) -> None:
    key = "shared_storage_class" if job.nodes > 1 else "storage_class"
    with suppress(NoRightsError):  # a right that submitting does not need
        classes = {item["metadata"]["name"]: item["metadata"] for item in cluster.all("StorageClass")}
        marks = [mark for about in classes.values() for mark in about.get("annotations", {}).items()]
        has_default = any(name.endswith("/is-default-class") and value == "true" for name, value in marks)
        if (wanted := getattr(job.pool, key)) not in classes and (wanted or not has_default):
            lacks = f'storage class "{wanted}"' if wanted else "default storage class"
            warn(
                f"the cluster has no {lacks}, so the claim {job.name} may never get a volume. Set {key} in "
                f"a --pool file (there are: {', '.join(classes) or 'none'}), or name a --claim."
            )


def has_claim(cluster: Cluster, job: Job) -> bool:
    """Tell whether the job's claim exists. Refuse one that cannot serve, and warn if a new one would get no volume."""
    claim = cluster.get("PersistentVolumeClaim", job.claim_name)
    if claim is None:
        if job.claim:
            raise UnfitError(f'--claim: {cluster.namespace} has no claim "{job.claim}". Create it, or leave this out.')
        if job.payload.on_volume:
            raise unseen(*job.payload.on_volume[0], "would be read from the job's volume, which is new and empty")
        _warn_of_missing_storage_class(cluster, job)
        return False
    if not job.claim and not is_ours(claim, job.name):
        raise UnfitError(
            f'A claim named "{job.name}" exists, and was not made for this job. Give the job another --name, or '
            f"write to that claim with --claim {job.name}."
        )
    if claim["metadata"].get("deletionTimestamp"):
        raise UnfitError(f'The claim "{job.claim_name}" is being deleted. Wait until it is gone, or name another.')
    if job.nodes > 1 and "ReadWriteMany" not in claim["spec"]["accessModes"]:
        raise UnfitError(
            f'The claim "{job.claim_name}" is not ReadWriteMany, and {job.nodes} nodes must share the run.\n'
            "Name a --claim that is, or another --name for a new one."
        )
    return True


def _is_left_over(cluster: Cluster, part: Object, job: Job) -> bool:
    """Dry-run one object. True where an earlier job of this name, deleted with kubectl, has left it behind."""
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
        if "exceeded quota" in str(error):
            warn(f"the job will wait until the quota has room. {error}")
        elif "violates PodSecurity" in str(error) and (infiniband or role == "Worker"):
            cause, level = ("--infiniband", "privileged") if infiniband else ("A worker's init container", "baseline")
            raise UnfitError(f"{error}\n{cause} needs a namespace at the {level} Pod Security level.") from error
        else:
            raise


_INIT_RESOURCES = {"limits": {"cpu": "100m", "memory": "20Mi"}}  # a quota refuses a container without any
