"""Write the manifests under k8s/ (`make manifests`). A test keeps them equal to the renderer's."""

from pathlib import Path

from click.testing import CliRunner

from trainer.cli.k8s import DEFAULT_IMAGE, k8s

FOLDER = Path(__file__).resolve().parent.parent / "k8s"
# Each file, with what it runs on and the options that render it.
MANIFESTS = {
    "pytorchjob.yaml": ("on one 8×H200 node", ""),
    "pytorchjob-infiniband.yaml": (
        "on two 8×H200 nodes of Nebius, joined by InfiniBand. The namespace must allow privileged pods",
        "--name zen-coder-flash-infiniband --nodes 2 --pool nebius --infiniband",
    ),
    "trainjob.yaml": (
        "on one 8×H200 node, under Kubeflow Trainer v2",
        "--name zen-coder-flash-trainjob --kind trainjob",
    ),
    "pools/nebius.yaml": ("on one 8×H200 node of Nebius", "--pool nebius"),
    "pools/gke.yaml": ("on one 8×H200 node of GKE", "--pool gke"),
    "pools/eks.yaml": ("on one 8×H200 node of EKS", "--pool eks"),
}
HEADER = """\
# zen-coder-flash {where}.
#
# The image is the latest that `make build` has left on the node. To name your registry, and the image by its content:
#   make push REGISTRY=registry.example.com/team
#   sed "s|: {image}$|: $(make -s image-name REGISTRY=registry.example.com/team)|" k8s/{name} | kubectl apply -f -
# The recipe's data is private, so the namespace needs a secret. WANDB_API_KEY is optional.
#   kubectl create secret generic trainer-secrets --from-literal=HF_TOKEN=... --from-literal=WANDB_API_KEY=...
# `kubectl delete -f` on this file deletes the claim, and the run on it. `trainer k8s delete` keeps both.
#
# Written by `make manifests`, from: trainer k8s {command}
"""


def content(name: str) -> str:
    where, options = MANIFESTS[name]
    words = ["render", "zen-coder-flash", *options.split()]
    header = HEADER.format(where=where, image=DEFAULT_IMAGE, name=name, command=" ".join(words))
    return header + CliRunner().invoke(k8s, words, standalone_mode=False, catch_exceptions=False).stdout


if __name__ == "__main__":
    for name in MANIFESTS:
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text(content(name), encoding="utf-8")
