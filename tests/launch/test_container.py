import shlex
from pathlib import Path

import pytest

from trainer.errors import UnfitError
from trainer.launch.container import require_volume
from trainer.recipe.load import load_recipe


@pytest.fixture
def image(monkeypatch):
    monkeypatch.setenv("TRAINER_IMAGE", "r.example.com/recipe-trainer:1 (revision abc)")


def check(*overrides, has_gpus=False):
    require_volume(load_recipe("quickstart", ["output.dir=/no volume/my run", *overrides]), has_gpus)


def test_the_corrected_command_mounts_the_run_and_keeps_each_word_whole(image, monkeypatch):
    arguments = ["train", "quickstart", "output.dir=/no volume/my run", "output.tracker_run=$(id); `x`"]
    monkeypatch.setattr("sys.argv", ["trainer", *arguments])
    monkeypatch.setenv("HF_TOKEN", "private")
    with pytest.raises(UnfitError, match=r"output\.ephemeral=true") as refusal:
        check(has_gpus=True)
    words = shlex.split(str(refusal.value).splitlines()[2])
    assert words[:9] == ["mkdir", "-p", "runs/my run", "&&", "docker", "run", "--rm", "--gpus", "all"]
    assert "$PWD/runs/my run:/no volume/my run" in words and "HF_TOKEN" in words and "private" not in str(words)
    assert words[-5:] == ["r.example.com/recipe-trainer:1", *arguments]


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no /dev/shm")
def test_memory_is_no_volume(image):
    with pytest.raises(UnfitError, match="on no volume"):
        check("output.dir=/dev/shm/run")


@pytest.mark.parametrize("key", ["ephemeral=true", "remote=s3://team/run", "hub_repo=team/model"])
def test_a_run_that_is_uploaded_or_ephemeral_needs_no_volume(image, key):
    with pytest.raises(UnfitError):
        check()
    check(f"output.{key}")


def test_only_our_image_refuses(image, monkeypatch):
    with pytest.raises(UnfitError):
        check()
    monkeypatch.delenv("TRAINER_IMAGE")
    check()
