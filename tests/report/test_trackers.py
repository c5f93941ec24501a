import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.finished import plain_run
from tests.support.model_hub import assert_nowhere, giving_up_on_wandb, stopping_at, without_trackio
from tests.support.processes import free_port, trainer
from tests.support.runs import column, manifest, steps, tiny_recipe
from trainer.report.trackers import Trackers
from trainer.run.manifest import require_manifest

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def own_home(tmp_path_factory):
    """The clients see none of the user's keys or settings, and no address but a closed port on loopback."""
    home = tmp_path_factory.mktemp("home")
    names = ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    return dict.fromkeys(names, str(home)) | {
        "NETRC": str(home / ".netrc"),
        "TRACKIO_DIR": str(Path("trackio").absolute()),
        "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}",
    }


def tensorboard_scalars(tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator("run/tensorboard", {"tensors": 0}).Reload().Tensors(tag)
    return [event.step for event in events], [event.tensor_proto.float_val[0] for event in events]


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log format, after a header of 7 bytes: a record may continue in the next block of 32 KiB.
    content, at, pending = path.read_bytes(), 7, b""
    while at < len(content):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_each_tracker_continues_one_run_after_a_resume_and_hears_only_from_the_first_rank(own_home):
    names = {"tracker_project": "kitchen", "tracker_entity": "team", "tracker_run": "first-try"}
    recipe = tiny_recipe(output={"trackers": ["tensorboard", "wandb", "trackio"], "log_every": 1} | names)
    environment = own_home | {"WANDB_MODE": "offline", "WANDB_API_KEY": KEY}
    stopped = trainer(3, "train", recipe, env=environment, target=stopping_at)
    resumed = trainer("train", recipe, ranks=2, env=environment).ok()
    assert stopped.code == 143 and "Warning" not in stopped.err + resumed.err
    wanted = list(range(1, 7)), pytest.approx(column("run", "loss"))

    assert tensorboard_scalars("train/loss") == wanted
    assert tensorboard_scalars("eval/loss") == ([0, 6], pytest.approx(column("run", "eval_loss")))

    records = [record for path in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for record in wandb_records(path)]
    starts = [(r.run.run_id, r.run.project, r.run.entity, r.run.display_name) for r in records if r.HasField("run")]
    assert set(starts) == {(manifest()["id"], "kitchen", "team", "first-try")}
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    rows = [row for row in rows if "train/loss" in row]
    assert ([row["step"] for row in rows], [row["train/loss"] for row in rows]) == wanted

    with closing(sqlite3.connect("trackio/kitchen.db")) as database:
        found = database.execute("SELECT run_id, run_name, step, metrics FROM metrics ORDER BY step").fetchall()
    assert len({row[0] for row in found}) == 1 and {row[1] for row in found} == {"first-try"}
    losses = [(step, json.loads(values).get("train/loss")) for _, _, step, values in found]
    assert tuple(map(list, zip(*(item for item in losses if item[1]), strict=True))) == wanted
    assert_nowhere(KEY, stopped, resumed)


def test_a_tracker_without_a_key_or_a_package_gives_one_warning_each(own_home):
    recipe = tiny_recipe(output={"trackers": ["wandb", "trackio", "wandb"], "log_every": 1})
    trained = trainer("train", recipe, env=own_home, target=without_trackio).ok()
    warnings = sorted(line for line in trained.err.splitlines() if "wandb" in line or "trackio" in line)
    assert len(warnings) == 2 and len(steps()) == 6
    assert "trackio: it is not installed" in warnings[0] and "wandb: it has no key" in warnings[1]


def test_trackers_that_are_down_end_no_run_and_show_no_key(own_home):
    Path("run").mkdir()
    Path("run/tensorboard").write_text("a file, where its folder should be")
    recipe = tiny_recipe(output={"trackers": ["tensorboard", "wandb"]})
    trained = trainer("train", recipe, env=own_home | {"WANDB_API_KEY": KEY}, target=giving_up_on_wandb).ok()
    assert len(steps()) == 6 and manifest()["status"] == "finished"
    assert "logging to tensorboard has stopped" in trained.err and "wandb does not answer" in trained.err
    assert_nowhere(KEY, trained)


def test_tensorboard_forgets_the_steps_that_a_crash_has_lost():
    settings = require_manifest(plain_run())
    settings.recipe = settings.recipe.changed("output", trackers=["tensorboard"])
    for checkpoint, loss in ((0, 9.0), (2, 1.0)):
        trackers = Trackers(Path("run"), settings, checkpoint)
        for step in range(checkpoint + 1, 5):
            trackers.log({"step": step, "loss": loss})
        trackers.finish(patient=True)
    assert tensorboard_scalars("train/loss") == ([1, 2, 3, 4], [9, 9, 1, 1])


def test_mlflow_gets_every_number_though_it_cannot_store_the_samples(monkeypatch, capsys):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlflow").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setitem(sys.modules, "boto3", None)
    client = MlflowClient()
    experiment = client.create_experiment("kitchen", artifact_location="s3://team/artifacts")
    settings = require_manifest(plain_run())
    settings.recipe = settings.recipe.changed("output", trackers=["mlflow"], tracker_project="kitchen")
    trackers = Trackers(Path("run"), settings, 0)
    for step in (1, 2):
        trackers.log({"step": step, "eval_loss": 1.0, "samples": [{"prompt": "a", "wanted": "b", "reply": "c"}]})
    trackers.finish(patient=True)

    [run] = client.search_runs([experiment])
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "eval/loss")] == [1, 2]
    assert capsys.readouterr().err.count("takes no sample replies") == 1


def test_mlflow_continues_one_run_and_it_and_tensorboard_get_the_sample_replies(monkeypatch, capsys):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlflow").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    settings = require_manifest(plain_run())
    settings.recipe = settings.recipe.changed("output", trackers=["mlflow", "tensorboard"], tracker_project="kitchen")
    for step in (1, 2):
        trackers = Trackers(Path("run"), settings, step - 1)
        samples = [{"prompt": "tea", "wanted": "rice", "reply": f"<b>eggs {step}"}]
        trackers.log({"step": step, "eval_loss": 1 / step, "eval_loss/a+b": 1.0, "samples": samples})
        trackers.finish(patient=True)
    assert "Warning" not in capsys.readouterr().err
    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("kitchen").experiment_id])
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "eval/loss")] == [(1, 1), (2, 0.5)]
    assert run.data.params["adapter.rank"] == "8" and "eval/loss_a_b" in run.data.metrics
    assert "    <b>eggs 2" in Path(client.download_artifacts(run.info.run_id, "samples/step-2.md")).read_text()
    texts = EventAccumulator("run/tensorboard").Reload().Tensors("eval/samples")
    assert b"eggs 2" in texts[-1].tensor_proto.string_val[0]
