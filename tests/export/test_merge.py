import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trainer as api
from tests.support.finished import base_of, copy_of, plain_run, plainly_loaded, taught_run
from tests.support.processes import trainer
from tests.support.runs import column, tiny_recipe
from trainer.evaluation.held_out import find_held_out
from trainer.export.verify import verify_merged
from trainer.inference.result import Result
from trainer.model.miniature.build import miniature_folder

IDS = torch.arange(30, 70)[None]
UNLOADED = "mtp.layers.0.eh_proj.weight"


def tensors(folder):
    return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}


def sharded_base(family, dtype=torch.float32, **saving):
    """The miniature in several shards, with a tensor that its class never loads."""
    shutil.copytree(miniature_folder(family), "base", ignore=shutil.ignore_patterns("*.safetensors"))
    plainly_loaded(miniature_folder(family)).to(dtype).save_pretrained("base", max_shard_size="200KB", **saving)
    index = json.loads(Path("base/model.safetensors.index.json").read_text())
    shard = index["weight_map"][UNLOADED] = max(index["weight_map"].values())
    save_file(load_file(f"base/{shard}") | {UNLOADED: torch.randn(4, 4)}, f"base/{shard}", {"format": "pt"})
    Path("base/model.safetensors.index.json").write_text(json.dumps(index))


def train_and_merge(*options, model=None, **adapter):
    training = {"max_steps": 2, "learning_rate": 1e-2}
    trainer("train", tiny_recipe(model={"name": "base"} | (model or {}), adapter=adapter, training=training)).ok()
    trainer("export", "run", "--format", "merged", "--output", "merged", *options).ok()


def assert_gives_the_runs_logits(tolerance=2e-5):
    is_adapter = Path("run/final/adapter_config.json").exists()
    wanted = (plainly_loaded("base", "run/final") if is_adapter else plainly_loaded("run/final"))(IDS).logits
    assert (plainly_loaded("merged")(IDS).logits - wanted).abs().max() < tolerance
    assert (plainly_loaded("base")(IDS).logits - wanted).abs().max() > 0.05


EXPERTS = {"targets": ["attention", "mlp", "experts"]}


@pytest.mark.parametrize(
    ("family", "adapter", "model", "saving"),
    [
        pytest.param("llama", {"type": "dora", "train_modules": ["embed_tokens"]}, {}, {}, id="dora-embeddings"),
        pytest.param("glm4_moe_lite", EXPERTS, {}, {}, id="experts-apart"),
        pytest.param("qwen3_5_moe", EXPERTS, {}, {"save_original_format": False}, id="experts-fused-vision"),
        pytest.param("glm4_moe_lite", {"type": "none"}, {}, {"save_original_format": False}, id="full"),
    ],
)
def test_the_merged_model_gives_the_runs_logits_under_the_bases_names(family, adapter, model, saving):
    sharded_base(family, **saving)
    train_and_merge(model=model, **adapter)
    assert_gives_the_runs_logits()
    base, merged = tensors("base"), tensors("merged")
    index = [json.loads(Path(folder, "model.safetensors.index.json").read_text()) for folder in ("base", "merged")]
    assert index[0]["weight_map"] == index[1]["weight_map"] and base.keys() == merged.keys()
    for key in [UNLOADED, *(key for key in base if "visual" in key)]:
        assert torch.equal(base[key], merged[key])

    # Evaluation loads the run in its own way, and must find the losses of training.
    figures = json.loads(trainer("eval", "run", "--json", "--rows", 0).ok().out)
    assert [figures[side]["loss"] for side in ("base", "tuned")] == pytest.approx(column("run", "eval_loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "adapter", "quantization"),
    [
        ("glm4_moe_lite", EXPERTS, "nf4"),
        ("llama", {"type": "dora", "targets": ["attention"]}, "int8"),
        pytest.param("glm4_moe_lite", {"targets": ["attention"]}, "int8", marks=pytest.mark.slow),
        pytest.param("llama", {"type": "dora"}, "nf4", marks=pytest.mark.slow),
    ],
)
def test_a_quantized_run_is_merged_into_the_values_that_it_was_trained_on(family, adapter, quantization):
    sharded_base(family)
    train_and_merge(model={"quantization": quantization}, **adapter)
    trained = column("run", "eval_loss")
    assert held_out_loss("merged") == pytest.approx(trained[-1], rel=2e-6)
    figures = api.open_run("run").evaluate(rows=0)
    assert [figures.base["loss"], figures.tuned["loss"]] == pytest.approx(trained, rel=1e-5)

    api.open_run("run").export("merged", "original", {"model.quantization": "none"})
    assert held_out_loss("original") != pytest.approx(trained[-1], rel=2e-6)
    if quantization == "nf4":  # 8 bits move a miniature by less than the check's tolerance
        with pytest.raises(api.TrainerError, match="is not the run's"):
            verify_merged(Result(Path("run")), Path("original"), rounded=False)


def held_out_loss(folder):
    """By transformers alone, on the run's held-out tokens."""
    model, split = plainly_loaded(folder), find_held_out(Result(Path("run")), None).split
    losses = []
    for sequence in (sequence for position in range(len(split)) for sequence in split[position]):
        ids, trained = torch.tensor(sequence.ids.tolist()), torch.tensor(sequence.trained.tolist())
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[trained[1:]])
    return float(torch.cat(losses).mean())


