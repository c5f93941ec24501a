"""A volume that is missing, or that the container's user cannot write to."""

from pathlib import Path

import pytest

from tests.support.runs import manifest

TINY = ["quickstart", "model.name=miniature:llama", "training.max_steps=2", "training.batch_size=2", "data.eval=null"]


@pytest.mark.parametrize("elsewhere", [[], pytest.param(["output.dir=/tmp/quickstart"], marks=pytest.mark.slow)])
def test_a_new_run_on_no_volume_is_refused_and_the_corrected_command_keeps_it(engine, image, elsewhere):
    refused = engine.docker("run", "--rm", image, "train", *TINY, *elsewhere, "output.tracker_run=it's", check=False)
    assert refused.returncode == 2 and "would vanish with this container" in refused.stdout

    (corrected,) = [line for line in refused.stdout.splitlines() if "docker run" in line]
    engine.run("bash", "-c", corrected)
    kept = manifest(Path("runs/quickstart"))
    assert kept["status"] == "finished" and kept["recipe"]["output"]["tracker_run"] == "it's"


@pytest.mark.parametrize("target", ["/workspace", pytest.param("/cache", marks=pytest.mark.slow)])
def test_the_images_own_user_hears_of_the_user_option_when_a_volume_is_not_its_own(engine, image, target):
    Path.cwd().chmod(0o755)
    words = ["run", "--rm", f"--volume={Path.cwd()}:{target}", image, "train", "quickstart", "--smoke"]
    refused = engine.docker(*words, check=False)
    assert refused.returncode == 2 and 'add --user "$(id -u):$(id -g)"' in refused.stdout, refused.stdout


def test_an_ephemeral_run_starts_and_then_resumes_without_that_key(engine, image):
    script = 'trainer train "$@" output.ephemeral=true && trainer train "$@"'
    done = engine.docker("run", "--rm", "--network=none", "--entrypoint=sh", image, "-c", script, "sh", *TINY)
    assert "already finished" in done.stdout


@pytest.mark.slow
def test_a_sweeps_corrected_command_is_the_sweep(engine, image):
    refused = engine.docker("run", "--rm", image, "sweep", *TINY, "--over=adapter.rank=[2,4]", check=False)
    assert refused.returncode and f"{image} sweep quickstart" in refused.stdout, refused.stdout
