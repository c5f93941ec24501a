"""The Makefile's Docker targets, in a copy of the repository whose `docker` and `trainer` record their arguments."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import lock
from tests.cluster.jobs import by_kind, pod_spec
from tests.support.processes import ROOT
from trainer import __version__

DIGEST = "sha256:" + "ab" * 32
DOCKER = f"""case $1 in
info) [ -n "$RUNTIMES" ] && echo "$RUNTIMES " ;;
inspect) printf '%s\\n' other.example.com/recipe-trainer@sha256:00 r.example.com/team/recipe-trainer@{DIGEST} ;;
push) [ -z "$DENIED" ] ;;
esac"""


@pytest.fixture
def make():
    build = ["Dockerfile", ".dockerignore", "README.md", "pyproject.toml", "deepspeed/zero1.json"]
    scripts = ["Makefile", "scripts/train.sh", "scripts/content-hash.sh"]
    for name in (*build, *scripts, "trainer/__init__.py", "requirements/base.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, name)
    for name in ("torch", "flash-attn", "linear-attention"):
        Path(f"requirements/{name}.txt").touch()
    Path(".venv/bin").mkdir(parents=True)
    for name, body in {"docker": DOCKER, "trainer": ""}.items():
        Path(".venv/bin", name).write_text(f'#!/bin/bash\necho {name} "$@" >>calls\n{body}\n')
        Path(".venv/bin", name).chmod(0o755)
    Path(".venv/.base").touch()
    Path("calls").touch()

    def run(*words, **variables):
        environment = {"PATH": f"{Path.cwd()}/.venv/bin:{os.environ['PATH']}", "HOME": str(Path.cwd())} | variables
        done = subprocess.run(["make", *words], env=environment, capture_output=True, text=True)
        return done, [call for call in Path("calls").read_text().splitlines() if not call.startswith("docker info")]

    return run


def test_build_gives_the_tag_that_the_manifest_names(make):
    image = pod_spec(by_kind((ROOT / "k8s/pytorchjob.yaml").read_text()))["containers"][0]["image"]
    _, (call,) = make("build", "FLASH_ATTN=2")
    assert re.match(f"docker build --platform linux/amd64 --tag {image}-[0-9a-f]{{12}} --tag {image} ", call)
    assert "--build-arg FLASH_ATTN=2 " in call
    assert f"ARG VERSION={__version__}\nARG TAG={__version__}\n" in (ROOT / "Dockerfile").read_text()


def test_the_tag_changes_with_what_goes_into_the_image_and_with_nothing_else(make):
    def name(*words):
        return make("image-name", *words)[0].stdout

    names = [name(), name("FLASH_ATTN=2"), name("BUILD_ARGS=--build-arg BASE_IMAGE=other")]
    for path in ("trainer/__init__.py", "trainer/new file.py", "requirements/base.txt", "Dockerfile"):
        with Path(path).open("a") as file:
            file.write("# more\n")
        names.append(name())
    Path("trainer/__pycache__").mkdir()
    for path in ("trainer/__pycache__/a.pyc", "trainer/.env", "notes.md"):
        Path(path).write_text("not in the image")
    assert len(set(names)) == len(names) and name() == names[-1]
    assert make("build", "TAG=mine")[1][0].count("--tag") == 1


def test_train_uses_the_image_where_docker_has_the_nvidia_runtime(make):
    passed = dict.fromkeys(("HF_TOKEN", "NCCL_DEBUG", "WANDB_MODE", "WANDB_API_KEY", "AWS_REGION"), "private")
    done, (build, run) = make("train", "SMOKE=1", "ARGS=a=1", RUNTIMES="nvidia runc", **passed)
    assert "Training in the image" in done.stderr and build.startswith("docker build")
    assert run.startswith("docker run --rm --gpus all") and f"--volume {Path.cwd()}:/workspace" in run
    assert run.endswith(f" {make('image-name')[0].stdout.strip()} train quickstart --smoke a=1")
    assert all(f"--env {name} " in run for name in passed) and "private" not in run


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({}, "does not answer"), ({"RUNTIMES": "runc"}, "no NVIDIA"), ({"RUNTIMES": "nvidia", "DOCKER": "0"}, "DOCKER=0")],
)
def test_train_is_local_otherwise_and_says_why(make, variables, cause):
    done, calls = make("train", "RECIPE=mine.yaml", **variables)
    assert calls == ["trainer train mine.yaml"] and re.search(f"local environment.*{cause}", done.stderr)


def test_deploy_submits_by_the_digest_of_what_it_pushed(make):
    _, calls = make("deploy", "REGISTRY=r.example.com/team/", "ARGS=--pool gke")
    assert calls[2].startswith(f"docker push r.example.com/team/recipe-trainer:{__version__}-")
    assert (
        calls[4] == f"trainer k8s submit zen-coder-flash --image r.example.com/team/recipe-trainer@{DIGEST} --pool gke"
    )


@pytest.mark.parametrize("variables", [{}, {"REGISTRY": "r.example.com/team", "DENIED": "1"}, {"REGISTRY": "else.io"}])
def test_deploy_submits_nothing_without_a_pushed_digest(make, variables):
    done, calls = make("deploy", **variables)
    assert done.returncode and not any(call.startswith("trainer") for call in calls)


def test_the_locks_pin_every_requirement_with_hashes_and_name_no_address():
    files = {path.name: lock.read(path.name) for path in lock.LOCKS.glob("*.txt")}
    entries = [entry for name, pins in files.items() if name != lock.CONSTRAINTS for entry in pins.values()]
    assert all("--hash=sha256:" in entry and "://" not in entry for entry in entries)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {f"{extra}.txt": wanted for extra, wanted in project["optional-dependencies"].items()}
    for name, wanted in (groups | {"torch.txt": project["dependencies"]}).items():
        pins = [Requirement(pin) for pin in files[name] | files["base.txt"]]
        for need in map(Requirement, wanted):
            versions = [str(pin.specifier)[2:] for pin in pins if pin.name == canonicalize_name(need.name)]
            assert versions and all(need.specifier.contains(it, prereleases=True) for it in versions), need
