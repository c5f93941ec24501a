"""rsLoRA, regular expressions, chosen layers, the 8-bit base and special tokens, against plain PEFT."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import trainer as api
from tests.support.finished import base_of, plainly_loaded
from tests.support.learners import assert_same_gradients, gradients_of, learner_for, random_forest, step_of, twin_of
from tests.support.oracle import assert_reloads_with_trained_loss, corpus_of, sft_loss
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, column, manifest, tiny_recipe
from trainer.errors import UnfitError
from trainer.model import adapters
from trainer.model.loading import load
from trainer.model.loading.int8 import load_int8
from trainer.model.loading.source import find_model
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Adapter, Model


def assert_same_step(learner):
    examples, twin = random_forest(0, longest=20), twin_of(learner)
    loss, _, gradients = step_of(learner, examples)
    wanted = sft_loss(twin, [tokens for (tokens,) in examples])
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_same_gradients(gradients, gradients_of(twin, wanted))


def trained(family="llama", **adapter):
    model = load.empty_model(find_model(Model(name=f"miniature:{family}")).config(), torch.float32)
    with torch.device("meta"):
        adapters.adapt(model, Adapter(**adapter), 0)
    names = (name.removeprefix("base_model.model.") for name in adapters.trained_parameters(model))
    return {name.partition(".lora_")[0].removesuffix(".weight").removeprefix("model.") for name in names}


def test_rslora_on_one_layers_attention_and_experts_is_pefts():
    learner = learner_for("miniature:glm4_moe_lite", rslora=True, targets=["attention", "experts"], layers=[-1])
    assert learner.peft_config.use_rslora
    assert len({name.split(".")[4] for name in learner.trainable_parameters()}) == 1
    assert_same_step(learner)


def test_expressions_and_layers_choose_what_is_trained():
    assert trained(targets=[r"re:.*\.1\.self_attn\.(q|v)_proj"]) == {f"layers.1.self_attn.{x}_proj" for x in "qv"}
    assert trained(targets=["up_proj"], layers=[0], train_modules=["re:lm_.*"]) == {"layers.0.mlp.up_proj", "lm_head"}
    assert trained(type="none", layers=[0], train_only=["mlp"], train_modules=["lm_head"]) == {
        "lm_head",
        *(f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")),
    }
    assert trained(type="none", train_only=[r"re:model\.norm\.weight"]) == {"norm"}
    assert trained(type="none", layers=[0]) == {name for name in trained(type="none") if name.startswith("layers.0.")}
    assert trained(type="none", train_modules=["lm_head"]) == trained(type="none")


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ({"targets": ["re:q_proj"]}, "must match a whole name, like model.layers"),
        ({"targets": ["re:.*(q_proj|head)"]}, "matches lm_head, which takes no LoRA"),
        ({"layers": [40]}, "there is no layer 40"),
        ({"layers": [0], "targets": [r"re:.*\.1\..*q_proj"]}, r"none of \[0\] has anything"),
        ({"type": "none", "layers": [0], "train_only": ["mlp", "lm_head"]}, '"lm_head" lies outside adapter.layers'),
        ({"type": "none", "train_only": ["mpl"]}, "matches nothing"),
    ],
)
def test_what_names_nothing_that_can_be_trained_is_refused(adapter, message):
    with pytest.raises(UnfitError, match=message):
        trained(**adapter)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapter.targets=['re:(']", "is no regular expression"),
        ("adapter.train_only=mlp", "Set adapter.type=none"),
        ("training.min_learning_rate=1", "is above training.learning_rate"),
    ],
)
def test_keys_that_cannot_be_meant_are_refused(override, message):
    with pytest.raises(UnfitError, match=message):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("family", "adapter"), [("glm4_moe_lite", {"targets": ["attention", "experts"]}), ("llama", {"type": "dora"})]
)
def test_an_8_bit_base_computes_with_weights_rounded_row_by_row(family, adapter):
    learner = learner_for(f"miniature:{family}", int8=True, **adapter)
    held = sum(p.nbytes for name, p in learner.model.named_parameters() if ".layers." in name and not p.requires_grad)
    plain = plainly_loaded(learner.folder)
    assert held < 1.1 * sum(p.numel() for name, p in plain.named_parameters() if ".layers." in name)
    assert_same_step(learner)


def test_an_8_bit_base_takes_matrices_that_are_stored_inputs_first():
    config = transformers.GPT2Config(vocab_size=1024, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1)
    (plain := transformers.GPT2LMHeadModel(config).eval()).save_pretrained("gpt2")
    model = load_int8(find_model(Model(name="gpt2")), torch.float32, Adapter(), torch.device("cpu"))
    assert adapters.adapt(model, Adapter(), 0).fan_in_fan_out
    for weight in (weight.data for weight in plain.transformer.h.parameters() if weight.dim() == 2):
        step = weight.abs().amax(0) / 127
        weight.copy_((weight / step).round() * step)
    inputs = torch.randn(1, 5, 32, requires_grad=True)
    ours, theirs = (side(inputs_embeds=inputs).logits.square().sum() for side in (model.eval(), plain))
    torch.testing.assert_close(*([value, *torch.autograd.grad(value, inputs)] for value in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["model.quantization=int8", "training.optimizer=adamw_8bit"],
        ["adapter.type=none", "adapter.layers=[-1]", "training.optimizer=muon"],
    ],
    ids=["int8", "layers"],
)
def test_they_train_and_generate_in_bf16_as_in_fp32(words):
    recipe = tiny_recipe(training={"max_steps": 2})
    for dtype in ("fp32", "bf16"):
        trainer("train", recipe, *words, f"model.dtype={dtype}", f"output.dir={dtype}").ok()
    assert_same_training("bf16", "fp32", tolerance=2e-2)
    assert len(api.open_run("bf16").predict([{"prompt": "the timer"}], max_new_tokens=2)) == 1


def test_special_tokens_end_plain_text_and_a_new_one_gets_a_row():
    special = {"eos": "<|eot_id|>", "bos": "<start>", "pad": "<pad>"}
    recipe = load_recipe(tiny_recipe(rows=[{"text": "the timer"}], model={"special_tokens": special}))
    recipe = recipe.changed("model", add_tokens=["<sql>"])
    source, (tokens,) = find_model(recipe.model), corpus_of(recipe).train[0]
    assert source.added_tokens == {"<start>": 1024, "<pad>": 1025, "<sql>": 1026}
    assert source.tokenizer().decode(tokens.ids) == "<start>the timer<|eot_id|>"
    other = recipe.changed("model", special_tokens={"eos": "<|end_of_text|>"}, add_tokens=[])
    assert not find_model(other.model).added_tokens
    assert find_model(other.model).tokenizer().decode(corpus_of(other).train[0][0].ids[-1]) == "<|end_of_text|>"


@pytest.mark.slow
def test_all_of_them_hold_through_merging_chat_and_a_second_run():
    model = {"special_tokens": {"eos": "<|done|>", "pad": "<|end_of_text|>"}}
    adapter = {"rslora": True, "layers": [-1], "targets": ["re:.*(q|up)_proj"]}
    trainer("train", tiny_recipe(model=model, adapter=adapter)).ok()
    last, run = column("run", "eval_loss")[-1], api.open_run("run")
    merged, held_out = run.export("merged", "merged"), corpus_of(load_recipe("run/recipe.yaml")).held_out
    loss = sft_loss(plainly_loaded(merged), [held_out[at][0] for at in range(len(held_out))])
    assert [loss.item(), run.evaluate(rows=0).tuned["loss"]] == pytest.approx([last, last], rel=1e-5)
    for folder in ("run/final", "merged"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.eos_token_id, tokenizer.pad_token) == (1024, "<|end_of_text|>")
        generation = json.loads(Path(folder, "generation_config.json").read_text())
        assert 1024 in generation["eos_token_id"] and generation["pad_token_id"] == tokenizer.pad_token_id
    assert transformers.AutoConfig.from_pretrained("merged").eos_token_id == 1024
    assert len(run.predict([{"prompt": "the timer"}], max_new_tokens=2)) == 1

    for start in ("run", run.export("adapter", "exported")):
        if start != "run":
            (start / "manifest.json").unlink()  # as anyone's PEFT folder
        second = tiny_recipe(adapter={"start_from": str(start)}, training={"max_steps": 1})
        trainer("train", second, "output.dir=second", "--restart").ok()
        assert column("second", "eval_loss")[0] == pytest.approx(last, rel=1e-5)
        assert manifest("second")["recipe"]["adapter"]["rslora"]
        assert manifest("second")["recipe"]["model"]["special_tokens"]["eos"] == "<|done|>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"adapter": {"type": "none", "layers": [-1], "train_modules": ["lm_head"]}}),
        ("qwen3_5_moe", {"model": {"quantization": "int8"}, "adapter": {"targets": ["attention", "experts"]}}),
    ],
)
def test_frozen_layers_and_8_bit_weights_train_alike_where_weights_are_sharded(family, sections):
    recipe = tiny_recipe(family, **sections)
    trainer("train", recipe).ok()
    assert_reloads_with_trained_loss("run")
    assert api.open_run("run").evaluate(rows=0).tuned["loss"] == pytest.approx(column("run", "eval_loss")[-1], rel=1e-5)
    for strategy in ("zero3", "fsdp"):
        words = [f"execution.strategy={strategy}", f"output.dir={strategy}", "execution.recompute=true"]
        trainer("train", recipe, *words, ranks=2).ok()
        assert_same_training(strategy, "run")
    before, after = plainly_loaded(base_of("run")), plainly_loaded(api.open_run("run").export("merged", "merged"))
    changed = {name for name, weight in after.named_parameters() if not weight.equal(before.get_parameter(name))}
    assert changed and not any("embed" in name for name in changed)
    if family == "llama":
        assert {name.split(".")[2] for name in changed - {"lm_head.weight"}} == {str(len(before.model.layers) - 1)}
