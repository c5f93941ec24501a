"""The Python API, called as a script or a notebook calls it."""

import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest

import trainer
from tests.support import processes
from tests.support.runs import assert_same_adapter, assert_same_training, chats, checkpoints, steps, tiny_recipe


def process_state():
    return dict(os.environ), [signal.getsignal(number) for number in signal.Signals], threading.active_count()


def test_importing_the_api_imports_no_library():
    program = "import sys, trainer; trainer.train; print({'torch', 'numpy', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.slow
@pytest.mark.ci
def test_rows_train_as_their_file_does_and_leave_the_process_as_it_was(caplog, capfd, monkeypatch):
    recipe = tiny_recipe()
    processes.trainer("train", recipe, "training.learning_rate=1e-05", "output.dir=by-command").ok()
    monkeypatch.delenv("USE_HUB_KERNELS")
    data = {"train": chats(9), "eval": datasets.Dataset.from_list(chats(3, start=100))}
    before = process_state()
    with caplog.at_level(logging.INFO, "trainer"):
        run = trainer.train(recipe, {"data": data, "training.learning_rate": 1e-5, "output.dir": Path("é 2")})

    assert process_state()[:2] == before[:2] and capfd.readouterr().out == ""
    assert_same_adapter(run.path, "by-command")
    assert run == trainer.open_run("é 2") and run.manifest.status == "finished"
    assert [line["step"] for line in run.metrics] == [0, 1, 2, 3, 4, 5, 6, 6]
    assert Path(run.manifest.recipe.data.train).parent == run.path / "data"
    assert caplog.records[-1].levelname == "INFO" and caplog.messages[-1].startswith("Finished 6 steps")
    assert run.report("page.html").stat().st_size > 1000


def test_a_refusal_in_the_child_is_raised_with_its_words_and_kind():
    with pytest.raises(trainer.UnfitError, match=r"^data.train: .*absent.jsonl") as raised:
        trainer.train(tiny_recipe(), {"data.train": "absent.jsonl"})
    assert raised.value.exit_code == 2 and not Path("run").exists()


def test_check_and_estimate_return_what_the_commands_print(caplog):
    dataset = datasets.Dataset.from_list(chats(12))
    mixed = [{"path": dataset.select([1, 2, 3]), "weight": 2}, "train.jsonl"]
    with caplog.at_level(logging.INFO, "trainer"):
        found = trainer.check(tiny_recipe(), {"data.train": mixed, "adapter.rank": np.int64(4)})
    assert (found.ok, found.rows, found.examples) == (True, 12, 15)
    assert any("LoRA rank 4" in message for message in caplog.messages)

    transformed = dataset.with_transform(lambda batch: {"text": ["a b c"] * len(batch["messages"])})
    assert trainer.check("tiny.yaml", {"data.train": transformed}).duplicates == 11

    plan = trainer.estimate("tiny.yaml", {"adapter.rank": 4}, gpus="8xH200", price=2.0)
    assert (plan.ranks, plan.fits, plan.trainable_parameters) == (8, True, found.trainable_parameters)


def test_a_bad_row_is_named_by_its_number():
    rows = [*chats(2), {"messages": [{"role": "asistant", "content": "x"}]}]
    with pytest.raises(trainer.UnfitError, match="asistant") as raised:
        trainer.check(tiny_recipe(), {"data.train": rows})
    assert [problem.source.rpartition(":")[2] for problem in raised.value.problems] == ["3"]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"training.max_step": 2}, {}, 'Did you mean "training.max_steps"'),
        ({"training.max_steps": {1}}, {}, "training.max_steps: a set is not"),
        ({"data.train": []}, {}, "data.train has no rows"),
        ({"data.train": [{"text": "a"}, 7]}, {}, "row 2 is a int"),
        ({"data.train": [{"text": b"a"}]}, {}, "row 1: a bytes"),
        ({"data.train": datasets.DatasetDict()}, {}, "data.train is a DatasetDict"),
        (["training.max_steps=2"], {}, "Overrides are a dict"),
        ({}, {"nproc": 0}, "nproc is 0"),
        ({}, {"launcher": "mpi"}, "torchrun or deepspeed"),
    ],
)
def test_a_wrong_argument_is_refused(overrides, options, message):
    with pytest.raises(trainer.UnfitError, match=message):
        trainer.train(tiny_recipe(), overrides, **options)


def test_a_folder_that_is_no_run_is_refused():
    with pytest.raises(trainer.TrainerError, match="not a run directory"):
        trainer.open_run(".")


SLOW_STEPS = """\
import time
from trainer.plugins import Callback, register_callback

@register_callback
class Slow(Callback):
    def on_step(self, loop, line):
        time.sleep(1 if loop.step < 3 else 0)
"""


def start_script(text, *launcher):
    Path("script.py").write_text(f"import trainer\n{text}")
    environment = os.environ | {"PYTHONPATH": str(processes.ROOT)}
    return subprocess.Popen(
        [sys.executable, *launcher, "script.py"], env=environment, stdout=subprocess.PIPE, text=True
    )


def wait_for(condition):
    for _ in range(2400):
        if condition():
            return
        threading.Event().wait(0.05)
    pytest.fail("it did not happen in two minutes")


@pytest.mark.slow
def test_ctrl_c_saves_and_raises_and_the_same_call_resumes_on_two_ranks():
    Path("slow.py").write_text(SLOW_STEPS)
    processes.trainer("train", tiny_recipe(), "output.dir=unbroken").ok()
    script = start_script(
        "try:\n    trainer.train('tiny.yaml', {'plugins': 'slow.py'})\n"
        "except trainer.StoppedError as error:\n    print(error.exit_code, error)\n"
        "print(trainer.train('tiny.yaml', {'plugins': 'slow.py'}, nproc=2).manifest.starts[-1].world_size)\n"
    )
    wait_for(steps)
    script.send_signal(signal.SIGINT)
    stopped, ranks = script.communicate(timeout=240)[0].splitlines()

    assert stopped.startswith("130 Stopped by SIGINT. Step ") and ranks == "2"
    assert_same_training("run", "unbroken")


@pytest.mark.slow
def test_a_run_saves_and_stops_when_its_caller_is_killed():
    Path("slow.py").write_text(SLOW_STEPS)
    script = start_script(f"trainer.train({tiny_recipe()!r}, {{'plugins': 'slow.py'}})")
    wait_for(steps)
    script.kill(), script.communicate()
    wait_for(lambda: trainer.open_run("run").manifest.status == "stopped")

    assert checkpoints() == [f"step-{len(steps())}"]


@pytest.mark.slow
def test_a_script_under_torchrun_trains_twice():
    calls = f"for name in 'ab':\n    trainer.train({tiny_recipe()!r}, {{'output.dir': name}})\n"
    meeting = ["--master-addr=127.0.0.1", f"--master-port={processes.free_port()}"]
    script = start_script(calls, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting)

    assert script.communicate(timeout=400)[0] == "" and script.returncode == 0
    assert {line["world_size"] for line in steps("b")} == {2}
    assert_same_adapter("a", "b")
