"""Run one `trainer` command as a plain Job on a run's volume, in a pod like those that train."""

import copy
import json
import re
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kubernetes.utils import parse_quantity

from trainer.cluster.kubernetes import claims, manage, pod, render, submit
from trainer.cluster.kubernetes.client import Cluster
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.payload import FILES, Payload, pack
from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.pool import OWN_VOLUMES, load_pool
from trainer.console import redact, say
from trainer.errors import UnfitError
from trainer.recipe.load import built_in_recipes

_RECIPE_COMMANDS = ("prepare", "bench", "check", "preview", "plan")  # these can come before the run, and its claim
_COMMANDS = (*_RECIPE_COMMANDS, "eval", "predict", "export", "report", "push", "logs", "doctor")
_GPUS = {"eval": 1, "predict": 1, "doctor": 1, "bench": sys.maxsize}  # at most; other commands get none
_CPUS, _MEMORY_GIB = 16, 64  # without a GPU
_KEPT_SECONDS = 7 * 24 * 3600
_GPU = "nvidia.com/gpu"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_CONTROLLER_LABEL = re.compile(r"(batch\.kubernetes\.io/)?(controller-uid|job-name)")


@dataclass(frozen=True)
class Task:
    """A command to run beside the job `name`. What is None comes from that job, or has the default of `submit`."""

    name: str
    words: Sequence[str]
    image: str | None = None
    pool: str | None = None
    claim: str | None = None
    secret: str | None = None
    gpus: int | None = None
    cpus: float | None = None
    memory_gib: int | None = None
    as_root: bool = False
    nodes: int = 1  # of the job to come, for which a new claim is made


@dataclass(frozen=True)
class Base:
    """What a task builds on: the training job if there is one, a pod like that job's, and a claim yet to be made."""

    owner: Object | None
    template: Object
    new_claim: Object | None

    @property
    def claim_name(self) -> str | None:
        return manage.claims_of(self.template["spec"]).get("workspace")


def start(cluster: Cluster, task: Task, default_image: str, dry_run: bool = False) -> Object:
    """Create the Job for a `trainer` command, and return it."""
    command = task.words[0]
    if command not in _COMMANDS:
        raise UnfitError(
            f'"{command}" is not one of {", ".join(_COMMANDS)}.\n'
            "Write it like `trainer k8s run NAME -- eval runs/NAME`. To train, use `trainer k8s submit`."
        )
    owner = find_owner(cluster, task.name)
    words, payload = _shipped(task, manage.template_of(cluster, owner) if owner else None)
    base = base_of(cluster, task, owner, payload, default_image, may_create_claim=command in _RECIPE_COMMANDS)
    if command not in ("bench", "logs"):
        require_volume(task, base)
    job = job_of(cluster, replace(task, words=words), base, has_files=bool(payload.files))
    return create(cluster, job, base, payload.files, dry_run)


def find_owner(cluster: Cluster, name: str) -> Object | None:
    job = manage.find_job(cluster, name) if name else None
    return job if manage.is_ours(job, name) else None


def base_of(
    cluster: Cluster, task: Task, owner: Object | None, payload: Payload, default_image: str, may_create_claim: bool
) -> Base:
    """Return the owner's pod. Where there is no owner, or options replace its own, make one as `submit` would."""
    template = manage.template_of(cluster, owner) if owner else None
    own_claim = manage.claims_of(template["spec"]).get("workspace") if template else None
    lacks_claim = own_claim == task.name and cluster.get("PersistentVolumeClaim", task.name) is None
    inherits = template is not None and not (task.pool or task.claim or task.secret)
    if template and inherits and not lacks_claim:
        return Base(owner, template, None)

    # A job that was applied without its claim says what kind of claim it needs.
    pool = load_pool(task.pool or (manage.pool_of(owner) if owner and lacks_claim else "plain"))
    job = Job(
        payload=replace(payload, files={}, remote=None),
        pool=pool,
        name=task.name,
        image=template["spec"]["containers"][0]["image"] if template else default_image,
        kind="job",
        nodes=max(task.nodes, manage.node_count(owner) if owner and lacks_claim else 1),
        gpus=pool.gpus,
        secret=task.secret or "trainer-secrets",
        claim=task.claim or (None if lacks_claim else own_claim),
    )
    if not may_create_claim and not job.claim and cluster.get("PersistentVolumeClaim", job.name) is None:
        missing = "no claim" if owner else "neither a job nor a claim"
        raise UnfitError(f'There is {missing} "{task.name}" in {cluster.namespace}. Name a volume with --claim.')
    new_claim = claims.to_create(cluster, job)
    if template is None or not inherits:
        template = render.objects(job)[-1]["spec"]["template"]
    return Base(owner, template, new_claim)


