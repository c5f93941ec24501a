"""The same command again resumes, on any ranks and strategy, or says why it cannot."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.support import faults
from tests.support.processes import Process, trainer
from tests.support.runs import (
    assert_same_adapter,
    assert_same_training,
    chats,
    checkpoints,
    column,
    manifest,
    steps,
    tiny_recipe,
    write_jsonl,
)
from trainer.model.miniature.build import miniature_folder

DROPOUT = "adapter.dropout=0.2"


def stop_in(step, *words, ranks=1, rank=0):
    result = trainer(
        *words, ranks=ranks, target=faults.signalled, env={"FAULT_STEP": f"{step}", "FAULT_RANK": f"{rank}"}
    )
    assert result.code == 143, result.err
    return result


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("zero3", 2)])
def test_a_resumed_run_ends_with_the_unbroken_runs_bits_dropout_included(unbroken, strategy, ranks):
    command, reference = unbroken(DROPOUT, f"execution.strategy={strategy}", ranks=ranks)
    stopped = stop_in(4, *command, ranks=ranks, rank=ranks - 1)

    assert "Step 3 is saved" in stopped.err
    assert checkpoints() == ["step-2", "step-3"] and not Path("run/final").exists()
    assert manifest()["status"] == "stopped"
    trainer(*command, ranks=ranks).ok()
    assert_same_adapter("run", reference)
    assert [(start["step"], start["exit_code"]) for start in manifest()["starts"]] == [(0, 143), (3, 0)]


@pytest.mark.parametrize(
    ("overrides", "layouts"),
    [
        ((), [("zero3", 2), ("fsdp", 3), ("zero1", 2), ("ddp", 1)]),
        (("adapter.type=none", "training.learning_rate=2e-4"), [("fsdp", 2), ("zero3", 3), ("zero2", 2), ("ddp", 1)]),
    ],
    ids=["adapter", "full"],
)
def test_a_run_goes_on_under_other_strategies_and_ranks(unbroken, overrides, layouts):
    command, reference = unbroken(*overrides)
    for stop, (strategy, ranks) in zip([2, 4, 5, None], layouts, strict=True):
        words = [*command, f"execution.strategy={strategy}"]
        if stop:
            stop_in(stop, *words, ranks=ranks)
        else:
            trainer(*words, ranks=ranks).ok()

    assert list(dict.fromkeys((line["strategy"], line["world_size"]) for line in steps())) == layouts
    assert_same_training("run", reference)


def test_a_finished_run_says_so_and_changes_nothing(unbroken):
    command, reference = unbroken()
    shutil.copytree(reference, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    assert "already finished" in trainer(*command).ok().err
    assert {path: path.read_bytes() for path in before} == before


def test_what_shapes_the_result_may_not_change_and_the_rest_may():
    shutil.copytree(miniature_folder("llama"), "base")
    command = ["train", tiny_recipe(model={"name": "base"}, execution={"micro_batch_tokens": 32})]
    stop_in(4, *command)

    def refused(*overrides):
        result = trainer(*command, *overrides)
        assert result.code == 2 and "--restart" in result.err and "output.dir=" in result.err
        assert checkpoints() == ["step-3"] and len(steps()) == 3
        return result.err

    assert "training.learning_rate: 0.002 -> 0.001" in refused("training.learning_rate=1e-3")
    write_jsonl("train.jsonl", chats(9, start=1))
    assert "the training data has changed" in refused()
    write_jsonl("train.jsonl", chats(9))
    weights = Path("base/model.safetensors")
    original = weights.read_bytes()
    weights.write_bytes(original[:-4] + bytes(4))
    assert "the base model" in refused()
    weights.write_bytes(original)

    free = ["execution.share_prefixes=false", "output.log_every=3", "output.save_every=1", "output.keep=2"]
    assert "Resuming" in trainer(*command, *free).ok().err
    assert checkpoints() == ["step-5", "step-6"]


def test_restart_moves_the_old_run_aside(unbroken):
    command, reference = unbroken()
    shutil.copytree(reference, "run")
    trainer(*command, "training.max_steps=1", "--restart").ok()

    assert len(steps()) == 1
    assert_same_adapter("run.old-2", reference)


def test_a_live_run_keeps_its_directory_and_a_dead_one_does_not(unbroken):
    command, reference = unbroken()
    first = Process(*command, target=faults.hanging, env={"FAULT_STEP": "4"})
    first.wait_until(lambda: len(steps()) == 3)

    second = trainer(*command)
    assert second.code == 2 and "in use" in second.err
    first.signal(signal.SIGKILL)
    first.wait()
    trainer(*command).ok()
    assert_same_adapter("run", reference)  # step 3 was taken twice, and has one line


def test_a_run_of_a_later_format_is_refused_untouched(unbroken):
    command, reference = unbroken()
    shutil.copytree(reference, "run")
    Path("run/manifest.json").write_text(json.dumps(manifest() | {"format": 99}))

    result = trainer(*command)
    assert result.code == 2 and "Upgrade" in result.err
    assert column("run", "loss") == column(reference, "loss")
