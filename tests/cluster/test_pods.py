"""What a rendered job's command and environment do, run as processes. live/test_restarts.py goes further."""

import signal
from pathlib import Path

import pytest

from tests.cluster.jobs import Pods, render
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, column, manifest, steps

RUN = "runs/zen-coder-flash-smoke"


@pytest.mark.slow
def test_two_pods_train_as_one_process_does_through_a_preemption():
    recipe = ["zen-coder-flash", "training.max_steps=8", "adapter.dropout=0"]
    job = Pods(render(*recipe, "--nodes=2", "--gpus=1"), "--smoke")
    job.run_until(lambda: steps(RUN))
    job.pods[1].signal(signal.SIGTERM)
    job.finish()

    assert job.codes == [[143, 0], [143, 0]], job.log
    assert set(column(RUN, "world_size")) == {2} and set(column(RUN, "strategy")) == {"zero3"}
    assert manifest(RUN)["starts"][1]["step"] >= 1 and manifest(RUN)["image"].startswith("recipe-trainer:")
    trainer("train", *recipe, "--smoke", "execution.strategy=ddp", "output.dir=alone").ok()
    assert_same_training(RUN, "alone")


def test_a_shipped_recipe_file_runs_without_the_files_that_it_extends():
    Path("base.yaml").write_text("extends: llama3-orpo\nadapter: {rank: 4}\n")
    Path("mine.yaml").write_text("extends: base.yaml\ntraining: {seed: 7}\n")
    objects = render("mine.yaml", "training.max_steps=1", "--smoke")
    for name in ("base.yaml", "mine.yaml"):
        Path(name).unlink()
    Pods(objects, nodes=1).finish()

    recipe = manifest("runs/mine-smoke")["recipe"]
    assert (recipe["adapter"]["rank"], recipe["training"]["seed"], recipe["objective"]["type"]) == (4, 7, "orpo")