def require_volume(task: Task, base: Base) -> None:
    if base.claim_name is None:
        raise UnfitError(
            f"{task.name} has no volume: its run is in {manage.run_of(base.owner or {})}. Name a volume with --claim, "
            "or fetch the run to a machine of your own with its `trainer train` command."
        )


def job_of(cluster: Cluster, task: Task, base: Base, has_files: bool) -> Object:
    """Return the Job that runs the task's words."""
    name = f"{task.name}-{task.words[0]}-{secrets.token_hex(2)}"
    spec = _pod(base.template["spec"], task, name if has_files else None)
    _place(cluster, base, spec)
    inherited = base.template["metadata"]
    # Kubernetes adds labels of its own to a Job's template, by which that Job would take this pod for its own.
    labels = {key: value for key, value in inherited.get("labels", {}).items() if not _CONTROLLER_LABEL.fullmatch(key)}
    metadata = {"labels": labels | render.labels_of(name), "annotations": inherited.get("annotations", {})}
    job_spec = {
        "backoffLimit": 3,
        "podFailurePolicy": render.failure_policy(),
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "template": {"metadata": metadata, "spec": spec},
    }
    job: Object = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata | {"name": name}, "spec": job_spec}
    queue = manage.queue_of(base.owner) if base.owner else None
    if queue and _gpus(spec):
        job["metadata"]["labels"] = metadata["labels"] | {render.QUEUE_LABEL: queue}
        job_spec["suspend"] = True
    return job


def create(cluster: Cluster, job: Object, base: Base, files: dict[str, str], dry_run: bool = False) -> Object:
    """Create a task's Job, its files and a missing claim, once the server has accepted them. Return the Job."""
    name = job["metadata"]["name"]
    submit.try_pod(cluster, name, "Job", job["spec"]["template"])
    cluster.create(job, dry_run=True)
    if dry_run:
        return job
    if base.new_claim:
        cluster.create(base.new_claim)
        say(f"Created the claim {base.claim_name}, which a job of that name will use.")
    created = cluster.create(job)
    if files:  # owned by the Job, so that they go with it
        owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": created["metadata"]["uid"]}]
        labels = job["spec"]["template"]["metadata"]["labels"]
        metadata = {"name": pod.files_name(name), "labels": labels, "ownerReferences": owners}
        try:
            cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files})
        except UnfitError:
            cluster.delete("Job", name)
            raise
    return created


def _shipped(task: Task, template: Object | None) -> tuple[list[str], Payload]:
    """Return the command's words as the pod needs them, and the recipe that travels with them."""
    command, *rest = task.words
    overrides = [word for word in rest if re.match(r"[\w.]+=", word)]
    recipe = next((word for word in rest if word in built_in_recipes() or Path(word).is_file()), None)
    if command not in _RECIPE_COMMANDS or recipe is None:
        written = json.dumps(rest, ensure_ascii=False)
        if redact(written) != written:
            raise UnfitError("The command holds a credential, which the job would show. Use the secret.")
        return [command, *rest], Payload(task.name, [], {}, [])
    inherited = template["spec"]["containers"][0]["volumeMounts"] if template and not task.pool else []
    mounts = [mount for mount in inherited if mount["name"] not in OWN_VOLUMES]
    payload = pack(recipe, overrides, "--smoke" in rest, load_pool(task.pool).volume_mounts if task.pool else mounts)
    flags = [word for word in rest if word not in (recipe, "--config", *overrides)]
    return [command, *payload.words, *flags], payload


