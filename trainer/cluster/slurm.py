"""An sbatch script that runs one `trainer train` on each node, and requeues itself where a restart resumes."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from trainer.cluster.mounts import before_wildcards
from trainer.console import redact
from trainer.errors import UnfitError

GRACE_SECONDS = 600  # for the micro-batch under way, and a save
REQUEUES = 50
_CPUS_PER_GPU, _GIB_PER_GPU = 8, 100
CODE_FOLDER = "cache/code"
_RECIPE_FILE = '"cache/recipes/$SLURM_JOB_ID.yaml"'

_RUN = """\
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
[[ $(scontrol show node --oneliner "${{hosts[0]}}") =~ NodeAddr=([^ ]+) ]]
export PET_MASTER_ADDR=${{BASH_REMATCH[1]}} PET_MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export PET_NNODES=${{#hosts[@]}} PET_NPROC_PER_NODE={ranks}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={grace}  # Slurm may signal the launcher too

# A step for each node: one srun for all would report the highest exit code, and so hide a final one.
for node in "${{!hosts[@]}}"; do
    PET_NODE_RANK=$node srun --nodes=1 --ntasks=1 --nodelist="${{hosts[node]}}" \\
        --cpus-per-task="$SLURM_CPUS_PER_TASK" "${{command[@]}}" &
done

result=0
for _ in "${{hosts[@]}}"; do
    wait -n && continue
    code=$?
    ((result)) || scancel --signal=TERM "$SLURM_JOB_ID" || true  # the other nodes save and stop
    ((result > 0 && result < 128)) || result=$code
done

# From 128, the job was stopped or lost a node. A cancelled job is no longer RUNNING, and stays cancelled.
if ((result >= 128)) && [[ $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
    if ((${{SLURM_RESTART_COUNT:-0}} < {requeues})); then
        echo "Exit code $result: requeueing, to resume from the last checkpoint." >&2
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Exit code $result, after {requeues} requeues. Submit this script again to resume." >&2
    fi
fi
exit "$result"
"""


@dataclass(frozen=True)
class SlurmJob:
    name: str
    recipe: str  # a built-in name, or else the recipe's whole text, which the script carries
    built_in: bool
    words: list[str]  # the overrides and flags
    inputs: list[tuple[str, str]]  # each key that names a path, with that path
    output: str
    image: str
    container: str
    nodes: int
    gpus: int  # on each node; none in a smoke run
    code: dict[str, str] = field(default_factory=dict)  # the text of each Python file to write in CODE_FOLDER
    file_variables: list[str] = field(default_factory=list)  # those that may name a file of credentials

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise UnfitError(f'"{self.name}" cannot name a job. Give --name letters, digits, dots and hyphens.')


def script(job: SlurmJob) -> str:
    """Return the job's sbatch script."""
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{directive}" for directive in _directives(job)),
        "# Submit this from a folder that all nodes share: the run and the caches go there.",
        "set -euo pipefail",
        "",
        *_carried_files(job),
    ]
    recipe = job.recipe if job.built_in else _RECIPE_FILE
    command = [f"trainer train {recipe} {shlex.join(job.words)}".rstrip()]
    if job.container != "none":
        lines += _mounts(job)
        command = [*_container(job), *command]
    lines += ["command=(", *(f"    {line}" for line in command), ")", ""]
    text = "\n".join([*lines, _RUN.format(ranks=max(1, job.gpus), grace=GRACE_SECONDS, requeues=REQUEUES)])
    if redact(text) != text:
        raise UnfitError(
            "The recipe, its code or an override holds a credential, which the script would show. Export it instead."
        )
    return text


def _directives(job: SlurmJob) -> list[str]:
    size = ["cpus-per-task=2", "mem=8G"]
    if job.gpus:
        size = [f"gres=gpu:{job.gpus}", f"cpus-per-task={_CPUS_PER_GPU * job.gpus}", f"mem={_GIB_PER_GPU * job.gpus}G"]
    restarts = ["output=%x-%j.log", "open-mode=append", "requeue", f"signal=TERM@{GRACE_SECONDS}"]
    return [f"job-name={job.name}", f"nodes={job.nodes}", "ntasks-per-node=1", *size, *restarts]


def _carried_files(job: SlurmJob) -> list[str]:
    """Return the lines that write the recipe and its Python files."""
    lines = []
    if not job.built_in:
        lines += ["mkdir -p cache/recipes", f"printf %s {shlex.quote(job.recipe)} >{_RECIPE_FILE}", ""]
    for name, source in job.code.items():  # renamed into place, since another job may be reading the same file
        path, aside = f"{CODE_FOLDER}/{name}", f'"{CODE_FOLDER}/.$SLURM_JOB_ID"'
        lines += [f"mkdir -p {CODE_FOLDER}", f"printf %s {shlex.quote(source)} >{aside}", f"mv {aside} {path}", ""]
    return lines


def _mounts(job: SlurmJob) -> list[str]:
    """Return the lines that set `mounts` to all that the container has to see."""
    lines = []
    if job.output.startswith("/"):
        lines.append(f"mkdir -p {shlex.quote(job.output)}")
    paths = dict.fromkeys(_path_to_mount(key, path) for key, path in [*job.inputs, ("output.dir", job.output)])
    lines.append(",".join(['mounts="$PWD:$PWD"', *(shlex.quote(f"{path}:{path}") for path in paths if path)]))
    for name in job.file_variables:
        lines.append(f'if [[ ${{{name}:-}} == /* && -f ${name} ]]; then mounts+=",${name}:${name}:ro"; fi')
    return lines


def _container(job: SlurmJob) -> list[str]:
    """Return the shell words between `srun` and `trainer`, line by line."""
    is_file = job.image.startswith(("/", ".")) or job.image.endswith((".sif", ".sqsh"))
    if job.container == "apptainer":
        image = job.image if is_file else f"docker://{job.image}"
        program = "apptainer exec --nv" if job.gpus else "apptainer exec"
        start = [f'{program} --bind="$mounts" --pwd="$PWD" {shlex.quote(image)}']
    else:
        image = job.image if is_file else re.sub(r"^([^/#]*[.:][^/#]*)/", r"\1#", job.image)  # enroot's REGISTRY#NAME
        start = [
            f"{shlex.quote(f'--container-image={image}')} --container-writable",
            '--container-mounts="$mounts" --container-workdir="$PWD"',
        ]
    # Inside the container, since both runtimes let the image's variables win over the job's.
    caches = 'XDG_CACHE_HOME="$PWD/cache" HF_HOME="$PWD/cache/huggingface" TRAINER_CACHE="$PWD/cache/recipe-trainer"'
    return [*start, f"env {caches}", f"{shlex.quote(f'TRAINER_IMAGE={job.image}')} tini -s --"]


def _path_to_mount(key: str, path: str) -> str | None:
    """Return what a container must be given to see `path`, or None if it is under the submitting folder."""
    if not path.startswith(("/", "~")) and ".." not in PurePosixPath(path).parts:
        return None
    fixed = before_wildcards(path)
    if not path.startswith("/") or fixed == "/" or re.search("[,:]", fixed):
        raise UnfitError(
            f'{key}: "{path}" cannot be mounted into the container. Give an absolute path without a comma or a colon, '
            "or one under the folder from which you submit."
        )
    return fixed
