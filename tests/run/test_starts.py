"""Starts that die again and again, their logs, and what a node, a disk or a terminal can do to one."""

import os
import pty
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import starts
from tests.support.commands import command as run_here
from tests.support.processes import Process, free_port, start_ranks, trainer
from tests.support.runs import assert_same_adapter, checkpoints, manifest, steps
from trainer.errors import TrainerError
from trainer.launch.faults import nccl_lines
from trainer.recipe.load import load_recipe
from trainer.run import directory
from trainer.run.deaths import Deaths


def saved_logs():
    code, out, err = run_here("logs", "run")
    assert code == 0, err
    return out


def test_the_start_after_five_that_were_killed_exits_1_and_the_next_one_resumes(unbroken):
    command, reference = unbroken()
    results = [trainer(*command, target=starts.killed_while_preparing) for _ in range(6)]

    assert [result.code for result in results] == [-9] * 5 + [1]
    assert "5 starts in a row have died" in results[-1].err and "host's memory" in results[-1].err
    assert 'It printed: "Tokenizing a huge file"' in results[-1].err
    trainer(*command).ok()
    assert_same_adapter("run", reference)
    assert saved_logs().count("\nTokenizing a huge file\n") == 5 and "Finished 6 steps" in saved_logs()


def test_a_rank_that_is_killed_under_the_users_launcher_is_counted_though_the_first_stops_in_order(unbroken):
    command, _ = unbroken()
    for expected in [-9] * 5 + [1]:
        ranks = start_ranks(2, *command, target=starts.killed_while_preparing, env={"FAULT_RANK": "1"})
        assert [rank.wait().code for rank in ranks] == [143, expected]


def test_a_start_is_not_blamed_for_what_an_earlier_one_wrote_in_the_same_log():
    (log := Path("run/logs/20260101-000000-node-0.log")).parent.mkdir(parents=True)
    for words in ["CUDA error: of the first", "Reading", "Reading", "Reading", "Loading"]:
        log.touch()
        Deaths(Path("run"), "node-0").begin(log)
        log.write_text(f"{log.read_text()}{words}\n")

    with pytest.raises(TrainerError, match='It printed: "Loading"'):
        Deaths(Path("run"), "node-0").begin(log)


def test_a_stop_does_not_count_and_a_new_checkpoint_or_a_final_code_clears_the_count():
    Path("run/logs").mkdir(parents=True)

    def end_with(*codes):
        for code in codes:
            deaths = Deaths(Path("run"), "node-0")
            deaths.begin(None)
            deaths.end(code, "A peer was lost.")

    end_with(200, 200, 200, 200, 1, 200, 200, 200, 200, 143, 129, 200)
    Path("run/checkpoints/step-2").mkdir(parents=True)
    end_with(200, 200, 143, 200, 200, 200)
    with pytest.raises(TrainerError, match="ended with code 200: A peer was lost"):
        end_with(0)


def test_a_failed_card_asks_for_a_restart_and_the_log_keeps_the_error_without_secrets(unbroken):
    command, _ = unbroken()
    fault = {"FAULT_STEP": "1", "FAULT_MESSAGE": "CUDA error: uncorrectable ECC error encountered at 4f9c-secret-7a1"}
    result = trainer(
        *command, target=starts.raising, env=fault | {"TRAINER_NODE": "gpu-7", "A_TOKEN": "4f9c-secret-7a1"}
    )

    error = "A GPU of node gpu-7 has failed: CUDA error: uncorrectable ECC error encountered at [redacted]"
    assert result.code == 200 and error in result.err and "Traceback" not in result.err and error in saved_logs()
    aborted = trainer(*command, target=starts.aborting, env=fault)
    assert f"The last start here ended with code 200: {error}" in aborted.err
    fault["FAULT_MESSAGE"] = "NCCL error in: all_reduce\nLast error:\nGPU 3 has fallen off the bus"
    result = trainer(*command, target=starts.raising, env=fault)
    assert 'It printed: "Watchdog caught collective operation timeout"' in result.err
    assert result.code == 200 and "has failed: GPU 3 has fallen off the bus" in result.err


def test_nccls_own_lines_are_kept():
    error = (
        "NCCL error in: a.cpp:1, remote process exited\nncclRemoteError: A call failed\nLast error:\nNET/IB: status 12"
    )
    assert nccl_lines(RuntimeError(error)) == "\nncclRemoteError: A call failed\nNET/IB: status 12"


def test_sighup_saves_though_the_terminal_has_gone_and_nohup_is_obeyed(unbroken):
    command, reference = unbroken()
    terminal, device = pty.openpty()
    hangup = {"STOP_AT": "3", "STOP_WITH": f"{signal.SIGHUP:d}", "TERM": "xterm"}
    process = Process(
        *command, target=starts.on_a_terminal, env=hangup | {"TERMINAL": os.ttyname(device), "WAIT_FOR_GO": ""}
    )
    shown = b""
    while b"\x1b[" not in shown:  # the live bar, so standard error is still a terminal
        shown += os.read(terminal, 2**16)
    os.close(terminal)
    os.close(device)
    Path("go").touch()

    assert process.wait().code == 129 and "step-3" in checkpoints() and manifest()["status"] == "stopped"
    assert "Stopped by SIGHUP. Step 3 is saved" in saved_logs() and "\x1b" not in saved_logs()
    trainer(*command, target=starts.under_nohup, env=hangup | {"STOP_AT": "4"}).ok()
    assert_same_adapter("run", reference)


