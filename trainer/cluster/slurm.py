"""An sbatch script that runs one `trainer train` on each node, and requeues itself where a restart resumes."""

import re
import shlex
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePosixPath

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

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise UnfitError(f'"{self.name}" cannot name a job. Give --name letters, digits, dots and hyphens.')


def script(job: SlurmJob) -> str:
    size = [f"gres=gpu:{job.gpus}", f"cpus-per-task={_CPUS_PER_GPU * job.gpus}", f"mem={_GIB_PER_GPU * job.gpus}G"]
    directives = [
        *(f"job-name={job.name}", f"nodes={job.nodes}", "ntasks-per-node=1"),
        *(size if job.gpus else ["cpus-per-task=2", "mem=8G"]),
        *("output=%x-%j.log", "open-mode=append", "requeue", f"signal=TERM@{GRACE_SECONDS}"),
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{directive}" for directive in directives),
        "# Submit this from a folder that all nodes share: the run and the caches go there.",
        "set -euo pipefail",
        "",
    ]
    if not job.built_in:
        lines += ["mkdir -p cache/recipes", f"printf %s {shlex.quote(job.recipe)} >{_RECIPE_FILE}", ""]
    for name, source in job.code.items():  # renamed into place, since another job may be reading the same file
        path, aside = f"{CODE_FOLDER}/{name}", f'"{CODE_FOLDER}/.$SLURM_JOB_ID"'
        lines += [f"mkdir -p {CODE_FOLDER}", f"printf %s {shlex.quote(source)} >{aside}", f"mv {aside} {path}", ""]
    if job.container != "none":
        lines += [f"mkdir -p {shlex.quote(job.output)}"] * job.output.startswith("/")
        outside = filter(None, (_mount(*named) for named in [*job.inputs, ("output.dir", job.output)]))
        lines.append(",".join(['mounts="$PWD:$PWD"', *(shlex.quote(f"{at}:{at}") for at in dict.fromkeys(outside))]))
    train = ["trainer", "train", job.recipe if job.built_in else _RECIPE_FILE, *map(shlex.quote, job.words)]
    lines += ["command=(", *(f"    {' '.join(words)}" for words in [*_container(job), train]), ")", ""]
    text = "\n".join([*lines, _RUN.format(ranks=max(1, job.gpus), grace=GRACE_SECONDS, requeues=REQUEUES)])
    if redact(text) != text:
        raise UnfitError(
            "The recipe, its code or an override holds a credential, which the script would show. Export it instead."
        )
    return text


def _container(job: SlurmJob) -> list[list[str]]:
    """The shell words between `srun` and `trainer`, line by line."""
    if job.container == "none":
        return []
    is_file = job.image.startswith(("/", ".")) or job.image.endswith((".sif", ".sqsh"))
    if job.container == "apptainer":
        image = job.image if is_file else f"docker://{job.image}"
        start = [["apptainer exec", *["--nv"] * bool(job.gpus), '--bind="$mounts" --pwd="$PWD"', shlex.quote(image)]]
    else:
        image = job.image if is_file else re.sub(r"^([^/#]*[.:][^/#]*)/", r"\1#", job.image)  # enroot's REGISTRY#NAME
        start = [
            [shlex.quote(f"--container-image={image}"), "--container-writable"],
            ['--container-mounts="$mounts" --container-workdir="$PWD"'],
        ]
    # Inside the container, since both runtimes let the image's variables win over the job's.
    caches = ['XDG_CACHE_HOME="$PWD/cache"', 'HF_HOME="$PWD/cache/huggingface"']
    caches += ['TRAINER_CACHE="$PWD/cache/recipe-trainer"']
    return [*start, ["env", *caches], [shlex.quote(f"TRAINER_IMAGE={job.image}"), "tini -s --"]]


def _mount(key: str, path: str) -> str | None:
    """What a container must be given to see `path`, beyond the folder from which the job is submitted."""
    parts = PurePosixPath(path).parts
    if not path.startswith(("/", "~")) and ".." not in parts:
        return None
    fixed = str(PurePosixPath(*takewhile(lambda part: not re.search(r"[*?[]", part), parts)))
    if not path.startswith("/") or fixed == "/" or re.search("[,:]", fixed):
        raise UnfitError(
            f'{key}: "{path}" cannot be mounted into the container. Give an absolute path without a comma or a colon, '
            "or one under the folder from which you submit."
        )
    return fixed
