"""An objective in a user's file trains like a built-in one, and only commands that run it import it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import trainer as api
from tests.support import faults
from tests.support.commands import command
from tests.support.oracle import corpus_of, plain_model
from tests.support.processes import ROOT, trainer
from tests.support.runs import assert_same_training, checkpoints, column, manifest, pairs, tiny_recipe
from trainer.errors import UnfitError
from trainer.model.loading.source import find_model
from trainer.objectives import objective_for
from trainer.recipe.objectives import PluginSettings
from trainer.storage.files import file_digest
from trainer.workflows.recipes import runnable_recipe

OWN = """\
import torch
from trainer.plugins import Metric, Objective, register_objective

@register_objective("own")
class Own(Objective):
    metrics = {"own_loss": Metric("target_tokens", 1.0)}

    def __init__(self, settings):
        super().__init__(settings)
        self.scale = torch.nn.Parameter(torch.rand(3))

    def sums(self, scorer, batch, device):
        scores, balancing = scorer(batch, device)
        loss = -(scores * self.scale.mean()).sum()
        return {"own_loss": loss}, balancing
"""


def own_recipe(source=OWN, **sections):
    Path("own.py").write_text(source)
    return tiny_recipe(objective={"type": "own"}, **sections), "plugins=own.py"


def hinge_recipe():
    shutil.copy(ROOT / "examples" / "hinge.py", ".")
    return tiny_recipe(rows=pairs(4), held_out=pairs(3, start=100), objective={"type": "hinge"}), "plugins=hinge.py"


def test_the_example_gives_a_plain_models_loss_and_its_run_is_read_without_it():
    recipe, *overrides = (*hinge_recipe(), "objective.margin=0.02")
    trainer("train", recipe, *overrides).ok()

    loaded = runnable_recipe(recipe, overrides)
    model, rows = plain_model(find_model(loaded.model).folder), corpus_of(loaded).train

    def mean(sequence):
        ids = torch.tensor(sequence.ids)
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[sequence.trained[1:]].mean()

    losses = [max(0, 0.02 - (mean(rows[at][0]) - mean(rows[at][1])).item()) for at in range(4)]
    assert column("run", "loss")[0] == pytest.approx(sum(losses) / 4, rel=1e-3) and any(losses)
    assert manifest()["plugins"] == {str(Path("hinge.py").absolute()): file_digest(Path("hinge.py"))}

    Path("hinge.py").write_text("open('imported', 'w')")
    assert json.loads(command("show", recipe, *overrides, "objective.any=1", "--json")[1])["objective"]["any"] == 1
    assert command("report", "run")[0] == 0 and api.open_run("run").manifest.recipe.objective.margin == 0.02
    assert "3 pairs" in command("eval", "run", "--rows=0")[1]
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "strategy",
    ["zero3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero1", "zero2", "fsdp"))],
)
def test_an_objective_with_parameters_resumes_under_another_strategy(strategy):
    words = ("train", *own_recipe())
    trainer(*words, "output.dir=unbroken").ok()
    assert trainer(*words, env={"FAULT_STEP": "2"}, target=faults.signalled).code == 143
    trainer(*words, f"execution.strategy={strategy}", ranks=2).ok()

    assert_same_training("run", "unbroken")
    assert Path("run/final/objective.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3", "fsdp"])
def test_ranks_that_reach_different_parameters_train_as_one_rank_does(strategy):
    """A micro-batch is one sequence here, whose length decides whether a parameter or a submodule is used."""
    branching = OWN.replace("        self.scale =", "        self.other = torch.nn.Linear(2, 3)\n        self.scale =")
    chosen = "(self.scale if batch.tokens % 2 else self.other(torch.ones(2))).mean()"
    branching = branching.replace("self.scale.mean()", chosen)
    words = (
        "train",
        *own_recipe(branching, training={"batch_size": 2, "max_steps": 4}),
        "execution.micro_batch_tokens=2",
    )
    trainer(*words, "output.dir=one").ok()
    trainer(*words, f"execution.strategy={strategy}", ranks=2).ok()

    assert_same_training("run", "one")


def test_a_fault_names_its_line_and_the_mended_file_resumes_but_a_finished_run_refuses_it():
    faulty = OWN.replace("        return", "        assert batch.seed[1] != 3, 'too late'\n        return")
    words = ("train", *own_recipe(faulty, output={"save_every": 2}))
    failed = trainer(*words)
    assert failed.code == 1 and "own.py:15, in sums: AssertionError: too late" in failed.err
    assert checkpoints() == ["step-2"] and "Traceback" not in failed.err

    Path("own.py").write_text(OWN)
    assert "has changed since the last start" in trainer(*words).ok().err
    assert len({str(start["plugins"]) for start in manifest()["starts"]}) == 2

    Path("own.py").write_text(OWN.replace("-(", "-2 * ("))
    refused = trainer(*words)
    assert refused.code == 2 and "the objective's code has changed" in refused.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}, balancing", "}", "own.py:12: Own.sums must return a dict of sums and"),
        (".sum()", "", "own.py:12: Own.sums must return own_loss as a tensor of one number"),
        ('{"own_loss": loss}', '{"los": loss}', "own.py:12: Own.sums returned los, and `metrics` has own_loss"),
        (": loss}", ": loss.detach()}", "own.py:12: Own.sums returned a loss without a gradient"),
        ('"target_tokens"', '"rows"', 'divided by "rows"'),
    ],
)
def test_sums_of_the_wrong_form_are_refused_with_their_line(old, new, message):
    failed = trainer("train", *own_recipe(OWN.replace(old, new)))
    assert failed.code == 1 and message in failed.err


@pytest.mark.parametrize(
    ("old", "new", "override", "message"),
    [
        ("", "", "objective.margin=1", 'unknown key "objective.margin"'),
        ("", "", "objective.type=onw", "no plug-in registers. It is one of sft, "),
        ("", "", "plugins=[]", "unless a file in `plugins` adds it"),
        ('("own")', '("sft")', "name=a", 'own.py:4: ValueError: "sft" is a built-in'),
        ('("own")', "", "name=a", "own.py:4: TypeError: give the objective a name"),
        ('@register_objective("own")', "", "name=a", "own.py registers nothing"),
        ("def sums", "def sum", "name=a", "Own needs a method sums"),
        (", 1.0", "", "name=a", "own.py:4: the objective has no loss"),
        ("own_loss", "loss", "name=a", 'has "loss" already'),
        ("rand(3)", "rand(())", "name=a", "scale has no dimension"),
    ],
)
def test_check_refuses_an_unfit_plugin(old, new, override, message):
    code, _, said = command("check", *own_recipe(OWN.replace(old, new)), override)
    assert code == 2 and message in said


def test_a_misspelt_event_is_refused():
    source = "from trainer.plugins import *\n@register_callback\nclass Mine(Callback):\n    def on_eval(self): ...\n"
    Path("mine.py").write_text(source)
    with pytest.raises(UnfitError, match=r"mine.py:2: .*on_eval would never be called"):
        runnable_recipe("quickstart", ["plugins=mine.py"])


def test_an_unknown_objective_never_falls_through_to_sft():
    with pytest.raises(UnfitError, match="no plug-in registers"):
        objective_for(PluginSettings(type="absent"))
