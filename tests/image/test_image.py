import json
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import lock
from tests.image.buildah import ROOT, build, buildah, described, run, start
from tests.support.runs import column, manifest, steps
from trainer import __version__
from trainer.recipe.load import built_in_recipes


@pytest.fixture
def entrypoint(image):
    return described(image)["config"]["Entrypoint"]


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace").chmod(0o777)
    return tmp_path / "workspace"


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_a_recipes_smoke_run_finishes_offline_as_the_images_user(container, entrypoint, workspace, recipe):
    run(container, *entrypoint, "train", recipe, "--smoke", workspace=workspace)
    folder = workspace / "runs" / f"{recipe}-smoke"
    assert manifest(folder)["status"] == "finished" and len(steps(folder)) == 4
    assert manifest(folder)["image"].startswith(f"recipe-trainer:{__version__}")
    assert (folder / "final").stat().st_uid == 10001


def test_sigterm_to_the_entrypoint_saves_and_a_user_without_an_account_resumes(container, entrypoint, workspace):
    words = [*entrypoint, "train", "zen-coder-flash", "--smoke", "--nproc=2", "training.max_steps=16"]
    folder, options = workspace / "runs/zen-coder-flash-smoke", {"user": "4321:4321", "workspace": workspace}
    process = start(container, *words, **options)
    while not steps(folder):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    (tini,) = [child for child in psutil.Process(process.pid).children(recursive=True) if child.name() == "tini"]
    family = tini.children(recursive=True)
    tini.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 143 and not any(member.is_running() for member in family), output

    assert "Resuming from" in run(container, *words, **options)
    assert column(folder, "step")[-1] == 16 and set(column(folder, "world_size")) == {2}


def test_the_packages_are_exactly_the_locked_ones(container):
    listed = json.loads(run(container, "pip", "list", "--format=json", "--disable-pip-version-check"))
    installed = {canonicalize_name(package["name"]): package["version"] for package in listed}
    names = ("torch", "base", "trackers", "linear-attention", "flash-attn")
    pins = [Requirement(pin) for name in names for pin in lock.read(f"{name}.txt")]
    python = {"python_version": "3.12", "python_full_version": "3.12.3"}
    locked = {pin.name: str(pin.specifier)[2:] for pin in pins if not pin.marker or pin.marker.evaluate(python)}
    assert installed == locked | {"pip": installed["pip"], "recipe-trainer": __version__}


def test_the_gpu_libraries_load(container):
    script = """
import ctypes, torch, trackio, wandb
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from trainer.model.attention.kernels import _flash_function
ctypes.CDLL("libibverbs.so.1"), ctypes.CDLL("libmlx5.so.1")
print(torch.version.cuda, torch.distributed.is_nccl_available(), _flash_function().__module__)
"""
    assert run(container, "python", "-c", script).endswith("13.0 True flash_attn.cute.interface\n")


def test_the_configuration_has_labels_a_numeric_user_and_no_telemetry(image):
    config = described(image)["config"]
    assert config["User"] == "10001:10001" and config["Labels"]["org.opencontainers.image.version"] == __version__
    assert {"HF_HUB_DISABLE_TELEMETRY=1", "USE_HUB_KERNELS=0"} <= set(config["Env"])


def test_a_change_of_code_rebuilds_only_the_last_layer_and_stray_files_stay_out(image):
    Path("source").mkdir()
    for name in ("Dockerfile", ".dockerignore", "README.md", "pyproject.toml", "deepspeed", "requirements", "trainer"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, f"source/{name}")
    for name in ("trainer/added.py", "trainer/.env", ".env", "deepspeed/key.pem"):
        Path("source", name).write_text("MARKER_OF_THIS_TEST = 1\n")
    build("source", f"{image}-changed").check_returncode()
    before, after = (described(tag)["rootfs"]["diff_ids"] for tag in (image, f"{image}-changed"))
    container = buildah("from", "--pull-never", f"{image}-changed").stdout.strip()
    try:
        package = "/opt/venv/lib/python3.12/site-packages/trainer"
        assert run(container, "grep", "-rlI", "MARKER_OF_THIS_TEST", package) == f"{package}/added.py\n"
    finally:
        buildah("rm", container)
        buildah("rmi", f"{image}-changed")
    assert before[:-1] == after[:-1] and before[-1] != after[-1]


def test_an_unknown_flash_attn_is_refused(image):
    done = build(ROOT, f"{image}-refused", "--build-arg=FLASH_ATTN=3")
    assert done.returncode and 'FLASH_ATTN is "3"; expected 4 or 2.' in done.stderr
