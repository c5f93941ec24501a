"""Check a job's volume claim against the cluster: whether the one there can serve, or a new one would get a volume."""

from contextlib import suppress

from trainer.cluster.kubernetes import render
from trainer.cluster.kubernetes.client import Cluster, NoRightsError
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.manage import is_ours
from trainer.cluster.kubernetes.payload import unseen
from trainer.cluster.kubernetes.pod import Object
from trainer.console import warn
from trainer.errors import UnfitError


def to_create(cluster: Cluster, job: Job) -> Object | None:
    """Return the job's claim if it is yet to be created, after a dry run. Refuse an existing one that cannot serve."""
    existing = cluster.get("PersistentVolumeClaim", job.claim_name)
    if existing is not None:
        _require_fit(existing, job)
        return None
    if job.claim:
        raise UnfitError(f'--claim: {cluster.namespace} has no claim "{job.claim}". Create it, or leave this out.')
    if job.payload.on_volume:
        raise unseen(*job.payload.on_volume[0], "would be read from the job's volume, which is new and empty")
    _warn_of_missing_storage_class(cluster, job)
    claim = render.claim(job.name, job.namespace, job.pool, job.nodes)
    cluster.create(claim, dry_run=True)
    return claim


def _require_fit(claim: Object, job: Job) -> None:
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
            f"Name a --claim that is, or another --name for a new one. `trainer k8s cp` and `run` make a shared one "
            f"with --nodes {job.nodes}."
        )


def _warn_of_missing_storage_class(cluster: Cluster, job: Job) -> None:
    key = "shared_storage_class" if job.nodes > 1 else "storage_class"
    with suppress(NoRightsError):  # a right that submitting does not need
        classes = {item["metadata"]["name"]: item["metadata"] for item in cluster.all("StorageClass")}
        marks = [mark for metadata in classes.values() for mark in metadata.get("annotations", {}).items()]
        has_default = any(name.endswith("/is-default-class") and value == "true" for name, value in marks)
        named = getattr(job.pool, key)
        if named not in classes and (named or not has_default):
            lacks = f'storage class "{named}"' if named else "default storage class"
            warn(
                f"the cluster has no {lacks}, so the claim {job.name} may never get a volume. Set {key} in "
                f"a --pool file (there are: {', '.join(classes) or 'none'}), or name a --claim."
            )
