"""The Makefile's targets that need no Docker engine. tests/docker has the others."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.docker.image import copy_repository
from tests.support.processes import ROOT
from trainer import __version__


@pytest.fixture
def make():
    copy_repository(Path.cwd())
    # It stands for an installed .venv, whose trainer prints its arguments.
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/trainer").symlink_to("/bin/echo")
    Path(".venv/.base").touch()

    def run(*words):
        environment = {"PATH": os.environ["PATH"], "DOCKER_HOST": f"unix://{Path.cwd()}/none.sock"}
        return subprocess.run(["make", *words], env=environment, capture_output=True, text=True)

    return run


def test_the_tag_changes_with_what_goes_into_the_image_and_with_nothing_else(make):
    def name(*words):
        return make("image-name", *words).stdout

    names = [name(), name("FLASH_ATTN=2"), name("BUILD_ARGS=--build-arg BASE_IMAGE=other")]
    for path in ("trainer/__init__.py", "trainer/new file.py", "requirements/base.txt", "Dockerfile"):
        with Path(path).open("a") as file:
            file.write("# more\n")
        names.append(name())
    Path("trainer/__pycache__").mkdir()
    for path in ("trainer/__pycache__/a.pyc", "trainer/.env", "notes.md"):
        Path(path).write_text("not in the image")
    assert len(set(names)) == len(names) and name() == names[-1]


def test_a_plain_docker_build_names_this_version():
    assert f"ARG VERSION={__version__}\nARG IMAGE=recipe-trainer:{__version__}\n" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize(("words", "cause"), [([], "Docker does not answer"), (["DOCKER=0"], "DOCKER=0")])
def test_train_is_local_without_docker_and_says_why(make, words, cause):
    done = make("train", "RECIPE=mine.yaml", "SMOKE=1", "ARGS=a=1", *words)
    assert done.stdout == "train mine.yaml --smoke a=1\n" and f".venv ({cause})" in done.stderr


@pytest.mark.parametrize(("value", "message"), [("1", "Docker does not answer"), ("yes", "expected 1")])
def test_train_is_never_local_when_the_image_was_asked_for(make, value, message):
    done = make("train", f"DOCKER={value}")
    assert done.returncode and not done.stdout and message in done.stderr
