import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainer as api
from tests.support.finished import base_of, copy_of, edit_json, finished_run, plain_run, plainly_loaded
from tests.support.runs import chats, column
from trainer.errors import TrainerError
from trainer.export import changes
from trainer.workflows.results import open_result

FORMAT_1 = Path(__file__).parents[1] / "run" / "format-1"
IDS = torch.arange(30, 70)[None]
EVERY_STEP = {"eval_every": 1, "save_every": 1, "keep": None}


def stepped(name="stepped", family="llama", **adapter):
    return finished_run(name, family, adapter=adapter, output=EVERY_STEP, training={"max_steps": 3})


def unfinished(run):
    run = copy_of(run)
    (run / "final").rename("final-it-had")
    edit_json(run / "manifest.json", lambda manifest: manifest.update(status="running"))
    return run


def test_a_checkpoint_has_the_loss_of_its_step_and_leaves_eval_json_alone():
    run = copy_of(stepped())
    assert api.open_run(run).evaluate(step=1, rows=0).tuned["loss"] == pytest.approx(column(run, "eval_loss")[1], 1e-5)
    assert open_result(run / "checkpoints" / "step-2").step == 2 and not (run / "eval.json").exists()
    for step, message in ((7, "one of 1, 2, 3"), ("last", "neither")):
        with pytest.raises(TrainerError, match=message):
            open_result(run, step=step)


@pytest.mark.parametrize(
    ("name", "family", "adapter"),
    [
        ("stepped", "llama", {}),
        ("stepped-full", "gemma3", {"type": "none"}),
        pytest.param("router", "glm4_moe_lite", {"targets": ["experts", "mlp.gate"]}, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_of_a_run_that_is_still_going_becomes_what_final_would_be(name, family, adapter):
    result = open_result(unfinished(stepped(name, family, **adapter)), step="best")
    files = sorted(path.name for path in Path("final-it-had").iterdir())
    assert result.step == 3 and sorted(path.name for path in result.final.iterdir()) == files
    for name in files:
        found, wanted = result.final / name, Path("final-it-had", name)
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(found), load_file(wanted), rtol=0, atol=0)
        elif name == "generation_config.json":
            # A manifest does not say whether calls were trained, so the token that ends one always stops.
            after_a_call = result.tokenizer.convert_tokens_to_ids(["<|observation|>"] * (family == "glm4_moe_lite"))
            assert set(result.stops) == {*json.loads(wanted.read_text())["eos_token_id"], *after_a_call}
        elif name in ("chat_template.jinja", "README.md"):
            assert found.read_text() == wanted.read_text()
    folder = result.final
    del result
    assert not folder.exists()


def test_a_checkpoint_of_the_first_release_is_exported_and_answers():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    run, moved = api.open_run("run"), {"model.name": "model"}
    with pytest.raises(TrainerError, match="add --step with one of 3"):
        run.export("merged", "merged")
    merged = plainly_loaded(run.export("merged", "merged", moved, step=3))
    adapted = plainly_loaded("model", run.export("adapter", "adapter", moved, step=3))
    assert (merged(IDS).logits - adapted(IDS).logits).abs().max() < 1e-4
    assert not merged(IDS).logits.allclose(plainly_loaded("model")(IDS).logits, atol=1e-3)
    assert run.predict(["the"], moved, step=3, max_new_tokens=2)[0]["reply"]


def test_final_alone_is_evaluated_and_exported():
    run = api.open_run(copy_of(plain_run() / "final", "final"))
    assert run.evaluate(chats(3, start=100), rows=0).tuned["loss"] == pytest.approx(
        column(plain_run(), "eval_loss")[-1]
    )
    merged = plainly_loaded(run.export("merged", "merged"))
    assert merged(IDS).logits.allclose(plainly_loaded(base_of("final"), "final")(IDS).logits, atol=1e-4)
    assert not Path("merged/manifest.json").exists()


def test_a_merge_is_compared_with_the_adapter_and_a_wrong_one_is_not_kept(monkeypatch, caplog):
    caplog.set_level("INFO")
    api.open_run(plain_run()).export("merged", "right")
    assert "Checked" in caplog.text and "3 training examples" in caplog.text
    monkeypatch.setattr(changes.AdapterChanges, "_linear", lambda _, weight, *__: weight)
    with pytest.raises(TrainerError, match="is not the run's"):
        api.open_run(plain_run()).export("merged", "wrong")
    assert not Path("wrong").exists()


def test_an_export_has_the_bases_licence_and_says_what_vllm_cannot_serve(caplog):
    run = finished_run("for-vllm", "glm4_moe_lite", adapter={"type": "dora"}, training={"max_steps": 1})
    shutil.copytree(base_of(run), "base")
    Path("base/licence.txt").write_text("Be kind.")
    for kind in ("adapter", "merged"):
        assert (api.open_run(run).export(kind, kind, {"model.name": "base"}) / "licence.txt").read_text() == "Be kind."
    assert "refuses DoRA; and ignores LoRA on kv_b_proj" in caplog.text and "--format merged" in caplog.text
    assert json.loads(Path("adapter/adapter_config.json").read_text())["use_dora"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"objective": {"type": "quiet_star"}}, {"model": {"dtype": "bf16", "add_tokens": ["<sql>"]}}],
    ids=["thinking", "bf16"],
)
def test_a_checkpoint_answers_as_final_does_and_merges(settings, request):
    evaluation = {"metrics": ["exact_match"], "max_new_tokens": 2}
    done = finished_run(request.node.callspec.id, training={"max_steps": 2}, evaluation=evaluation, **settings)
    run, asked = api.open_run(unfinished(done)), {"temperature": 1.0, "max_new_tokens": 3}
    assert run.predict(chats(3), step=2, **asked) == api.open_run(done).predict(chats(3), **asked)
    assert (run.export("merged", "merged", step=2) / "model.safetensors").is_file()
