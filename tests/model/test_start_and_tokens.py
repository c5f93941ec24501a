import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trainer as api
from tests.support import faults
from tests.support.finished import base_of, copy_of, edit_json, plain_run, plainly_loaded
from tests.support.model_hub import stopping_at
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, chat, chats, column, manifest, pairs, tiny_recipe
from trainer.model.miniature.build import miniature_folder
from trainer.model.patches import import_bitsandbytes_offline

ONE_STEP = {"max_steps": 1}


def answer_scores(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(prompt + tokenizer.encode(messages[-1]["content"] + "<|eot_id|>", add_special_tokens=False))
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]


def foreign_adapter(base, model=None, **settings):
    import_bitsandbytes_offline()
    import peft

    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj", "o_proj"], init_lora_weights=False, **settings
    )
    model = peft.get_peft_model(model or plainly_loaded(base), config)
    model.save_pretrained("theirs")
    return model.eval().requires_grad_(False)


def test_the_first_loss_is_that_of_the_run_or_checkpoint_that_is_started_from():
    for name in ("", "checkpoints/step-6"):
        adapter = {"start_from": str(plain_run() / name), "rank": 2, "targets": ["q_proj"]}
        trainer("train", tiny_recipe(adapter=adapter, training=ONE_STEP), "--restart").ok()
        assert column("run", "eval_loss")[0] == pytest.approx(column(plain_run(), "eval_loss")[-1], rel=1e-6)
        assert manifest()["recipe"]["adapter"] == manifest(plain_run())["recipe"]["adapter"] | {
            "start_from": adapter["start_from"]
        }


