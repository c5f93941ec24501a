"""Start from adapters as people save them with PEFT. The oracle is PEFT's own model, with the adapter's tokenizer."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainer as api
from tests.model.test_start_and_tokens import TAGGED, answer_scores, foreign_adapter
from tests.support.finished import plainly_loaded
from tests.support.model_hub import stopping_at
from tests.support.processes import trainer
from tests.support.runs import column, tiny_recipe
from trainer.engine.checkpoint.start_from import _require_base, load_start, read_start
from trainer.errors import UnfitError
from trainer.model.assembly import assemble
from trainer.model.loading.source import ModelSource, find_model
from trainer.model.miniature.build import miniature_folder
from trainer.recipe.load import load_recipe
from trainer.workflows.preflight.start_from import with_start

BOTH = ["embed_tokens", "lm_head"]


def with_new_tokens(family, base_rows=None, rows=None, **settings):
    """Save `theirs`, an adapter with two new tokens, for the model in `base`. Return it and its tokenizer."""
    model = plainly_loaded(miniature_folder(family))
    tokenizer = transformers.AutoTokenizer.from_pretrained(miniature_folder(family))
    model.resize_token_embeddings(base_rows, mean_resizing=False)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    model = plainly_loaded("base")
    tokenizer.add_tokens(["<sql>", "</sql>"])
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = foreign_adapter("base", model, **settings)
    for name, parameter in model.named_parameters():  # as training would
        if "modules_to_save" in name or "trainable_tokens_delta" in name:
            parameter.add_(0.1 * torch.randn_like(parameter))
        elif "vision" in name and "lora_B" in name:
            parameter.zero_()
    model.save_pretrained("theirs", save_embedding_layers=rows is not None)
    tokenizer.save_pretrained("theirs")
    return model, tokenizer


def starting(**sections):
    return tiny_recipe(
        "llama", TAGGED[3:], TAGGED[:3], model={"name": "base"}, adapter={"start_from": "theirs"}, **sections
    )


@pytest.mark.parametrize(
    ("family", "base_rows", "rows", "settings", "whole"),
    [
        pytest.param("llama", 1088, None, {"modules_to_save": BOTH}, True, id="spare rows, trained whole"),
        pytest.param("llama", 1088, None, {}, False, id="spare rows, not stored"),
        pytest.param("llama", None, 1026, {"modules_to_save": BOTH}, True, id="grown, trained whole"),
        pytest.param("llama", None, 1026, {}, False, id="grown, frozen"),
        pytest.param("llama", None, 1088, {}, True, id="grown with padding"),
        pytest.param("llama", 1088, 1026, {}, False, id="shrunk"),
        pytest.param("llama", 1088, None, {"trainable_token_indices": [1025, 1024]}, False, id="rows trained"),
        pytest.param("gemma3", None, 1026, {}, False, id="tied, frozen"),
        pytest.param("gemma3", None, 1026, {"modules_to_save": ["lm_head"]}, True, id="tied, head trained"),
    ],
)
def test_an_adapter_with_its_own_tokens_gives_pefts_logits(family, base_rows, rows, settings, whole):
    theirs, tokenizer = with_new_tokens(family, base_rows, rows, **settings)
    recipe, tensors = with_start(load_recipe(starting()))
    source = find_model(recipe.model)
    ours, _ = assemble(source, recipe, torch.float32, torch.device("cpu"))
    load_start(ours, load_file(tensors))
    text = "the <sql> timer</sql>"
    assert source.tokenizer().encode(text) == tokenizer.encode(text)
    ids = torch.tensor([tokenizer.encode(text)])
    assert ours.eval()(ids).logits.allclose(theirs(ids).logits, atol=1e-5)
    assert len(recipe.adapter.train_modules) == (2 if whole else 0)


def test_template_tokens_and_ranks_hold_from_the_first_loss_through_a_resume_to_the_merged_model():
    patterns = {"rank_pattern": {"o_proj": 8, r"layers\.0\..*q_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    model, tokenizer = with_new_tokens("llama", 1088, 1026, use_rslora=True, **patterns)
    tokenizer.chat_template = "Rules: be brief.\n" + tokenizer.chat_template
    tokenizer.save_pretrained("theirs")
    scores = torch.cat([answer_scores(model, tokenizer, row["messages"]) for row in TAGGED[:3]])
    recipe = starting(training={"max_steps": 2})
    assert trainer(1, "train", recipe, target=stopping_at).code == 143
    shutil.rmtree("theirs")
    trainer("train", recipe).ok()
    assert column("run", "eval_loss")[0] == pytest.approx(-scores.mean().item(), rel=1e-5)

    merged = plainly_loaded(api.open_run("run").export("merged", "merged"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    scores = torch.cat([answer_scores(merged, tokenizer, row["messages"]) for row in TAGGED[:3]])
    assert column("run", "eval_loss")[-1] == pytest.approx(-scores.mean().item(), rel=1e-5)
    assert api.open_run("run").evaluate(rows=0).tuned["loss"] == pytest.approx(-scores.mean().item(), rel=1e-5)
    again = read_start(load_recipe(recipe, ["adapter.start_from=run"]), None).recipe
    assert (again.model.add_tokens, again.model.embedding_rows) == (["<sql>", "</sql>"], 1026)
    assert again.data.chat_template.startswith("Rules:")


def test_tokens_that_cannot_be_told_are_refused_with_advice_that_works():
    with_new_tokens("llama", None, 1026)
    transformers.AutoTokenizer.from_pretrained(miniature_folder("gemma3")).save_pretrained("theirs")
    with pytest.raises(UnfitError, match=r"differs from that of .* in more than added tokens"):
        with_start(load_recipe(starting()))
    for path in [*Path("theirs").glob("token*"), *Path("theirs").glob("chat_template*")]:
        path.unlink()
    with pytest.raises(UnfitError, match=r"1,026 rows.*\n.*list them in model\.add_tokens"):
        with_start(load_recipe(starting()))
    assert with_start(load_recipe(starting(), ["model.add_tokens=[<sql>, </sql>]"]))[0].adapter.train_modules == []


def test_a_quantized_copy_of_the_base_stands_for_its_original():
    source = ModelSource(name="meta-llama/Llama-3.1-8B", folder=Path(), commit="abc")
    for copy in ("Meta-Llama-3.1-8B-bnb-4bit", "llama-3.1-8b-unsloth-bnb-4bit", "Llama-3.1-8B"):
        _require_base("theirs", source, f"unsloth/{copy}", None, None)
    with pytest.raises(UnfitError, match=r"Set model\.name=unsloth/Llama-3\.1-8B-Instruct\.$"):
        _require_base("theirs", source, "unsloth/Llama-3.1-8B-Instruct-bnb-4bit", None, None)


def test_a_student_that_is_padded_larger_is_compared_on_the_teachers_rows():
    with_new_tokens("llama", 2048)
    teacher = miniature_folder("llama")
    student = plainly_loaded("base")
    with torch.no_grad():
        student.lm_head.weight.mul_(3)
    student.save_pretrained("base")
    objective = {"type": "distill", "teacher": str(teacher), "beta": 0, "on_policy": False}
    recipe = tiny_recipe("llama", TAGGED[3:], TAGGED[:1], model={"name": "base"}, objective=objective)
    trainer("train", recipe, "training.max_steps=1").ok()
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(teacher), TAGGED[0]["messages"]
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + tokenizer.encode(messages[-1]["content"], add_special_tokens=False)])
    own, taught = (
        m(ids).logits[0, len(prompt) - 1 :, :1024].log_softmax(-1) for m in (student, plainly_loaded(teacher))
    )
    assert column("run", "eval_loss")[0] == pytest.approx((taught.exp() * (taught - own)).sum(-1).mean().item(), 1e-4)
    sampling = ["objective.on_policy=true", "objective.max_new_tokens=4", "objective.temperature=5"]
    trainer("train", recipe, "training.max_steps=1", *sampling, "output.dir=sampled").ok()  # half its draws are padding