def test_a_secret_that_is_an_ordinary_word_corrupts_nothing(unbroken):
    command, reference = unbroken()
    secrets = {
        "DB_PASSWORD": "training",
        "A_TOKEN": "assistant",
        "B_SECRET": "learning_rate",
        "C_SECRET": "9f3-aa7-c01",
    }
    command = [*command, "output.tracker_run=9f3-aa7-c01"]
    assert trainer(*command, target=starts.impatient, env=secrets | {"STOP_AT": "3"}).code == 143
    assert load_recipe("run/recipe.yaml", []).output.tracker_run == "[redacted]"
    trainer(*command, env=secrets).ok()
    assert_same_adapter("run", reference)


def test_a_disk_that_fills_while_the_result_is_written_gets_a_plain_message(unbroken):
    command, _ = unbroken()
    result = trainer(*command, target=starts.filling_the_disk)
    assert result.code == 1 and "The disk is full in run" in result.err and "Traceback" not in result.err
    assert not Path("run/final").exists() and "step-6" in checkpoints()


@pytest.fixture
def mounts():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("making a mount namespace needs root")


@pytest.mark.usefixtures("mounts")
def test_restart_works_where_the_run_is_a_mount_point(unbroken):
    command, reference = unbroken()
    shutil.copytree(reference, "run")
    volume = {"MOUNT": "run", "TRAINER_IMAGE": "image"}
    result = trainer(*command, "--restart", "training.max_steps=1", target=starts.in_mounts, env=volume).ok()
    assert len(steps()) == 1 and len(steps("run/old-2")) == 6 and "Warning" not in result.err


@pytest.mark.usefixtures("mounts")
def test_a_bare_container_hears_of_its_small_shm_and_its_missing_volume(unbroken):
    command, _ = unbroken()
    words = [*command, "--nproc=2", "data.train=absent.jsonl"]
    if directory.files.mount_point(Path.cwd()) != Path("/"):
        pytest.skip("the temporary folder is on a volume")
    result = trainer(*words, target=starts.in_mounts, env={"TRAINER_IMAGE": "image"})
    assert "/dev/shm has 64.0 MiB" in result.err and "would vanish with this container" in result.err


@pytest.mark.parametrize("closed", ["output.dir", "TRAINER_CACHE"])
def test_a_volume_that_cannot_be_written_gets_a_plain_message(closed, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        monkeypatch.chdir(folder)
        Path(folder, "closed").mkdir(mode=0o555)
        places = {"output.dir": f"{folder}/run", "TRAINER_CACHE": f"{folder}/cache", closed: f"{folder}/closed/a"}
        words = ["train", "quickstart", "--smoke", f"output.dir={places.pop('output.dir')}"]
        result = trainer(*words, target=starts.without_privileges, env=places)
    assert result.code == 2 and "closed/a" in result.err and "Traceback" not in result.err, result.err


def test_a_replacement_waits_for_the_lost_nodes_lock_and_never_ends_for_good(unbroken):
    command, reference = unbroken()
    with directory.locked(Path("run")):
        result = trainer(*command, target=starts.impatient, env={"PET_NNODES": "1", "LOCK_SECONDS": "0.1"})
        assert result.code == 200 and "is still locked" in result.err
        replacement = Process(*command, target=starts.impatient, env={"PET_NNODES": "1"})
        replacement.wait_until(lambda: "Waiting up to" in replacement.err)
    replacement.wait().ok()
    assert_same_adapter("run", reference)


def rank_of_two(rank, port, *words, target=starts.impatient, **variables):
    """The one rank of its node."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "RANK": str(rank)}
    return Process(*words, target=target, env=place | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} | variables)


def test_the_replacement_of_a_lost_node_has_the_others_start_again_and_trains_with_them(unbroken):
    (command, reference), port = unbroken(ranks=2), free_port()
    first = rank_of_two(0, port, *command)
    rank_of_two(1, port, *command, target=starts.frozen, FAULT_STEP="3", FAULT_RANK="1")
    first.wait_until(lambda: "step-2" in checkpoints())
    replacement = rank_of_two(1, port, *command)
    result = first.wait(60)

    assert result.code == 200 and "Rank 1 has been replaced" in result.err and replacement.running
    rank_of_two(0, port, *command).wait().ok()
    replacement.wait().ok()
    assert_same_adapter("run", reference)
    assert {path.name.partition("node-")[2] for path in Path("run/logs").glob("*.log")} == {"0.log", "1.log"}


def test_when_the_first_node_is_lost_the_others_do_not_wait_for_it(unbroken):
    (command, _), port = unbroken(), free_port()
    rank_of_two(0, port, *command, target=starts.frozen, FAULT_STEP="2")
    result = rank_of_two(1, port, *command, SILENT_SECONDS="3").wait(90)
    assert result.code == 200 and "The first node does not answer" in result.err
