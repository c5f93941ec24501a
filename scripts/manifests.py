"""Write the manifests under k8s/ (`make manifests`). A test keeps them equal to the renderer's."""

from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from trainer.cli.k8s import DEFAULT_IMAGE, k8s

FOLDER = Path(__file__).resolve().parent.parent / "k8s"
RECIPE = "zen-coder-flash"


@dataclass(frozen=True)
class Shipped:
    where: str
    claim_file: str
    name: str = RECIPE
    claim_options: str = ""  # those that the claim shares with the job
    job_options: str = ""
    note: str = ""


MANIFESTS = {
    "pytorchjob.yaml": Shipped("on one 8×H200 node", f"claims/{RECIPE}.yaml"),
    "job.yaml": Shipped("on one 8×H200 node, with no operator", f"claims/{RECIPE}.yaml", job_options="--kind job"),
    "pytorchjob-infiniband.yaml": Shipped(
        "on two 8×H200 nodes of Nebius, joined by InfiniBand",
        f"claims/{RECIPE}-infiniband.yaml",
        name=f"{RECIPE}-infiniband",
        claim_options="--nodes 2 --pool nebius",
        job_options="--infiniband",
        note=(
            "# The namespace must allow privileged pods. RDMA pins memory, which takes IPC_LOCK, which only root is\n"
            "# given. DAC_OVERRIDE lets root write where the image's own user has: in a run, a cache or copied data.\n"
        ),
    ),
    "trainjob.yaml": Shipped(
        "on one 8×H200 node, under Kubeflow Trainer v2",
        f"claims/{RECIPE}-trainjob.yaml",
        name=f"{RECIPE}-trainjob",
        job_options="--kind trainjob",
    ),
    **{
        f"pools/{pool}.yaml": Shipped(
            f"on one 8×H200 node of {cloud}", f"pools/claims/{pool}.yaml", claim_options=f"--pool {pool}"
        )
        for pool, cloud in {"nebius": "Nebius", "gke": "GKE", "eks": "EKS"}.items()
    },
}
JOB_HEADER = """\
# {recipe} {where}.
{note}#
# Once for the namespace: the claim that keeps the run, and a secret, since the recipe's data is private.
#   kubectl apply -f k8s/{claim_file}
#   kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=... --from-literal=WANDB_API_KEY=...
# WANDB_API_KEY is optional. `kubectl delete -f` on this file keeps the run, and applying it again resumes.
#
# The image is the latest that `make build` has left on the node. To name your registry, and the image by its content:
#   make push REGISTRY=registry.example.com/team
#   sed "s|: {image}$|: $(make -s image-name REGISTRY=registry.example.com/team)|" k8s/{file} | kubectl apply -f -
#
"""
CLAIM_HEADER = """\
# The volume of the job {name}. Apply this once. Deleting it deletes the run and its checkpoints.
#
"""


def _rendered(command: str) -> str:
    words = command.split()
    lines = CliRunner().invoke(k8s, words, standalone_mode=False, catch_exceptions=False).stdout.splitlines(True)
    body = "".join(line for line in lines if not line.startswith("#"))  # the headers above say more
    return f"# Written by `make manifests`, from: trainer k8s {' '.join(words)}\n{body}"


def contents() -> dict[str, str]:
    """Return the text of each file under k8s/."""
    files = {}
    for file, job in MANIFESTS.items():
        naming = "" if job.name == RECIPE else f"--name {job.name}"
        header = JOB_HEADER.format(recipe=RECIPE, image=DEFAULT_IMAGE, file=file, **vars(job))
        files[file] = header + _rendered(f"render {RECIPE} {naming} {job.claim_options} {job.job_options}")
        claim = _rendered(f"render-claim {job.name} {job.claim_options}")
        files[job.claim_file] = CLAIM_HEADER.format(name=job.name) + claim
    return files


if __name__ == "__main__":
    for name, text in contents().items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text(text, encoding="utf-8")
