"""Callbacks see every event, can stop the run from one rank, and lose no step when they fail."""

from pathlib import Path

from tests.support import faults
from tests.support.processes import trainer
from tests.support.runs import checkpoints, column, manifest, metrics, tiny_recipe

EVERY_RANK = """\
from trainer.plugins import Callback, register_callback

@register_callback
class Notes(Callback):
    every_rank = True

    def note(self, loop, event):
        print(event, loop.step, end=", ", file=open(f"events-{loop.world.rank}", "a"))

    def on_start(self, loop): self.note(loop, "start")
    def on_save(self, loop, checkpoint): self.note(loop, checkpoint.is_dir() and "save")
    def on_finish(self, loop): self.note(loop, "finish")

    def on_step(self, loop, line):
        self.note(loop, "step")
        if loop.step == 3 and loop.world.rank == 1:
            loop.stop("rank 1 has had enough")

    def on_evaluation(self, loop, line):
        self.note(loop, "eval")
        line["eval_ranks"] = loop.world.total([1])[0]
"""
FIRST_RANK = """\
from trainer.plugins import Callback, register_callback

@register_callback
class Stop(Callback):
    def on_evaluation(self, loop, line):
        if loop.step == 2:
            {}
"""


def test_one_rank_stops_all_and_the_run_is_finished():
    Path("notes.py").write_text(EVERY_RANK)
    recipe = tiny_recipe(output={"save_every": 2}, execution={"strategy": "fsdp"})
    said = trainer("train", recipe, "plugins=notes.py", ranks=2).ok().err

    events = "start 0, eval 0, step 1, step 2, save 2, step 3, save 3, eval 3, finish 3, "
    assert Path("events-0").read_text() == Path("events-1").read_text() == events
    assert column("run", "eval_ranks") == [2, 2] and Path("run/final/adapter_model.safetensors").is_file()
    assert (manifest()["status"], manifest()["steps"]) == ("finished", 3)
    assert "Finished 3 steps" in said and "It stopped early: rank 1 has had enough" in said


def test_a_stop_outlives_a_kill_before_final_is_whole():
    Path("stop.py").write_text(FIRST_RANK.format("loop.stop()"))
    words = ("train", tiny_recipe(output={"eval_every": 2}), "plugins=stop.py")
    assert trainer(*words, target=faults.killed_in_save).code == -9
    trainer(*words).ok()

    assert [line["step"] for line in metrics()] == [0, 1, 2, 2] and checkpoints() == ["step-2"]
    assert manifest()["status"] == "finished"


def test_a_fault_in_a_callback_names_its_line_and_saves_the_step():
    Path("stop.py").write_text(FIRST_RANK.format("line['absent']"))
    words = ("train", tiny_recipe(output={"eval_every": 2}), "plugins=stop.py")
    failed = trainer(*words, ranks=2)

    assert failed.code == 1 and checkpoints() == ["step-2"] and "Traceback" not in failed.err
    assert failed.err.count("stop.py:7, in on_evaluation: KeyError: 'absent'") == 1

    Path("stop.py").write_text(FIRST_RANK.format("pass"))
    assert "Resuming from" in trainer(*words).ok().err
    assert [line["step"] for line in metrics() if "loss" in line] == [1, 2, 3, 4, 5, 6]


def test_a_callback_that_raises_does_not_cancel_an_early_stop():
    recipe = tiny_recipe(output={"eval_every": 1}, training={"learning_rate": 1e-12}, evaluation={"patience": 1})
    Path("stop.py").write_text(FIRST_RANK.format("line['absent']"))
    assert trainer("train", recipe, "plugins=stop.py").code == 1

    Path("stop.py").write_text(FIRST_RANK.format("line['eval_mended'] = 1"))
    trainer("train", recipe, "plugins=stop.py").ok()
    assert [line["step"] for line in metrics()] == [0, 1, 1, 2, 2] and metrics()[-1]["eval_mended"] == 1
    assert (manifest()["status"], manifest()["steps"]) == ("finished", 2)


def test_an_on_policy_source_is_asked_only_after_the_step_before():
    Path("sampler.py").write_text("""\
from trainer.plugins import Callback, register_callback

@register_callback
class Sampler(Callback):
    def on_start(self, loop):
        self.on_policy = True
        self.loop, self.corpus, loop.source = loop, loop.source, self

    def examples(self, step):
        assert self.loop.step == step - 1
        return self.corpus.examples(1)[:1] * step

    def __getattr__(self, name):
        return getattr(self.corpus, name)
""")
    trainer("train", tiny_recipe(), "plugins=sampler.py").ok()
    assert column("run", "examples") == [1, 2, 3, 4, 5, 6]
