"""Checkpoints and final/ are whole or absent."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from tests.support import faults
from tests.support.processes import trainer
from tests.support.runs import assert_same_adapter, checkpoints, manifest


def test_a_checkpoint_is_safetensors_and_json_with_no_frozen_weight(unbroken):
    command, reference = unbroken()
    trainer(
        *command, "output.save_every=null", "output.save_minutes=1e-9", "output.keep=5", target=faults.small_files
    ).ok()

    assert checkpoints() == [f"step-{step}" for step in range(2, 7)]  # all by the clock
    files = list(Path("run/checkpoints/step-6").iterdir())
    tensor_files = [file for file in files if file.suffix == ".safetensors"]
    assert {file.name for file in files} - {file.name for file in tensor_files} == {"state.json"}
    assert len(tensor_files) > 3 and all(file.stat().st_size < 1.2 * 2**15 for file in tensor_files)
    adapter = load_file(reference / "final" / "adapter_model.safetensors")
    stored = {name for file in tensor_files for name in load_file(file)}
    assert stored == {f"{kind}/{name}" for kind in ("weight", "exp_avg", "exp_avg_sq") for name in adapter}


def test_a_kill_in_a_save_leaves_the_checkpoint_before_it(unbroken):
    command, reference = unbroken()
    killed = trainer(*command, "output.keep=1", target=faults.killed_in_save, env={"FAULT_STEP": "4"})
    assert killed.code == -9
    assert [name for name in checkpoints() if name.startswith("step")] == ["step-2"]

    assert trainer(*command, target=faults.killed_in_save).code == -9
    assert not Path("run/final").exists()
    trainer(*command).ok()
    assert_same_adapter("run", reference)
    assert not list(Path("run").rglob("*.partial"))


def test_damaged_checkpoints_are_named_and_passed_over(unbroken):
    command, reference = unbroken()
    shutil.copytree(reference, "run", ignore=shutil.ignore_patterns("final"))
    tensors = next(Path("run/checkpoints/step-6").glob("*.safetensors"))
    content = bytearray(tensors.read_bytes())
    content[-100] ^= 1
    tensors.write_bytes(content)
    Path("run/checkpoints/step-4/state.json").write_text("{")

    said = trainer(*command).ok().err
    assert (
        "step-6 is damaged" in said and "step-4 is damaged" in said and "Resuming from run/checkpoints/step-2" in said
    )
    assert_same_adapter("run", reference)


def test_a_full_disk_gives_a_clear_error_and_a_run_that_resumes(unbroken):
    command, reference = unbroken()
    result = trainer(*command, target=faults.full_disk, env={"FAULT_STEP": "4"})

    assert result.code == 1 and "The disk is full" in result.err and "Traceback" not in result.err
    assert checkpoints() == ["step-2"]
    trainer(*command).ok()
    assert_same_adapter("run", reference)


def test_a_disk_that_is_too_small_is_foreseen(unbroken):
    command, _ = unbroken()
    result = trainer(*command, "output.save_every=1", "output.keep=null", "training.max_steps=1000000000000")

    assert result.code == 2 and "lower output.keep" in result.err
    assert not Path("run").exists()


def test_a_result_that_reads_back_changed_is_no_success(unbroken):
    command, _ = unbroken()
    result = trainer(*command, "training.max_steps=1", target=faults.lying_disk)

    assert result.code == 1 and "read back changed" in result.err
    assert not Path("run/final").exists() and manifest()["status"] == "failed"
