"""The script under bash, with Slurm's commands stood in for. tests/cluster/live/test_slurm.py has a real Slurm."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster.jobs import command
from tests.cluster.test_render import AWKWARD
from trainer.recipe.load import load_recipe

STAND_INS = {
    "srun": 'printf "%s\\0" "$PET_MASTER_ADDR" "$@" >"srun-$PET_NODE_RANK"\n'
    'codes=($CODES); sleep "0.$PET_NODE_RANK"; exit "${codes[PET_NODE_RANK]}"',
    "scontrol": 'case "$1 $2" in "show hostnames") printf "a\\nb\\n";; "show node") echo "NodeAddr=$4-ib Port=1";;\n'
    '"requeue 7") touch requeued;; *) exit 1;; esac',
    "squeue": 'echo "${STATE:-RUNNING}"',
    "scancel": "touch signalled",
}


def run_script(*words, **variables):
    Path("bin").mkdir()
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    script = command("slurm", "render", *words, "--nodes=2").ok().out
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_CPUS_PER_TASK": "64", "CODES": "0 0"}
    environment = job | variables | {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}"}
    return subprocess.run(["bash", "-c", script], env=environment).returncode


def srun_words(node):
    return Path(f"srun-{node}").read_text().split("\0")[:-1]


def test_each_node_runs_the_image_with_the_overrides_unchanged_and_the_paths_mounted():
    paths = ["data.train=/data/my sets/*.jsonl", f"output.dir={Path.cwd()}/out"]
    assert run_script("quickstart", *AWKWARD, *paths, "--image=registry.example.com:5000/team/trainer:1") == 0

    here, words = Path.cwd(), srun_words(1)
    assert words[0] == "a-ib" and "--nodelist=b" in words and "--nodelist=a" in srun_words(0)
    assert words[words.index("--") + 1 :] == ["trainer", "train", "quickstart", *AWKWARD, *paths]
    assert "--container-image=registry.example.com:5000#team/trainer:1" in words
    assert f"--container-mounts={here}:{here},/data/my sets:/data/my sets,{here}/out:{here}/out" in words
    assert Path("out").is_dir()


def test_a_file_of_credentials_is_mounted_for_a_recipe_that_needs_it():
    key = Path("my key.json").absolute()
    key.touch()
    files = {"GOOGLE_APPLICATION_CREDENTIALS": str(key), "AWS_CONFIG_FILE": __file__}
    assert run_script("quickstart", "output.remote=gs://team/run", **files) == 0
    assert f"--container-mounts={Path.cwd()}:{Path.cwd()},{key}:{key}:ro" in srun_words(0)


@pytest.mark.parametrize(("image", "given"), [("r.io/trainer:1", "docker://r.io/trainer:1"), ("t.sif", "t.sif")])
def test_apptainer_gets_the_image_and_the_gpus(image, given):
    assert run_script("quickstart", "--container=apptainer", f"--image={image}") == 0
    words = srun_words(0)
    assert words[words.index("apptainer") :][:3] == ["apptainer", "exec", "--nv"]
    assert words[words.index("env") - 1] == given


def test_the_script_carries_a_recipe_file():
    Path("mine.yaml").write_text('extends: llama3-orpo\noutput: {tracker_run: "it\'s $(id) 100%s\\\\n"}\n')
    assert run_script("mine.yaml", "--container=none") == 0
    assert load_recipe(srun_words(0)[-1]) == load_recipe("mine.yaml") and srun_words(0)[-1] != "mine.yaml"


@pytest.mark.parametrize(
    ("variables", "code", "requeued"),
    [
        ({"CODES": "143 143"}, 143, True),
        ({"CODES": "0 200"}, 200, True),
        ({"CODES": "200 1"}, 1, False),
        ({"CODES": "2 143"}, 2, False),
        ({"CODES": "143 143", "STATE": "COMPLETING"}, 143, False),
        ({"CODES": "137 200", "SLURM_RESTART_COUNT": "50"}, 200, False),
    ],
)
def test_only_an_end_that_a_restart_may_cure_is_requeued(variables, code, requeued):
    assert (run_script("quickstart", **variables), Path("requeued").exists()) == (code, requeued)
    assert Path("signalled").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.train=~/rows.jsonl", "cannot be mounted"),
        ("data.train=../rows.jsonl", "cannot be mounted"),
        ("output.dir=/a,b", "cannot be mounted"),
        ("--name=a b", "cannot name a job"),
        ("output.tracker_run=hf_" + "a" * 34, "holds a credential"),
    ],
)
def test_what_cannot_run_is_refused(word, message):
    done = command("slurm", "render", "quickstart", word)
    assert (done.code, done.out) == (2, "") and message in done.err
