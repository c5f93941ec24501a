"""A run writes only its own files, stores its recipe as typed, and shares no text of its data."""

import json
import shutil
from pathlib import Path

import pytest

from tests.run.test_resume import stop_in
from tests.support.processes import trainer
from tests.support.runs import chats, manifest, tiny_recipe
from trainer.errors import UnfitError
from trainer.recipe.load import load_recipe
from trainer.run import directory
from trainer.run.decision import Action, decide
from trainer.run.differences import recipe_differences
from trainer.run.manifest import require_manifest
from trainer.sync.hub_files import Upload
from trainer.workflows.preflight.inputs import require_inputs_outside

STORED = Path(__file__).parent / "release-0.1" / "sft"
SYSTEM = "Use postgres://user:password@localhost/db and end with <|im_end|>."


@pytest.mark.parametrize("name", ["examples.json", "report.html", "eval.json", "reference.safetensors", "vllm"])
def test_a_folder_with_a_file_that_a_run_would_write_is_refused(name):
    Path("project").mkdir()
    Path("project", name).write_text("mine")
    with pytest.raises(UnfitError, match=f"holds {name} but is not a run"):
        directory.require_run_or_free(Path("project"))


def test_training_data_named_like_a_runs_file_is_left_alone():
    Path("examples.json").write_text(text := json.dumps(chats(9)))
    refused = trainer("train", tiny_recipe(), "data.train=examples.json", "output.dir=.")
    assert refused.code == 2 and "output.dir=run" in refused.err and Path("examples.json").read_text() == text


@pytest.mark.parametrize(
    "override", ["model.name=run/final", "data.eval=run/examples.json", "model.name=s3://team/run/final"]
)
def test_a_restart_refuses_to_move_its_own_input(override):
    words = [tiny_recipe(), ["output.remote=s3://team/run/", "data.train=run/mine.jsonl"]]
    require_inputs_outside(load_recipe(*words), "it would move")
    with pytest.raises(UnfitError, match="is a part of the run"):
        require_inputs_outside(load_recipe(words[0], [*words[1], override]), "it would move")


def test_a_run_resumes_as_typed_spares_files_added_to_it_and_shares_no_quote_of_a_row():
    rows = [*chats(9), {"messages": [{"role": "Jane Doe", "content": "a"}], "Jane's column": 1}]
    recipe = tiny_recipe(rows=rows, data={"system": SYSTEM, "on_bad_row": "skip"})
    assert "Jane" in stop_in(2, "train", recipe).err
    mine = [Path("run/examples.json"), Path("run/.mine.partial"), Path("run/final/notes.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    trainer("train", "run/recipe.yaml", env={"EOS_TOKEN": "<|im_end|>"}).ok()

    assert manifest()["recipe"]["data"]["system"] == manifest("run/final")["recipe"]["data"]["system"] == SYSTEM
    assert [path.read_text() for path in [*mine[:2], Path("run/final.old-2/notes.txt")]] == ["mine"] * 3
    shared = [*Path("run/final").iterdir(), *Upload.of(Path("run"), 6).contents.values()]
    assert not [item for item in shared if b"Jane" in (item if isinstance(item, bytes) else item.read_bytes())]


def test_a_recipe_that_an_earlier_release_stored_redacted_is_the_same_as_the_typed_one():
    recipe = require_manifest(STORED).recipe
    stored = recipe.changed("data", system=SYSTEM.replace("user:password", "[redacted]"))
    assert recipe_differences(stored, recipe.changed("data", system=SYSTEM)) == []
    assert recipe_differences(stored, recipe.changed("data", system="Another.")) != []


@pytest.mark.parametrize(
    ("change", "facts", "action"),
    [
        (None, "", Action.RESUME),
        (None, "has_result", Action.FINISHED),
        (None, "is_disposable", Action.RESUME),
        ("rate", "", Action.REFUSE),
        ("rate", "has_result", Action.REFUSE),
        ("rate", "accepts_new_tokens", Action.REFUSE),
        ("rate", "is_disposable", Action.FRESH),
        ("tokens", "", Action.REFUSE),
        ("tokens", "accepts_new_tokens", Action.RESUME),
    ],
)
def test_the_decision_of_a_start(change, facts, action):
    shutil.copytree(STORED, "run")
    stored, asked = require_manifest(Path("run")), require_manifest(Path("run"))
    if change == "rate":
        asked.recipe = asked.recipe.changed("training", learning_rate=1e-5)
    if change == "tokens":
        asked.data["train"].hash = "other"
    known = {name: name == facts for name in ("has_result", "is_disposable", "accepts_new_tokens")}
    assert decide(stored, asked, **known).action is action
