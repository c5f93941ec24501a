"""A pool profile: how to find one kind of node, and what it offers."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from trainer.errors import UnfitError
from trainer.recipe import text
from trainer.recipe.schema import Count, Section, Text

BUILT_IN = Path(__file__).parent / "pools"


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


def load_pool(name: str) -> Pool:
    """`name` is a built-in profile or a YAML file, which may start from a built-in one with `extends`."""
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
        faults = "".join(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.\n" for fault in error.errors())
        raise UnfitError(f"{faults}A pool's keys are {', '.join(Pool.model_fields)}.") from error
