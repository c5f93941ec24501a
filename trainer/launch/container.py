"""Check that a container of our image was started with a volume for its run, and with enough shared memory."""

import os
import shlex
import sys
from pathlib import Path

import psutil

from trainer.console import size, warn
from trainer.errors import UnfitError
from trainer.recipe.schema import Recipe
from trainer.recipe.variables import value_variables
from trainer.storage.files import mount_point

_IMAGE = "TRAINER_IMAGE"  # the Dockerfile sets it, so other containers are left alone
_ENTRYPOINT = ["tini", "-s", "--", "trainer"]
_WORKSPACE = Path("/workspace")
_SHARED_BYTES_PER_RANK = 2**28


def require_volume(recipe: Recipe, has_gpus: bool) -> None:
    """Refuse a new run that is on no volume and has no upload, since it would vanish with its container."""
    output = recipe.output
    if _IMAGE not in os.environ or output.ephemeral or output.remote or output.hub_repo:
        return
    run = Path(output.dir).expanduser().resolve()
    if not _is_on_volume(run):
        raise UnfitError(
            f"output.dir: {run} is on no volume, so the run would vanish with this container.\n"
            "Mount one. With Docker, add your own options to this command:\n"
            f"  {_corrected_command(recipe, run, has_gpus)}\n"
            "Or upload the run with output.remote or output.hub_repo. For a run that you do not need to keep, add "
            "output.ephemeral=true."
        )


def _is_on_volume(path: Path) -> bool:
    mount = mount_point(path)
    kinds = {Path(part.mountpoint): part.fstype for part in psutil.disk_partitions(all=True)}
    return mount != Path("/") and kinds[mount] != "tmpfs"


def _corrected_command(recipe: Recipe, run: Path, has_gpus: bool) -> str:
    words = ["docker run --rm"]
    if has_gpus:
        words.append("--gpus all")
    words.append('--shm-size 64g --stop-timeout 600 --user "$(id -u):$(id -g)" --volume "$PWD:/workspace"')
    if not run.is_relative_to(_WORKSPACE):
        folder = shlex.quote(f"runs/{run.name}")
        words.insert(0, f"mkdir -p {folder} &&")  # or Docker would make it, owned by root
        words.append(f'--volume "$PWD"/{folder}:{shlex.quote(str(run))}')
    words += [f"--env {name}" for name in value_variables(recipe) if name in os.environ]
    image = os.environ[_IMAGE].partition(" ")[0]  # without its revision
    return " ".join([*words, shlex.join([image, *_container_arguments()])])


def _container_arguments() -> list[str]:
    """Return what the image's entrypoint was given. In a sweep, that is not this process's own command."""
    for parent in psutil.Process().parents():
        line = parent.cmdline()
        if line[: len(_ENTRYPOINT)] == _ENTRYPOINT:
            return line[len(_ENTRYPOINT) :]
    return sys.argv[1:]


def warn_of_small_shm(local_ranks: int) -> None:
    """Warn if /dev/shm, through which NCCL passes data between a node's ranks, is too small for them."""
    if _IMAGE not in os.environ or local_ranks == 1:
        return
    shared = psutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else 0
    if shared < local_ranks * _SHARED_BYTES_PER_RANK:
        warn(
            f"/dev/shm has {size(shared)}, too little for {local_ranks} ranks, and NCCL may fail. "
            "Add --shm-size 64g to `docker run`."
        )