@pytest.mark.slow
def test_the_card_of_an_nf4_adapter_loads_the_base_as_it_was_trained():
    sharded_base("llama")
    train_and_merge(model={"quantization": "nf4"})
    names = {"PATH": "run/final"}
    exec(Path("run/final/README.md").read_text().split("```python\n")[1].split("```")[0], names)
    for module in names["model"].modules():
        module.support_avx512bf16_for_cpu = False  # which would compute in bf16
    with torch.no_grad():
        assert (names["model"](IDS).logits - plainly_loaded("merged")(IDS).logits).abs().max() < 1e-4


def test_a_trained_head_is_untied_from_the_embeddings():
    sharded_base("gemma3")
    train_and_merge(train_modules=["lm_head"])
    assert_gives_the_runs_logits()
    assert len(tensors("merged").keys() - tensors("base").keys()) == 1


def test_a_bf16_base_is_widened_after_a_run_in_fp32_unless_asked():
    sharded_base("llama", torch.bfloat16)
    train_and_merge()
    assert_gives_the_runs_logits()
    assert transformers.AutoModelForCausalLM.from_pretrained("merged").dtype == torch.float32
    shutil.rmtree("merged")
    trainer("export", "run", "--format", "merged", "--output", "merged", "--dtype", "base").ok()
    assert_gives_the_runs_logits(tolerance=0.01)
    assert {value.dtype for key, value in tensors("merged").items() if key != UNLOADED} == {torch.bfloat16}


def test_a_pickled_model_with_transposed_weights_is_merged():
    shutil.copytree(miniature_folder("llama"), "base", ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    config = transformers.GPT2Config(vocab_size=1024, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1)
    config.save_pretrained("base")
    torch.save(transformers.GPT2Model(config).state_dict(), "base/pytorch_model.bin")
    train_and_merge(type="dora", targets=["all-linear"])
    assert_gives_the_runs_logits()


def test_the_merged_model_answers_in_a_plain_pipeline_and_stops():
    trainer("export", taught_run(), "--format", "merged", "--output", "deep/merged").ok()
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("deep/merged"), plainly_loaded("deep/merged")
    asked = [{"role": "user", "content": "tea"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]).endswith("assistant\nrice<|im_end|>")
    card = Path("deep/merged/README.md").read_text()
    assert "library_name: transformers" in card and "PeftModel" not in card
    assert not Path("deep/merged/adapter_config.json").exists()


def test_nothing_is_overwritten_and_a_failure_leaves_nothing():
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    refused = trainer("export", plain_run(), "--format", "merged", "--output", "taken")
    assert refused.code == 2 and "exists already" in refused.err and Path("taken/notes.txt").read_text() == "mine"

    path = copy_of(plain_run()) / "final" / "adapter_model.safetensors"
    save_file({key: value * torch.nan for key, value in load_file(path).items()}, path)
    failed = trainer("export", "run", "--format", "merged", "--output", "merged")
    assert failed.code == 1 and "is not finite" in failed.err
    assert sorted(path.name for path in Path().iterdir()) == ["run", "taken"]


def test_a_base_that_has_moved_is_named_again():
    from tests.support.finished import edit_json

    run = copy_of(plain_run())
    shutil.copytree(base_of(run), "base")
    edit_json(run / "manifest.json", lambda manifest: manifest["recipe"]["model"].update(name="/gone/base"))
    lost = trainer("export", run, "--format", "merged", "--output", "merged")
    assert lost.code == 2 and "add model.name=FOLDER" in lost.err
    trainer("export", run, "--format", "merged", "--output", "merged", "model.name=base").ok()
    assert_gives_the_runs_logits()


@pytest.mark.slow
def test_merging_holds_about_one_shard_in_memory(record_property):
    from tests.support.finished import noting_peak_memory

    shutil.copytree(miniature_folder("llama"), "base", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    config = transformers.AutoConfig.from_pretrained("base", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base", max_shard_size="200MB")
    shards = [path.stat().st_size for path in Path("base").glob("*.safetensors")]
    trainer("train", tiny_recipe(model={"name": "base"}, data={"eval": None}, training={"max_steps": 1})).ok()
    words = ("export", "run", "--format", "merged", "--output", "merged", "--no-check")
    trainer(*words, target=noting_peak_memory).ok()
    grown = int(Path("grown").read_text())
    record_property("mib", {"model": sum(shards) >> 20, "shard": max(shards) >> 20, "grown": grown >> 20})
    assert len(shards) >= 6 and grown < 2 * max(shards)
