"""`make push` and `make deploy`, with a registry on the engine's loopback."""

import json
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.docker import manual
from tests.docker.engine import ROOT
from tests.docker.image import BUILD_ARGS, make
from trainer import __version__

REGISTRY = "127.0.0.1:5000"


@pytest.fixture
def registry(engine, tmp_path):
    """Yield a function that gives the digest which the registry holds under a tag."""
    settings = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}}
    (tmp_path / "registry.yaml").write_text(json.dumps(settings | {"http": {"addr": REGISTRY}}))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path):
        accept = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
        with opener.open(urllib.request.Request(f"http://{REGISTRY}/v2/{path}", headers=accept)) as answer:
            return answer.headers

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    line = ["docker-registry", "serve", tmp_path / "registry.yaml"]
    with engine.host_network(), subprocess.Popen(line, env=engine.environment, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("")
                    break
                time.sleep(0.1)
            yield lambda tag: ask(f"team/recipe-trainer/manifests/{tag}")["Docker-Content-Digest"]
        finally:
            server.terminate()


@pytest.fixture
def small(repository):
    """Make the image a small one, since compressing the real one takes minutes, and `trainer` print its arguments."""
    Path("Dockerfile").write_text("FROM scratch\nCOPY README.md /\n")
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/trainer").symlink_to("/bin/echo")
    Path(".venv/.base").touch()


@pytest.mark.parametrize("size", ["small", pytest.param("repository", marks=pytest.mark.slow)])
def test_push_gives_the_registry_both_tags_and_the_image_is_pulled_by_its_digest(engine, registry, size, request):
    request.getfixturevalue(size)
    command = manual.sections()["Build and push"].replace("registry.example.com", REGISTRY)
    engine.run("bash", "-ec", command, variables={"BUILD_ARGS": BUILD_ARGS})
    name = make(engine, "image-name", f"REGISTRY={REGISTRY}/team", folder=Path.cwd()).stdout.strip()
    digest, built = registry(name.rpartition(":")[2]), engine.inspect(name)["Id"]
    assert registry(__version__) == digest
    assert f"image: recipe-trainer:{__version__}\n" in (ROOT / "k8s/pytorchjob.yaml").read_text()

    repository = f"{REGISTRY}/team/recipe-trainer"
    engine.docker("rmi", name, f"{repository}:{__version__}")
    engine.docker("pull", f"{repository}@{digest}")
    assert engine.inspect(f"{repository}@{digest}")["Id"] == built


def test_a_tag_of_ones_own_leaves_the_versions_tag_alone(engine, registry, small):
    make(engine, "push", f"REGISTRY={REGISTRY}/team", "TAG=mine", folder=Path.cwd())
    assert registry("mine")
    with pytest.raises(OSError, match="404"):
        registry(__version__)


def test_deploy_submits_by_the_digest_of_what_it_pushed(engine, registry, small):
    done = make(engine, "deploy", f"REGISTRY={REGISTRY}/team/", "ARGS=--pool gke", folder=Path.cwd())
    pinned = f"{REGISTRY}/team/recipe-trainer@{registry(__version__)}"
    assert done.stdout.endswith(f"k8s submit zen-coder-flash --image {pinned} --pool gke\n")


@pytest.mark.parametrize("words", [[], [f"REGISTRY={REGISTRY}/team"]], ids=["no registry", "one that is down"])
def test_deploy_submits_nothing_that_was_not_pushed(engine, small, words):
    done = make(engine, "deploy", *words, folder=Path.cwd(), check=False)
    assert done.returncode and "k8s submit" not in done.stdout