def test_the_first_loss_is_that_of_anyones_peft_adapter():
    base = miniature_folder("llama")
    model = foreign_adapter(base, use_rslora=True, use_dora=True, layers_to_transform=[1], modules_to_save=["lm_head"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    scores = torch.cat([answer_scores(model, tokenizer, row["messages"]) for row in chats(3, start=100)])
    trainer("train", tiny_recipe(adapter={"start_from": "theirs"}, training=ONE_STEP)).ok()
    assert column("run", "eval_loss")[0] == pytest.approx(-scores.mean().item(), rel=1e-5)


def test_an_adapter_that_cannot_be_trained_on_is_refused():
    def refusal(start, family="llama"):
        with pytest.raises(api.TrainerError) as refused:
            api.check(tiny_recipe(family, adapter={"start_from": str(start)}))
        return str(refused.value)

    foreign_adapter(miniature_folder("llama"))
    assert "is an adapter for" in refusal(plain_run(), "mistral") and "is an adapter for" in refusal(
        "theirs", "mistral"
    )
    edit_json("theirs/adapter_config.json", lambda config: config.update(base_model_name_or_path=None))
    assert "does not fit" in refusal("theirs", "glm4_moe_lite")
    edit_json("theirs/adapter_config.json", lambda config: config.update(lora_bias=True))
    assert "lora_bias" in refusal("theirs") and "neither a folder" in refusal("./absent")


def dpo_after_sft(**sections):
    copy_of(plain_run(), "sft")
    training = {"max_steps": 2, "learning_rate": 1e-2}
    return tiny_recipe(objective={"type": "dpo"}, adapter={"start_from": "sft"}, training=training, **sections)


def test_dpos_reference_is_the_first_adapter_also_after_a_resume_without_it():
    recipe = dpo_after_sft()
    assert trainer(1, "train", recipe, target=stopping_at).code == 143
    shutil.rmtree("sft")
    trainer("train", recipe).ok()
    tokenizer, margins = transformers.AutoTokenizer.from_pretrained("run/final"), []
    models = [plainly_loaded(base_of("run"), run / "final") for run in (Path("run"), plain_run())]
    for row in pairs(3, start=100):
        (chosen, rejected), (first, second) = (
            [answer_scores(m, tokenizer, chat(row["prompt"], row[k])["messages"]).sum() for k in ("chosen", "rejected")]
            for m in models
        )
        margins.append(0.1 * (chosen - first - rejected + second))
    wanted = -torch.nn.functional.logsigmoid(torch.stack(margins)).mean().item()
    assert column("run", "eval_loss") == pytest.approx([math.log(2), wanted], rel=1e-4)
    assert column("run", "loss")[0] == pytest.approx(math.log(2))
    figures = api.open_run("run").evaluate(rows=0)
    assert figures.tuned["reward_accuracy"] == pytest.approx(sum(margin > 0 for margin in margins) / 3)


@pytest.mark.slow
def test_the_reference_is_the_same_where_weights_are_sharded():
    recipe = dpo_after_sft()
    trainer("train", recipe, "output.dir=one").ok()
    for strategy in ("zero3", "fsdp"):
        trainer("train", recipe, f"execution.strategy={strategy}", f"output.dir={strategy}", ranks=2).ok()
        assert_same_training(strategy, "one")


NEW = ["<sql>", "</sql>"]
TAGGED = [chat(f"the timer {n}", f"<sql> rings {n}</sql>") for n in range(11)]


def with_new_tokens(family, **adapter):
    training = {"max_steps": 2, "learning_rate": 1e-2}
    return tiny_recipe(family, TAGGED[:8], TAGGED[8:], model={"add_tokens": NEW}, adapter=adapter, training=training)


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "lora"), ("gemma3", "lora"), pytest.param("llama", "none", marks=pytest.mark.slow)]
)
def test_only_the_new_rows_are_trained_through_to_the_merged_model(family, kind):
    trainer("train", with_new_tokens(family, type=kind)).ok()
    run = api.open_run("run")
    base, merged = plainly_loaded(base_of("run")), plainly_loaded(run.export("merged", "merged"))
    assert transformers.AutoTokenizer.from_pretrained("merged").encode("<sql></sql>")[-2:] == [1024, 1025]
    assert bool(merged.all_tied_weights_keys) == (family == "gemma3")
    assert run.evaluate(rows=0).tuned["loss"] == pytest.approx(column("run", "eval_loss")[-1], rel=1e-5)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, layer)().weight for model in (base, merged))
        assert len(after) == 1026 and after[:1024].equal(before) == (kind == "lora")
        assert (after[1024:] - before.mean(0)).abs().amax(1).min() > 1e-3
    if kind == "lora":  # as the model card says
        code = Path("run/final/README.md").read_text().partition("```python\n")[2].partition("```")[0]
        exec(code, names := {"PATH": "run/final"})
        ids = torch.tensor([[5, 1024, 7, 1025, 9]])
        assert names["model"](ids).logits.allclose(merged(ids).logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_new_rows_train_alike_where_weights_are_sharded(family):
    recipe = with_new_tokens(family)
    trainer("train", recipe, "output.dir=one").ok()
    for strategy in ("zero3", "fsdp"):
        trainer("train", recipe, f"execution.strategy={strategy}", f"output.dir={strategy}", ranks=2).ok()
        assert_same_training(strategy, "one")


def base_with_stop(row="zero"):
    shutil.copytree(miniature_folder("llama"), "base", dirs_exist_ok=True)
    stop = transformers.AutoTokenizer.from_pretrained("base").convert_tokens_to_ids("<|eot_id|>")
    tensors = load_file("base/model.safetensors")
    head = tensors["lm_head.weight"]
    head[stop] = {"zero": 0 * head[stop], "twin": 1.01 * head[stop + 1], "trained": head[stop]}[row]
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    return stop


@pytest.mark.parametrize("row", ["zero", "twin", "trained"])
def test_only_an_untrained_stop_token_gets_its_rows_trained(row):
    base_with_stop(row)
    added = (
        api.check(tiny_recipe(model={"name": "base"})).trainable_parameters
        - manifest(plain_run())["trainable_parameters"]
    )
    assert added == (0 if row == "trained" else 2 * 64)


def test_an_untrained_stop_token_is_learnt_through_a_resume_an_export_and_a_later_run():
    stop = base_with_stop()
    recipe = tiny_recipe(model={"name": "base"}, training={"max_steps": 3, "learning_rate": 2e-2})
    assert trainer("train", recipe, target=faults.signalled, env={"FAULT_STEP": "3"}).code == 143
    trainer("train", recipe).ok()
    run, ids = api.open_run("run"), torch.arange(30, 70)[None]
    merged, base = plainly_loaded(run.export("merged", "merged")), plainly_loaded("base")

    assert manifest()["model"]["trained_stops"] == ["<|eot_id|>"]
    assert manifest()["trainable_parameters"] == sum(
        map(torch.numel, load_file("run/final/adapter_model.safetensors").values())
    )
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [stop]
    assert plainly_loaded("base", "run/final")(ids).logits.allclose(merged(ids).logits, atol=1e-4)
    assert run.evaluate(rows=0).tuned["loss"] == pytest.approx(column("run", "eval_loss")[-1], rel=1e-5)
    shutil.copytree("run/final", "peft")
    for start in ("run", "peft"):
        later = api.check(tiny_recipe(model={"name": "base"}, adapter={"start_from": start}))
        assert later.trainable_parameters == manifest()["trainable_parameters"]


def test_an_adapter_that_never_learnt_to_stop_gets_the_row_as_a_start():
    base_with_stop()
    foreign_adapter(Path("base").absolute())
    sections = {"adapter": {"start_from": "theirs"}, "objective": {"type": "dpo"}, "training": ONE_STEP}
    trainer("train", tiny_recipe(model={"name": "base"}, **sections)).ok()

    assert manifest()["model"]["trained_stops"] == ["<|eot_id|>"]
    assert column("run", "loss") == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.slow
def test_an_adapter_for_the_text_only_class_starts_the_multimodal_one():
    base = miniature_folder("qwen3_5_moe")
    model = foreign_adapter(base, transformers.AutoModelForCausalLM.from_pretrained(base))
    trainer(
        "train", tiny_recipe("qwen3_5_moe", adapter={"start_from": "theirs"}, training=ONE_STEP | {"learning_rate": 0})
    ).ok()
    ids = torch.arange(30, 70)[None]
    assert plainly_loaded(base, "run/final")(ids).logits.allclose(model(ids).logits, atol=1e-5)
    assert not plainly_loaded(base)(ids).logits.allclose(model(ids).logits, atol=1e-3)
