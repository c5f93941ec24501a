import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.commands import command
from tests.support.processes import trainer
from trainer.cli.main import cli
from trainer.recipe.load import built_in_recipes, load_recipe


@pytest.mark.parametrize("words", [["--help"], ["recipes"], ["show", "zen-coder-flash"]], ids=" ".join)
def test_it_answers_without_the_slow_imports(words):
    """benchmarks/startup.py has the times."""
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "trainer", *words], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}

    assert ran.returncode == 0 and ran.stdout and "click" in imported
    assert not imported & {"torch", "transformers", "datasets", "numpy", "huggingface_hub", "kubernetes"}
    assert not imported & {"trainer.recipe.importers.axolotl", "trainer.recipe.importers.llama_factory"}
    assert ("pydantic" in imported) == (words[0] == "show")


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_has_help(name):
    code, out, _ = command(name, "--help")
    assert code == 0 and out.startswith(f"Usage: trainer {name}")
    assert cli.commands[name].help and f"\n  {name} " in command("--help")[1]


def test_recipes_lists_each_with_a_description():
    listed = json.loads(command("recipes", "--json")[1])
    assert [entry["name"] for entry in listed] == list(built_in_recipes()) and listed[0]["name"] == "quickstart"
    lines = [line.split(maxsplit=1) for line in command("recipes")[1].splitlines()]
    assert lines == [[entry["name"], entry["description"]] for entry in listed]


def test_show_prints_a_file_that_gives_the_same_recipe():
    words = ["llama3-orpo", "training.learning_rate=1e-5"]
    Path("shown.yaml").write_text(command("show", *words)[1])
    assert load_recipe("shown.yaml") == load_recipe(words[0], words[1:])
    assert json.loads(command("show", *words, "--json")[1]) == yaml.safe_load(Path("shown.yaml").read_text())
    assert command("show", "--config", "shown.yaml", "name=other")[1].startswith("name: other\n")


@pytest.mark.parametrize("parent", built_in_recipes())
def test_init_writes_its_parent_under_a_new_name(parent):
    assert command("init", "--from", parent, "new/mine.yaml")[0] == 0
    expected = load_recipe(parent, ["name=mine", "output.dir=runs/mine"])
    assert load_recipe("new/mine.yaml") == expected


def test_data_put_into_a_new_recipe_replaces_the_samples_and_no_file_is_overwritten():
    command("init", "mine.yaml")
    edited = Path("mine.yaml").read_text().replace("sample:tool-calls", "mine.jsonl")
    Path("mine.yaml").write_text(edited)
    assert (load_recipe("mine.yaml").data.train, load_recipe("mine.yaml").data.eval) == ("mine.jsonl", None)
    code, _, err = command("init", "mine.yaml")
    assert (code, "none is overwritten" in err, Path("mine.yaml").read_text()) == (2, True, edited)


def test_doctor_reports_the_packages_and_never_the_token():
    token = "hf_" + "a" * 34
    result = trainer("doctor", "--json", env={"HF_TOKEN": token}).ok()
    report = json.loads(result.out)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] and token not in result.out + result.err
    assert {checks[name]["status"] for name in ("torch", "transformers", "peft", "deepspeed", "Hub token")} == {"ok"}
    assert "enough for quickstart" in checks["hardware"]["detail"]


def test_doctor_exits_2_where_the_cache_cannot_be_written():
    Path("file").touch()
    result = trainer("doctor", env={"TRAINER_CACHE": "file/cache"})
    assert result.code == 2
    assert [line.split()[1] for line in result.out.splitlines() if line.startswith("problem")] == ["prepared"]
