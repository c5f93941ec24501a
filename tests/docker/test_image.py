"""What the image holds, and how it is built."""

import json
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import lock
from tests.docker.image import PACKAGE, make
from tests.support.runs import manifest, steps
from trainer import __version__
from trainer.recipe.load import built_in_recipes


def run_program(engine, image, program, *words):
    return engine.docker("run", "--rm", "--network=none", f"--entrypoint={program}", image, *words).stdout


@pytest.mark.slow
@pytest.mark.parametrize("recipe", built_in_recipes())
def test_a_recipes_smoke_run_finishes_offline_as_the_images_user(engine, image, recipe):
    Path.cwd().chmod(0o777)
    engine.docker("run", "--network=none", f"--volume={Path.cwd()}:/workspace", image, "train", recipe, "--smoke")
    run = Path(f"runs/{recipe}-smoke")
    assert manifest(run)["status"] == "finished" and len(steps(run)) == 4
    assert (run / "final").stat().st_uid == 10001


def test_a_smoke_run_needs_no_option_and_no_network(engine, image):
    engine.docker("run", "--name=bare", "--network=none", image, "train", "quickstart", "--smoke")
    engine.docker("cp", "bare:/workspace/runs/quickstart-smoke", "run")
    assert manifest()["status"] == "finished"


def test_the_packages_are_exactly_the_locked_ones(engine, image):
    listed = json.loads(run_program(engine, image, "pip", "list", "--format=json", "--disable-pip-version-check"))
    installed = {canonicalize_name(package["name"]): package["version"] for package in listed}
    names = ("torch", "base", "tasks", "trackers", "linear-attention", "flash-attn")
    pins = [Requirement(pin) for name in names for pin in lock.read(f"{name}.txt")]
    python = {"python_version": "3.12", "python_full_version": "3.12.3"}
    locked = {pin.name: str(pin.specifier)[2:] for pin in pins if not pin.marker or pin.marker.evaluate(python)}
    assert installed == locked | {"pip": installed["pip"], "recipe-trainer": __version__}


def test_the_gpu_libraries_load(engine, image):
    script = """
import ctypes, lm_eval, mlflow, torch, trackio, wandb
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from trainer.model.attention.kernels import _flash_function
ctypes.CDLL("libibverbs.so.1"), ctypes.CDLL("libmlx5.so.1")
print(torch.version.cuda, torch.distributed.is_nccl_available(), _flash_function().__module__)
"""
    assert "13.0 True flash_attn.cute.interface\n" in run_program(engine, image, "python", "-c", script)


def test_the_configuration_has_labels_a_numeric_user_and_no_telemetry(engine, image):
    config = engine.inspect(image)["Config"]
    assert config["User"] == "10001:10001" and config["Labels"]["org.opencontainers.image.version"] == __version__
    assert {"HF_HUB_DISABLE_TELEMETRY=1", "USE_HUB_KERNELS=0"} <= set(config["Env"])


def test_a_change_of_code_rebuilds_only_the_last_layer_and_stray_files_stay_out(engine, image, repository):
    for name in ("trainer/added.py", "trainer/.env", ".env", "deepspeed/key.pem"):
        Path(name).write_text("MARKER_OF_THIS_TEST = 1\n")
    make(engine, "build", "TAG=changed", folder=repository)
    before, after = (engine.inspect(name)["RootFS"]["Layers"] for name in (image, "recipe-trainer:changed"))
    found = run_program(engine, "recipe-trainer:changed", "grep", "-rlI", "MARKER_OF_THIS_TEST", f"/{PACKAGE}")
    assert found == f"/{PACKAGE}/added.py\n"
    assert before[:-1] == after[:-1] and before[-1] != after[-1]


def test_an_unknown_flash_attn_is_refused(engine):
    done = make(engine, "build", "FLASH_ATTN=3", check=False)
    assert done.returncode and 'FLASH_ATTN is "3"; expected 4 or 2.' in done.stdout
