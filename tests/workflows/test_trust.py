"""The code that a stored run names is executed only if this user has trained with it, or says --trust-code."""

import json
import shutil
from pathlib import Path

import pytest

import trainer as api
from tests.support.commands import command
from tests.support.finished import base_of, copy_of, edit_json, plain_run
from tests.support.processes import trainer
from tests.support.runs import tiny_recipe
from trainer.run.manifest import require_manifest
from trainer.workflows.results import EVAL_SECTIONS, open_result
from trainer.workflows.trust import record_code

CODE = """
import pathlib
pathlib.Path("ran").touch()
def score(completions, **_):
    return [1.0] * len(completions)
def same(cfg, **_):
    return lambda row: row
"""
EVAL = ("eval", "run", "--max-new-tokens", "1")
COMMANDS = {
    "eval": EVAL,
    "predict": ("predict", "run", "--data", "sample:tool-calls", "--output", "out.jsonl"),
    "chat": ("chat", "run", "--prompt", "a"),
    "export": ("export", "run", "--format", "adapter", "--output", "out"),
    "replay": ("replay", "run", "--output", "again"),
}


def stranger(change):
    Path("code.py").write_text(CODE)
    edit_json(copy_of(plain_run()) / "manifest.json", lambda manifest: change(manifest["recipe"]))


def assert_refused(*names):
    for name in names:
        code, _, err = command(*COMMANDS[name])
        assert code == 2 and "add --trust-code" in err, name
    assert not Path("ran").exists()


def test_ones_own_run_needs_the_flag_only_once_its_code_has_changed():
    Path("code.py").write_text(CODE)
    settings = {"evaluation": {"metrics": ["code.py:score"], "max_new_tokens": 1}, "training": {"max_steps": 1}}
    trainer("train", tiny_recipe(**settings)).ok()
    assert json.loads(command(*EVAL, "--json")[1])["tuned"]["score"] == 1
    Path("ran").unlink()
    Path("code.py").write_text(CODE.replace("1.0", "2.0"))
    assert_refused("eval", "replay")
    with pytest.raises(api.UnfitError, match="trust_code=True"):
        api.open_run("run").evaluate()
    assert api.open_run("run").evaluate(trust_code=True).tuned["score"] == 2
    assert open_result(Path("run"), ["evaluation.metrics=[code.py:score]"], EVAL_SECTIONS)  # typed just now


@pytest.mark.parametrize(
    ("change", "refusing"),
    [
        (lambda recipe: recipe["data"].update(transform="code.py:same"), ["eval", "predict", "replay"]),
        (lambda recipe: recipe["data"].update(train={"path": "a", "transform": "code.py:same"}), ["eval", "predict"]),
        (lambda recipe: recipe.update(objective={"type": "grpo", "rewards": ["code.py:score"]}), ["eval", "replay"]),
        (lambda recipe: recipe["evaluation"].update(metrics=["package.absent:score"]), ["eval"]),
        (lambda recipe: recipe.update(plugins=["code.py"]), ["replay"]),
    ],
    ids=["transform", "source", "reward", "module", "plugin"],
)
def test_a_strangers_code_stops_the_commands_that_would_run_it(change, refusing, monkeypatch):
    stranger(change)
    Path("package").mkdir()
    Path("package/__init__.py").write_text(CODE)
    monkeypatch.syspath_prepend(Path.cwd())
    assert_refused(*refusing)
    assert command(*COMMANDS["export"])[0] == 0 and not Path("ran").exists()


def test_a_record_within_the_run_proves_nothing(monkeypatch):
    stranger(lambda recipe: recipe["data"].update(transform="code.py:same"))
    monkeypatch.setenv("TRAINER_CACHE", "run/cache")
    record_code(require_manifest(Path("run")))
    assert_refused("eval")


@pytest.mark.parametrize("folder", ["base", "run/final"])
def test_a_stored_trust_remote_code_is_obeyed_only_for_recorded_code(folder):
    shutil.copytree(base_of(plain_run()), "base")
    stranger(lambda recipe: recipe["model"].update(name="base", trust_remote_code=True))
    assert not open_result(Path("run")).recipe.model.trust_remote_code  # the model has no code

    Path(folder, "own.py").write_text(f"{CODE}# {Path.cwd()}")
    classes = {"AutoTokenizer": ["own.Tokenizer", None]}
    edit_json(Path(folder, "tokenizer_config.json"), lambda config: config.update(auto_map=classes))
    assert_refused(*COMMANDS)
    assert open_result(Path("run"), trust_code=True).recipe.model.trust_remote_code
    record_code(require_manifest(Path("run")))
    if folder == "base":
        assert open_result(Path("run")).recipe.model.trust_remote_code
    else:  # training has never seen it
        assert_refused("chat")
