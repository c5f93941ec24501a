"""A job as the user asks for it, checked before anything is rendered."""

import re
from dataclasses import dataclass

from trainer.cluster.kubernetes.payload import Payload
from trainer.cluster.kubernetes.pool import Pool
from trainer.errors import UnfitError

_LONGEST_NAME = 40  # JobSet adds up to 16 characters to name a pod, and the operator 10; a label holds 63


@dataclass(frozen=True)
class Job:
    payload: Payload
    pool: Pool
    name: str
    image: str
    kind: str
    nodes: int
    gpus: int  # on each node
    secret: str
    namespace: str | None = None
    queue: str | None = None
    claim: str | None = None  # one that exists; without it, the job gets a claim of its own name
    infiniband: bool = False
    smoke: bool = False
    launcher: str | None = None
    pool_option: str = "plain"  # --pool as it was given, with which the claim can be made later

    def __post_init__(self) -> None:
        check_names(self.name, namespace=self.namespace, claim=self.claim, secret=self.secret)
        if self.gpus > self.pool.gpus:
            raise UnfitError(f"--gpus is {self.gpus}, and a node of this pool has {self.pool.gpus}. Add --nodes.")
        if self.infiniband and self.nodes == 1:
            raise UnfitError("--infiniband joins nodes, and this job has one. Add --nodes 2, or leave it out.")
        if self.infiniband and self.pool.infiniband is None:
            raise UnfitError("--infiniband: this pool has no `infiniband` section. Name a --pool that has one.")

    @property
    def claim_name(self) -> str:
        return self.claim or self.name

    @property
    def needs_claim(self) -> bool:
        """Tell whether the run must be on a volume. One pod alone can resume from output.remote instead."""
        return bool(self.claim or self.nodes > 1 or self.payload.on_volume or not self.payload.remote)


def check_names(job_name: str, **options: str | None) -> None:
    """Refuse a job's name, or an option's value, that Kubernetes would not take."""
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", job_name) or len(job_name) > _LONGEST_NAME:
        raise UnfitError(
            f'"{job_name}" cannot name a job. Give --name up to {_LONGEST_NAME} lower-case letters, digits and '
            "hyphens, with a letter first and no hyphen last."
        )
    for option, value in options.items():
        if value is not None and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", value):
            raise UnfitError(f'--{option}: "{value}" is not a Kubernetes name: lower-case letters, digits, hyphens.')


def default_name(recipe_name: str, smoke: bool) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", recipe_name.lower()).strip("-")
    return f"{name}-smoke" if smoke else name
