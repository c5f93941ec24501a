"""A pool profile: how to find one kind of node, and what it offers."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from trainer.errors import UnfitError
from trainer.recipe import text
from trainer.recipe.explain import explain
from trainer.recipe.schema import Count, Section, Text

BUILT_IN = Path(__file__).parent / "pools"
_OWN_LABELS = ("app.kubernetes.io/instance", "app.kubernetes.io/managed-by")
OWN_VOLUMES = {
    "workspace": "/workspace",
    "shm": "/dev/shm",
    "recipe": "/etc/recipe",
    "home-config": "/home/trainer/.config",
    "google-credentials": "/home/trainer/.config/gcloud",
}

# Kubernetes wants text where YAML has read `true` or `false`.
_Value = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


class InfiniBand(Section):
    resources: dict[Text, Count]
    env: dict[Text, str] = Field(default_factory=dict)


class Pool(Section):
    node_labels: dict[Text, Annotated[list[Text], Field(min_length=1)]]  # a node needs any one of them
    tolerations: list[dict[str, Any]] = Field(default=[{"key": "nvidia.com/gpu", "operator": "Exists"}])
    gpus: Count
    cpus: Count  # this and the memory are what a job asks for with all of a node's GPUs
    memory_gib: Count
    storage_gib: Count = 500
    storage_class: Text | None = None
    shared_storage_class: Text | None = None  # ReadWriteMany, for a job on several nodes
    image_pull_secrets: list[Text] = Field(default_factory=list)
    env: dict[Text, str] = Field(default_factory=dict)
    infiniband: InfiniBand | None = None
    service_account: Text | None = None
    priority_class: Text | None = None
    labels: dict[Text, _Value] = Field(default_factory=dict)  # this and the annotations go on every object and pod
    annotations: dict[Text, _Value] = Field(default_factory=dict)
    volumes: list[dict[str, Any]] = Field(default_factory=list)  # this and the mounts as in a pod's own spec
    volume_mounts: list[dict[str, Any]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _leaves_the_jobs_own_alone(self) -> Self:
        if taken := [label for label in _OWN_LABELS if label in self.labels]:
            raise ValueError(f"labels: {taken[0]} is how the job's objects are found. Remove it")
        names = [volume.get("name") for volume in self.volumes]
        for name in names:
            if not isinstance(name, str) or name in OWN_VOLUMES or names.count(name) > 1:
                raise ValueError(f"volumes: each needs a name of its own, other than {', '.join(OWN_VOLUMES)}")
        for mount in self.volume_mounts:
            if mount.get("name") not in names:
                raise ValueError(f"volume_mounts: {mount.get('name')!r} is not the name of one of the volumes")
            path = str(mount.get("mountPath", "")).rstrip("/")
            if not path.startswith("/") or path in OWN_VOLUMES.values():
                others = ", ".join(OWN_VOLUMES.values())
                raise ValueError(f"volume_mounts: {mount['name']} needs an absolute mountPath other than {others}")
        return self


def load_pool(name: str) -> Pool:
    """Load a built-in profile or a YAML file, which may start from a built-in one with `extends`."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}
    path = built_in.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UnfitError(f'--pool: "{name}" is neither a file nor one of {", ".join(built_in)}.')
    values = text.parse(text.read(path), str(path))
    if not isinstance(values, dict):
        raise UnfitError(f"{path}: a pool is a mapping with the keys {', '.join(Pool.model_fields)}.")
    if (parent := values.pop("extends", None)) is not None:
        if str(parent) not in built_in:
            raise UnfitError(f"{path}: extends is {parent!r}; expected one of {', '.join(built_in)}.")
        values = load_pool(parent).model_dump() | values
    try:
        return Pool.model_validate(values)
    except ValidationError as error:
        raise UnfitError("\n".join(f"{path}: {fault}" for fault in explain(error, Pool).values())) from error
