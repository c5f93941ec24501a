import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load

from tests.support.finished import copy_of, edit_json, finished_run, plain_run, taught_run
from tests.support.model_hub import (
    READ_TOKEN,
    WRITE_TOKEN,
    Repository,
    assert_nowhere,
    impatient,
    serving,
    stopping_at,
    with_hub,
)
from tests.support.processes import free_port, trainer
from tests.support.runs import assert_same_training, manifest, steps, tiny_recipe
from trainer.export.saving import stored_weights
from trainer.sync.hub import BRANCH

REPO = "tester/tiny"
EVERY_STEP = {"eval_every": 1, "save_every": 1, "keep": None}


@pytest.fixture
def hub():
    with serving() as server:
        yield server


def using(hub, *words, token=WRITE_TOKEN, target=with_hub):
    return trainer(*words, env=hub.environment(token), target=target)


def recipe(**output):
    return tiny_recipe(output={"hub_repo": REPO} | output)


def result_files(run):
    return {path.name: path.read_bytes() for path in Path(run, "final").iterdir()}


def steps_in(files):
    return {name.split("/")[2] for name in files if "checkpoints/" in name}


def test_a_run_resumes_from_the_hub_on_a_new_machine_and_ends_there(hub):
    stopped = using(hub, 3, "train", recipe(), target=stopping_at)
    repository = hub.repositories[REPO]
    assert stopped.code == 143 and repository.private
    assert "run/checkpoints/step-3/state.json" in repository.at(BRANCH) and len(repository.commits) == 1

    for folder in ("run", "hf-home"):
        shutil.rmtree(folder, ignore_errors=True)
    other = using(hub, "train", "tiny.yaml", "training.seed=1")
    assert other.code == 2 and "training.seed: 42 -> 1" in other.err
    resumed = using(hub, "train", "tiny.yaml").ok()
    assert [start["step"] for start in manifest()["starts"]] == [0, 3]
    assert_same_training("run", plain_run())
    assert result_files("run").items() <= repository.files.items()
    (only,) = repository.history(BRANCH)
    assert steps_in(only) == {"step-6"} and not steps_in(repository.files) and len(repository.commits) == 2
    assert not any(b"home assistant" in content for content in (only | repository.files).values())  # no data

    again = using(hub, "train", "tiny.yaml", "output.dir=third").ok()
    assert "already finished" in again.err and result_files("third") == result_files("run")
    assert_nowhere(WRITE_TOKEN, stopped, other, resumed, again)


def test_a_checkpoint_that_an_earlier_release_put_on_main_is_resumed_and_no_other_history_is_rewritten(hub):
    using(hub, 3, "train", recipe(), target=stopping_at)
    repository = hub.repositories[REPO]
    repository.commits += repository.branches.pop(BRANCH)
    repository.branches["checkpoints"] = [{"notes.md": b"one"}, {"notes.md": b"two"}]
    before = list(repository.commits)
    shutil.rmtree("run")
    using(hub, "train", "tiny.yaml", "output.save_every=1").ok()

    assert [start["step"] for start in manifest()["starts"]] == [0, 3]
    assert repository.commits[:-1] == before and len(repository.branches["checkpoints"]) == 2
    assert [steps_in(files) for files in repository.history(BRANCH)] == [{"step-6"}]


def test_a_full_quota_is_named_and_leaves_room_for_the_result_first(hub):
    run = copy_of(plain_run())
    hub.quota = 0
    refused = using(hub, "push", run, "--repo", REPO)
    assert refused.code == 1 and "HTTP 403: Private repository storage limit reached" in refused.err
    hub.quota = len(result_files(run)["adapter_model.safetensors"])
    assert "its last checkpoint is not" in using(hub, "push", run, "--repo", REPO).ok().err
    assert result_files(run).items() <= hub.repositories[REPO].files.items()


def test_an_empty_disk_does_not_start_afresh_while_the_hub_is_busy(hub):
    hub.failing = "/api/models/"
    busy = using(hub, "train", recipe())
    assert busy.code == 200 and "may hold a run to resume" in busy.err and not steps()


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", REPO, "Set HF_TOKEN"),
        ("hf_" + "x" * 34, REPO, "may not write to tester/tiny (HTTP 401)"),
        (READ_TOKEN, "tester/theirs", "may not write to tester/theirs (HTTP 403)"),
        (WRITE_TOKEN, "others/tiny", "may not write to others/tiny (HTTP 403)"),
        (WRITE_TOKEN, "tester/open", "is public"),
        (WRITE_TOKEN, "tester/theirs", "holds a model that is not this run's"),
        (WRITE_TOKEN, "a/b/c", "is not a repository's name"),
    ],
    ids=["no-token", "unknown-token", "read-only", "other-organization", "public", "taken", "bad-name"],
)
def test_rights_are_checked_before_training(hub, token, name, message):
    hub.repositories["tester/open"] = Repository(private=False)
    hub.repositories["tester/theirs"] = Repository(True, [{"model.safetensors": b"weights"}])
    refused = using(hub, "train", recipe(hub_repo=name), token=token)
    assert refused.code == 2 and message in refused.err and not Path("run").exists()
    assert_nowhere(token or WRITE_TOKEN, refused)


def test_failed_uploads_end_no_run_and_can_be_repeated(hub):
    hub.failing = "/commit/"
    trained = using(hub, "train", recipe(save_every=2)).ok()
    assert "the result is not on the Hub: the Hub answered with HTTP 500" in trained.err
    failed = using(hub, "push", "run")
    assert failed.code == 1 and "Nothing is lost" in failed.err and len(hub.repositories[REPO].commits) == 1
    hub.failing = None
    pushed = using(hub, "push", "run").ok()
    assert pushed.out == f"{hub.url}/{REPO}\n"
    assert result_files("run").items() <= hub.repositories[REPO].files.items()
    assert_nowhere(WRITE_TOKEN, trained, failed, pushed)