def _gpus(spec: Object) -> int:
    return int(spec["containers"][0]["resources"].get("limits", {}).get(_GPU, 0))


def _resources(training: Object, task: Task) -> Object:
    """Return what the task asks for: its GPUs, and their share of what a training pod has."""
    offered = _gpus(training)
    usual = min(_GPUS.get(task.words[0], 0), offered)
    gpus = usual if task.gpus is None else task.gpus
    resources = training["containers"][0]["resources"]
    sizes = resources["requests"] | resources.get("limits", {})
    cpus, memory_gib = float(parse_quantity(sizes["cpu"])), float(parse_quantity(sizes["memory"])) / 2**30
    if not gpus:
        cpus, memory_gib = min(cpus, _CPUS), min(memory_gib, _MEMORY_GIB)
    elif offered:
        cpus, memory_gib = cpus * gpus / offered, memory_gib * gpus / offered
    limits = {"memory": f"{task.memory_gib or max(1, int(memory_gib))}Gi"}
    if gpus:
        limits[_GPU] = str(gpus)
    return {"requests": {"cpu": str(task.cpus or max(1, int(cpus)))} | limits, "limits": limits}


def _pod(training: Object, task: Task, files_of: str | None) -> Object:
    """Return the spec of a training pod, changed to run the task alone."""
    spec: Object = copy.deepcopy(training) | {"restartPolicy": "Never"}
    spec.pop("subdomain", None)
    container = spec["containers"][0]
    container.pop("ports", None)
    container |= {
        "name": "trainer",
        "image": task.image or container["image"],
        "args": [pod.literal(word) for word in task.words],
        "resources": _resources(training, task),
    }
    own = {"TRAINER_IMAGE": container["image"], "TRAINER_GPUS": str(_gpus(spec))}
    if not _gpus(spec):
        own["CUDA_VISIBLE_DEVICES"] = ""
    dropped = (*own, "NCCL_NET", *render.TOPOLOGY_VARIABLES)
    container["env"] = [entry for entry in container["env"] if entry["name"] not in dropped]
    container["env"] += [{"name": name, "value": value} for name, value in own.items()]
    if task.as_root:
        spec["securityContext"], container["securityContext"] = pod.security(as_root=True)
    if task.image:
        container.pop("imagePullPolicy", None)
        container |= pod.pull_policy(task.image)
    if files_of:
        spec["volumes"] = [volume for volume in spec["volumes"] if volume["name"] != "recipe"]
        spec["volumes"].append({"name": "recipe", "configMap": {"name": pod.files_name(files_of)}})
        container["volumeMounts"] = [mount for mount in container["volumeMounts"] if mount["name"] != "recipe"]
        container["volumeMounts"].append({"name": "recipe", "mountPath": FILES})
    return spec


def _place(cluster: Cluster, base: Base, spec: Object) -> None:
    """Change where the pod may run, which its template has from the training job's pool."""
    claim = cluster.get("PersistentVolumeClaim", base.claim_name) if base.claim_name else None
    pods = manage.pods_of(cluster, base.owner) if base.owner else []
    nodes = [it["spec"]["nodeName"] for it in pods if it["status"]["phase"] == "Running"]
    if nodes and claim and "ReadWriteMany" not in claim["spec"]["accessModes"]:  # only that node can mount it
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": nodes[:1]}]}
        spec["affinity"] = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [term]}}}
    elif not _gpus(spec):  # any node will do
        terms = spec.pop("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms")
        if terms and base.claim_name and not (claim and claim["spec"].get("volumeName")):
            # A disk is made in the zone of the first pod that mounts it, and the job's GPUs must be in that zone.
            spec["affinity"] = {"nodeAffinity": {_PREFERRED: [{"weight": 100, "preference": term} for term in terms]}}
