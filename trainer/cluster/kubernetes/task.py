"""Run one `trainer` command as a plain Job on a run's volume, in a pod like those that train."""

import copy
import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kubernetes.utils import parse_quantity

from trainer import errors
from trainer.cluster.kubernetes import manage, pod, render, submit
from trainer.cluster.kubernetes.client import Cluster, NotInstalledError
from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.payload import FILES, Payload, pack
from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.pool import load_pool
from trainer.console import redact, say
from trainer.errors import UnfitError
from trainer.recipe.load import built_in_recipes

_RECIPE_COMMANDS = ("prepare", "bench", "check", "preview", "plan")  # these can come before the run, and its claim
_COMMANDS = (*_RECIPE_COMMANDS, "eval", "predict", "export", "report", "push", "logs", "doctor")
_GPUS = {"eval": 1, "predict": 1, "doctor": 1, "bench": None}  # None for all of a node's; other commands get none
_CPUS, _MEMORY_GIB = 16, 64  # without a GPU
_KEPT_SECONDS = 7 * 24 * 3600
_GPU = "nvidia.com/gpu"


@dataclass(frozen=True)
class Task:
    """What is None comes from the job `name` where that exists, and else has the default of `submit`."""

    name: str
    words: Sequence[str]
    image: str | None = None
    pool: str | None = None
    claim: str | None = None
    secret: str | None = None
    gpus: int | None = None
    cpus: int | None = None
    memory_gib: int | None = None
    nodes: int = 1  # of the job to come, for which a new claim is made


def start(cluster: Cluster, task: Task, default_image: str, dry_run: bool = False) -> Object:
    """Create the Job, and return it."""
    if task.words[0] not in _COMMANDS:
        raise UnfitError(
            f'"{task.words[0]}" is not one of {", ".join(_COMMANDS)}.\n'
            "Write it like `trainer k8s run NAME -- eval runs/NAME`. To train, use `trainer k8s submit`."
        )
    owner = None
    with suppress(NotInstalledError):
        owner = manage.find_job(cluster, task.name)
    owner = owner if manage.is_ours(owner, task.name) else None
    template = manage.template_of(cluster, owner) if owner else None
    words, payload = _shipped(task, template)
    claims: list[Object] = []
    if template is None or task.pool or task.claim or task.secret:
        template, claims = _from_options(cluster, task, payload, template, default_image)
    if _claim_of(template) is None and task.words[0] not in ("bench", "logs"):
        raise UnfitError(
            f"{task.name} has no volume: its run is in {manage.run_of(owner or {})}. Name a volume with --claim, or "
            "fetch the run to a machine of your own with its `trainer train` command."
        )

    name = f"{task.name}-{task.words[0]}-{secrets.token_hex(2)}"
    spec = _pod(template["spec"], task, words, name if payload.files else None)
    if owner is not None:
        _follow_the_volume(cluster, owner, spec, _claim_of(template))
    labels = template["metadata"].get("labels", {}) | render.labels_of(name)
    metadata = {"labels": labels, "annotations": template["metadata"].get("annotations", {})}
    final = {"operator": "In", "values": [errors.FAILED, errors.UNFIT]}
    body: Object = {
        "backoffLimit": 3,
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": final}]},
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "template": {"metadata": metadata, "spec": spec},
    }
    queue = {render.QUEUE_LABEL: queued} if owner and (queued := manage.queue_of(owner)) and _gpus(spec) else {}
    about = metadata | {"name": name, "labels": labels | queue}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": about, "spec": body | {"suspend": bool(queue)}}

    submit.try_pod(cluster, task.name, task.words[0], body["template"])
    for item in (*claims, job):
        cluster.create(item, dry_run=True)
    if dry_run:
        return job
    for claim in claims:
        cluster.create(claim)
        say(f"Created the claim {task.name}, which a job of that name will use.")
    created = cluster.create(job)
    if payload.files:  # owned by the Job, so that it goes with it
        owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": created["metadata"]["uid"]}]
        about = {"name": pod.files_name(name), "labels": labels, "ownerReferences": owners}
        try:
            cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": about, "data": payload.files})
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
        if redact(written := json.dumps(rest, ensure_ascii=False)) != written:
            raise UnfitError("The command holds a credential, which the job would show. Use the secret.")
        return [command, *rest], Payload(task.name, [], {}, [], uses_s3=True)
    inherited = template["spec"]["containers"][0]["volumeMounts"] if template and not task.pool else []
    mounts = [mount for mount in inherited if mount["name"] not in ("workspace", "shm", "recipe")]
    payload = pack(recipe, overrides, "--smoke" in rest, load_pool(task.pool).volume_mounts if task.pool else mounts)
    flags = [word for word in rest if word not in (recipe, "--config", *overrides)]
    return [command, *payload.words, *flags], payload


