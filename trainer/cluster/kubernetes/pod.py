"""The pod that runs on each node, whichever operator starts it."""

import re
from typing import Any

from trainer.cluster.kubernetes.job import Job
from trainer.cluster.kubernetes.payload import FILES, VOLUME
from trainer.storage.hub import SECRET_VARIABLE

Object = dict[str, Any]

USER = 10001  # the Dockerfile's
GRACE_SECONDS = 600  # for the micro-batch under way, and a save
SECRET_KEYS = ("HF_TOKEN", "WANDB_API_KEY")
S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL")
_NO_SIDECAR = {"sidecar.istio.io/inject": "false"}  # it would break the ranks' connections, and outlive them


def files_name(job_name: str) -> str:
    return f"{job_name}-recipe"


def literal(word: str) -> str:
    """Escape a word, since the kubelet expands $(NAME) in arguments and variables, and reads $$ as $."""
    return word.replace("$", "$$")


def arguments(job: Job) -> list[str]:
    """For the image's entrypoint. A `command` would replace that, and with it the reaper of orphans."""
    flags = ["--smoke"] * job.smoke + ([f"--launcher={job.launcher}"] if job.launcher else [])
    return [literal(word) for word in ["train", *job.payload.words, *flags]]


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
        for key in SECRET_KEYS + S3_KEYS * job.payload.uses_s3 + ("VLLM_API_KEY",) * job.payload.uses_vllm
        if key not in job.pool.env
    ]


def _resources(job: Job) -> Object:
    if job.smoke:
        return {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "8Gi"}}
    cpus, memory = (max(1, whole * job.gpus // job.pool.gpus) for whole in (job.pool.cpus, job.pool.memory_gib))
    limits = {"memory": f"{memory}Gi", "nvidia.com/gpu": str(job.gpus)}
    if job.infiniband and job.pool.infiniband:
        limits |= {name: str(count) for name, count in job.pool.infiniband.resources.items()}
    return {"requests": {"cpu": str(cpus)} | limits, "limits": limits}


def _security(job: Job) -> tuple[Object, Object]:
    """For the pod, and for its container."""
    user: Object = {"runAsNonRoot": True, "runAsUser": USER}
    capabilities = {"drop": ["ALL"]}
    if job.infiniband:
        # RDMA pins memory, and Kubernetes gives an added capability to root alone. The second lets root go on with
        # a run that the image's own user began.
        user, capabilities["add"] = {"runAsUser": 0}, ["IPC_LOCK", "DAC_OVERRIDE"]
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


def pod_spec(job: Job, container: Object) -> Object:
    """`container` holds what is the operator's own: the name, and perhaps a port."""
    disk: Object = {"persistentVolumeClaim": {"claimName": job.claim_name}} if job.needs_claim else {"emptyDir": {}}
    volumes: dict[str, Object] = {
        VOLUME: {"name": "workspace"} | disk,
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{8 * ranks_per_node(job)}Gi"}},
    }
    if job.payload.files:
        volumes[FILES] = {"name": "recipe", "configMap": {"name": files_name(job.name)}}
    of_pod, of_container = _security(job)
    container = {
        "name": container["name"],
        "image": job.image,
        **pull_policy(job.image),
        **container,
        "workingDir": VOLUME,
        "env": _environment(job),
        "resources": _resources(job),
        "volumeMounts": [{"name": it["name"], "mountPath": at} for at, it in volumes.items()] + job.pool.volume_mounts,
        "securityContext": of_container,
        "terminationMessagePolicy": "FallbackToLogsOnError",  # what `trainer k8s status` shows
    }
    pull_secrets = [{"name": name} for name in job.pool.image_pull_secrets]
    return {
        "containers": [container],
        **({"imagePullSecrets": pull_secrets} if pull_secrets else {}),
        **({"serviceAccountName": job.pool.service_account} if job.pool.service_account else {}),
        **({"priorityClassName": job.pool.priority_class} if job.pool.priority_class else {}),
        "volumes": [*volumes.values(), *job.pool.volumes],
        **_placement(job),
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "securityContext": of_pod,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
