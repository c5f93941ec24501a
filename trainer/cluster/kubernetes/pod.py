"""The pod that runs on each node, whichever kind of job it belongs to."""

import re
from typing import Any

from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.payload import VOLUME
from trainer.cluster.kubernetes.pool import OWN_VOLUMES
from trainer.storage.hub import SECRET_VARIABLE

Object = dict[str, Any]

USER = 10001  # the Dockerfile's
GRACE_SECONDS = 600  # for the micro-batch under way, and a save
GOOGLE_KEY = "google-credentials.json"  # in the secret
TCP_NOTICE = "The nodes will talk over TCP, which is slow for a sharded model. --infiniband joins them by InfiniBand."
_NO_SIDECAR = {"sidecar.istio.io/inject": "false"}  # it would break the ranks' connections, and outlive them


def files_name(job_name: str) -> str:
    return f"{job_name}-recipe"


def literal(word: str) -> str:
    """Escape a word, since the kubelet expands $(NAME) in arguments and variables, and reads $$ as $."""
    return word.replace("$", "$$")


def arguments(job: Job) -> list[str]:
    """Return the words for the image's entrypoint. A `command` would replace that, and its reaper of orphans."""
    words = ["train", *job.payload.words]
    if job.smoke:
        words.append("--smoke")
    if job.launcher:
        words.append(f"--launcher={job.launcher}")
    return [literal(word) for word in words]


def ranks_per_node(job: Job) -> int:
    return 1 if job.smoke else job.gpus


def _environment(job: Job) -> list[Object]:
    values = {
        "HF_HOME": f"{VOLUME}/cache/huggingface",
        "TRAINER_CACHE": f"{VOLUME}/cache/recipe-trainer",
        "TRAINER_IMAGE": job.image,
        SECRET_VARIABLE: job.secret,
        "TRAINER_GPUS": str(0 if job.smoke else job.gpus),  # so that a pod which sees none does not train on its CPU
    }
    if job.infiniband and job.pool.infiniband:
        values |= {"NCCL_NET": "IB"} | job.pool.infiniband.env  # with that, NCCL fails rather than crawl over TCP
    variables: list[Object] = [{"name": name, "value": literal(text)} for name, text in (values | job.pool.env).items()]
    variables.append({"name": "TRAINER_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
    # Optional: a public model needs neither, and a pod that waits for a secret would hold its GPUs in silence.
    return variables + [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": job.secret, "key": key, "optional": True}}}
        for key in job.payload.variables or ()
        if key not in values | job.pool.env
    ]


def uses_tcp(spec: Object, nodes: int) -> bool:
    """Tell whether a job of such pods has several nodes, and names no other network for NCCL."""
    network = {entry["name"]: entry.get("value") for entry in spec["containers"][0].get("env", [])}.get("NCCL_NET")
    return nodes > 1 and network in (None, "Socket")


def _resources(job: Job) -> Object:
    if job.smoke:  # little, so that the smallest of clusters has room for two
        return {"requests": {"cpu": "500m", "memory": "4Gi"}, "limits": {"memory": "8Gi"}}
    cpus, memory = (max(1, whole * job.gpus // job.pool.gpus) for whole in (job.pool.cpus, job.pool.memory_gib))
    limits = {"memory": f"{memory}Gi", "nvidia.com/gpu": str(job.gpus)}
    if job.infiniband and job.pool.infiniband:
        limits |= {name: str(count) for name, count in job.pool.infiniband.resources.items()}
    return {"requests": {"cpu": str(cpus)} | limits, "limits": limits}


def security(as_root: bool, pins_memory: bool = False) -> tuple[Object, Object]:
    """Return the security context of a pod, and that of its container.

    RDMA pins memory, which takes IPC_LOCK, and Kubernetes gives an added capability to root alone. Root without
    DAC_OVERRIDE could not write where the image's own user has: in a run to resume, a cache, or copied data.
    """
    user: Object = {"runAsNonRoot": True, "runAsUser": USER}
    capabilities = {"drop": ["ALL"]}
    if as_root:
        user = {"runAsUser": 0}
        capabilities["add"] = ["IPC_LOCK", "DAC_OVERRIDE"] if pins_memory else ["DAC_OVERRIDE"]
    group = {"runAsGroup": USER, "fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    return (
        user | group | {"seccompProfile": {"type": "RuntimeDefault"}},
        {"allowPrivilegeEscalation": False, "capabilities": capabilities},
    )


def _placement(job: Job) -> Object:
    terms = [
        {"matchExpressions": [{"key": label, "operator": "In", "values": values}]}
        for label, values in job.pool.node_labels.items()
    ]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    return ({"affinity": affinity} if terms else {}) | {"tolerations": job.pool.tolerations}


def pull_policy(image: str) -> Object:
    """Have a registry's image pulled at every start, unless its name pins its content. A node's copy may be stale."""
    is_pinned = re.search(r"@sha256:|-[0-9a-f]{12}$", image)
    return (
        {"imagePullPolicy": "Always"} if "/" in image and not is_pinned and not image.startswith("localhost/") else {}
    )


def pod_metadata(job: Job, labels: dict[str, str]) -> Object:
    """Return a pod's labels and annotations. Istio reads the label, and its older releases the annotation."""
    return {"labels": _NO_SIDECAR | job.pool.labels | labels, "annotations": _NO_SIDECAR | job.pool.annotations}


def _volumes(job: Job) -> dict[str, Object]:
    """Return the job's own volumes, by where they are mounted."""
    disk: Object = {"persistentVolumeClaim": {"claimName": job.claim_name}} if job.needs_claim else {"emptyDir": {}}
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{8 * ranks_per_node(job)}Gi"}}
    sources: dict[str, Object] = {"workspace": disk, "shm": shared_memory}
    if job.payload.files:
        sources["recipe"] = {"configMap": {"name": files_name(job.name)}}
    if job.payload.uses_google:
        # Where Google's client looks by itself. A variable would name the file even if the secret had none, and so
        # rule out a workload identity. The folder above is a volume too, or root would own it.
        items = [{"key": GOOGLE_KEY, "path": "application_default_credentials.json"}]
        sources["home-config"] = {"emptyDir": {}}
        sources["google-credentials"] = {"secret": {"secretName": job.secret, "items": items, "optional": True}}
    return {OWN_VOLUMES[name]: {"name": name} | source for name, source in sources.items()}


def pod_spec(job: Job, container: Object) -> Object:
    """Return the spec of a job's pods. `container` has what the kind of job decides, such as its name and port."""
    volumes = _volumes(job)
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    of_pod, of_container = security(as_root=job.infiniband, pins_memory=job.infiniband)
    container = {
        "name": container["name"],
        "image": job.image,
        **pull_policy(job.image),
        **container,
        "workingDir": VOLUME,
        "env": _environment(job) + container.get("env", []),
        "resources": _resources(job),
        "volumeMounts": mounts + job.pool.volume_mounts,
        "securityContext": of_container,
        "terminationMessagePolicy": "FallbackToLogsOnError",  # what `trainer k8s status` shows
    }
    if job.payload.variables is None:
        container["envFrom"] = [{"secretRef": {"name": job.secret, "optional": True}}]
    spec: Object = {"containers": [container]}
    if job.pool.image_pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in job.pool.image_pull_secrets]
    if job.pool.service_account:
        spec["serviceAccountName"] = job.pool.service_account
    if job.pool.priority_class:
        spec["priorityClassName"] = job.pool.priority_class
    return spec | {
        "volumes": [*volumes.values(), *job.pool.volumes],
        **_placement(job),
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "securityContext": of_pod,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