def _claim_of(template: Object) -> str | None:
    workspace = next(volume for volume in template["spec"]["volumes"] if volume["name"] == "workspace")
    return workspace.get("persistentVolumeClaim", {}).get("claimName") or None


def _from_options(
    cluster: Cluster, task: Task, payload: Payload, owners: Object | None, default_image: str
) -> tuple[Object, list[Object]]:
    """Return the template of a job with these options, and its claim if that is yet to be made."""
    pool = load_pool(task.pool or "plain")
    job = Job(
        payload=Payload(payload.name, [], {}, payload.on_volume, uses_s3=payload.uses_s3),
        pool=pool,
        name=task.name,
        image=owners["spec"]["containers"][0]["image"] if owners else default_image,
        kind="pytorchjob",
        nodes=task.nodes,
        gpus=pool.gpus,
        secret=task.secret or "trainer-secrets",
        claim=task.claim or (_claim_of(owners) if owners else None),
    )
    *claims, main = render.objects(job)
    if submit.has_claim(cluster, job):
        claims = []
    elif task.words[0] not in _RECIPE_COMMANDS:
        raise UnfitError(f'There is neither a job nor a claim "{task.name}" in {cluster.namespace}. Add --claim.')
    return render.pod_templates(main)["Master"], claims


def _gpus(spec: Object) -> int:
    return int(spec["containers"][0]["resources"].get("limits", {}).get(_GPU, 0))


def _pod(training: Object, task: Task, words: list[str], files_of: str | None) -> Object:
    spec: Object = copy.deepcopy(training) | {"restartPolicy": "Never"}
    container, offered = spec["containers"][0], _gpus(spec)
    usual = _GPUS.get(words[0], 0)
    gpus = task.gpus if task.gpus is not None else offered if usual is None else min(usual, offered)
    requests = container["resources"]["requests"]
    share = gpus / offered if gpus and offered else 1
    cpus, memory = (float(parse_quantity(requests[key])) * share for key in ("cpu", "memory"))
    if not gpus:
        spec.pop("affinity", None)  # any node will do
        cpus, memory = min(cpus, _CPUS), min(memory, _MEMORY_GIB * 2**30)
    limits = {"memory": f"{task.memory_gib or max(1, int(memory / 2**30))}Gi"} | ({_GPU: str(gpus)} if gpus else {})
    container.pop("ports", None)
    container |= {
        "name": "trainer",
        "image": task.image or container["image"],
        "args": [pod.literal(word) for word in words],
        "resources": {"requests": {"cpu": str(task.cpus or max(1, int(cpus)))} | limits, "limits": limits},
    }
    own = {"TRAINER_IMAGE": container["image"], "TRAINER_GPUS": str(gpus)}
    own |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    container["env"] = [entry for entry in container["env"] if entry["name"] not in (*own, "NCCL_NET")]
    container["env"] += [{"name": name, "value": value} for name, value in own.items()]
    if task.image:
        container.pop("imagePullPolicy", None)
        container |= pod.pull_policy(task.image)
    if files_of:
        spec["volumes"] = [volume for volume in spec["volumes"] if volume["name"] != "recipe"]
        spec["volumes"].append({"name": "recipe", "configMap": {"name": pod.files_name(files_of)}})
        container["volumeMounts"] = [mount for mount in container["volumeMounts"] if mount["name"] != "recipe"]
        container["volumeMounts"].append({"name": "recipe", "mountPath": FILES})
    return spec


def _follow_the_volume(cluster: Cluster, owner: Object, spec: Object, claim_name: str | None) -> None:
    """Place the pod beside the running one, if only one node at a time can mount their claim."""
    claim = cluster.get("PersistentVolumeClaim", claim_name) if claim_name else None
    nodes = [it["spec"]["nodeName"] for it in manage.pods_of(cluster, owner) if it["status"]["phase"] == "Running"]
    if nodes and claim and "ReadWriteMany" not in claim["spec"]["accessModes"]:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": nodes[:1]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        spec["affinity"] = {"nodeAffinity": required}