@pytest.mark.parametrize("trouble", ["refuses connections", "never answers", "hangs in an upload"])
def test_a_hub_that_is_down_is_not_taken_for_empty_and_neither_ends_nor_stalls_a_run(hub, trouble):
    environment = hub.environment()
    if trouble == "refuses connections":
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    hub.hanging = "/" if trouble == "never answers" else "/blobs/"
    words = ["train", recipe(save_every=1, keep=1)]
    if trouble != "hangs in an upload":  # it may hold this run, so only the user can ask for a fresh start
        unsure = trainer(*words, env=environment, target=impatient)
        assert unsure.code == 200 and "--restart starts afresh" in unsure.err and not steps()
        words.append("--restart")
    trained = trainer(*words, env=environment, target=impatient).ok()
    assert len(steps()) == 6 and manifest()["status"] == "finished"
    assert "the result is not on the Hub" in trained.err and "trainer push" in trained.err
    assert not list(Path("run").glob(".upload*"))
    assert_nowhere(WRITE_TOKEN, trained)


def test_the_model_card_has_base_data_values_results_and_loading_code_that_runs(hub):
    run = copy_of(plain_run())
    figures = json.loads(trainer("eval", run, "--json", "--rows", 0).ok().out)
    using(hub, "push", run, "--repo", "tiny", "--public").ok()
    repository = hub.repositories[REPO]
    card = repository.files["README.md"].decode()
    assert not repository.private and yaml.safe_load(card.split("---")[1])["library_name"] == "peft"
    assert f"`{manifest()['model']['name']}`" in card and "9 examples" in card and "from train.jsonl" in card
    assert "learning_rate: 0.002" in card
    assert (
        f"| loss | {figures['base']['loss']:.4f} | {figures['tuned']['loss']:.4f} |" in card.split("## Evaluation")[1]
    )

    Path("download").mkdir()
    for name in [name for name in repository.files if "/" not in name]:
        Path("download", name).write_bytes(repository.files[name])
    from trainer.model.patches import import_bitsandbytes_offline

    import_bitsandbytes_offline()
    names = {"PATH": "download"}
    exec(card.split("```python\n")[1].split("```")[0], names)
    assert any(value.any() for name, value in names["model"].named_parameters() if "lora_B" in name)
    assert names["tokenizer"].chat_template


def test_another_run_is_replaced_only_when_asked(hub):
    using(hub, "push", plain_run(), "--repo", REPO).ok()
    refused = using(hub, "push", taught_run(), "--repo", REPO)
    assert refused.code == 2 and "holds another run" in refused.err and "--replace" in refused.err
    assert result_files(plain_run()).items() <= hub.repositories[REPO].files.items()
    using(hub, "push", taught_run(), "--repo", REPO, "--replace").ok()
    assert result_files(taught_run()).items() <= hub.repositories[REPO].files.items()

    using(hub, "train", recipe(), "training.max_steps=1", "--restart").ok()
    assert json.loads(hub.repositories[REPO].files["run/manifest.json"])["id"] == manifest()["id"]
    assert result_files("run").items() <= hub.repositories[REPO].files.items()


def test_a_damaged_checkpoint_on_the_hub_is_refused(hub):
    run = copy_of(plain_run(), "earlier")
    edit_json(run / "manifest.json", lambda manifest: manifest.update(status="stopped"))
    using(hub, "push", run, "--repo", REPO).ok()
    files = hub.repositories[REPO].at(BRANCH)
    files[next(name for name in files if name.endswith(".safetensors"))] += b"\0"
    refused = using(hub, "train", recipe())
    assert refused.code == 2 and "does not match its checksum" in refused.err and not Path("run/manifest.json").exists()


def test_a_smoke_run_or_one_without_a_repository_is_not_pushed(hub):
    nameless = using(hub, "push", plain_run())
    edit_json(copy_of(plain_run()) / "manifest.json", lambda manifest: manifest.update(smoke=True))
    smoke = using(hub, "push", "run", "--repo", REPO)
    assert nameless.code == smoke.code == 2 and not hub.requests
    assert "--repo NAME" in nameless.err and "smoke run" in smoke.err


def test_a_checkpoint_goes_up_as_the_model_and_sample_replies_stay_at_home(hub):
    run = copy_of(finished_run("stepped", output=EVERY_STEP, training={"max_steps": 3}))
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, "samples": [{"prompt": "private words"}]}) + "\n")
        file.write(json.dumps({"step": 3, "thoughts": [{"before": "private words"}]}) + "\n")
    using(hub, "push", run / "checkpoints" / "step-1", "--repo", REPO).ok()
    files, wanted = hub.repositories[REPO].at("main"), stored_weights(run / "checkpoints" / "step-1")
    assert all(tensor.equal(wanted[name]) for name, tensor in load(files["adapter_model.safetensors"]).items())
    assert b"for 1 steps" in files["README.md"] and b"private words" not in files["run/metrics.jsonl"]


def test_the_best_checkpoint_comes_back_from_the_hub_with_the_latest(hub):
    """The highest loss is that of step 1."""
    words = ("train", recipe(eval_every=1, keep=1), "evaluation={best: eval_loss, higher_is_better: true}")
    assert using(hub, 3, *words, target=stopping_at).code == 143
    assert steps_in(hub.repositories[REPO].at(BRANCH)) == {"step-1", "step-3"}
    shutil.rmtree("run")
    using(hub, *words).ok()
    assert manifest("run/final")["steps"] == 1 and manifest()["starts"][-1]["step"] == 3
