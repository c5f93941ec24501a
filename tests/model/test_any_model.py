"""The commands on architectures that have no row in the table of families."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.architectures import miniature, real_config
from tests.support.learners import CPU, resized
from tests.support.oracle import assert_reloads_with_trained_loss, plain_model, reloaded
from tests.support.processes import trainer
from tests.support.runs import assert_same_training, column, manifest, tiny_recipe
from trainer.errors import UnfitError
from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.recipe.schema import Model

IDS = torch.arange(5, 45)[None]
slow = pytest.mark.slow


def recipe_for(folder, **sections):
    return tiny_recipe(model={"name": folder} | sections.pop("model", {}), training={"max_steps": 2}, **sections)


@pytest.mark.parametrize(
    "name",
    ["gpt-oss", *(pytest.param(name, marks=slow) for name in ("Llama 4, multimodal", "Nemotron-H", "Gemma 4 MoE"))],
)
def test_expert_lora_trains_evaluates_and_merges(name):
    trainer("train", recipe_for(miniature(name), adapter={"targets": ["attention", "experts"]})).ok()
    assert sum(column("run", "computed_tokens")) < sum(column("run", "tokens"))
    assert_reloads_with_trained_loss("run")

    figures = json.loads(trainer("eval", "run", "--json", "--rows", 2, "--max-new-tokens", 4).ok().out)
    assert [figures[side]["loss"] for side in ("base", "tuned")] == pytest.approx(column("run", "eval_loss"), rel=1e-5)
    trainer("export", "run", "--format", "merged", "--output", "merged").ok()
    torch.testing.assert_close(plain_model("merged")(IDS).logits, reloaded("run")(IDS).logits, atol=2e-4, rtol=0)


@slow
@pytest.mark.parametrize(("name", "strategy"), [("gpt-oss", "zero3"), ("Granite hybrid", "zero3"), ("Llama 4", "fsdp")])
def test_sharding_changes_no_loss(name, strategy):
    recipe = recipe_for(miniature(name), adapter={"targets": ["attention", "experts"]})
    trainer("train", recipe, "output.dir=alone").ok()
    trainer("train", recipe, f"execution.strategy={strategy}", ranks=2).ok()
    assert_same_training("run", "alone")


def test_smoke_trains_a_miniature_of_the_models_own_config_without_its_weights():
    real_config("Qwen3").save_pretrained("model")
    find_model(Model(name="miniature:llama")).tokenizer().save_pretrained("model")
    said = trainer("train", recipe_for("model"), "--smoke", "output.dir=run", "training.max_steps=1").ok().err

    assert "Qwen3ForCausalLM" in said and manifest()["parameters"] < 1e6 and manifest()["status"] == "finished"


def test_check_says_when_rotary_scaling_keeps_examples_apart():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    folder = resized("llama", "model", max_position_embeddings=20, rope_parameters=rope)
    assert "One example a forward pass: past 20 tokens" in trainer("check", recipe_for(folder)).ok().err


def store_quantized(name, method, encode):
    """A copy of a miniature in which `encode` has replaced tensors. Returns the values that those stand for."""
    shutil.copytree(miniature(name), "model")
    tensors, values = {}, {}
    for key, tensor in load_file("model/model.safetensors").items():
        stored, values[key] = encode(key, tensor) or ({key: tensor}, tensor)
        tensors |= stored
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    return values


def mxfp4(key, tensor):
    """Two 4-bit codes in a byte, the low one first, and a power of two for each 32 along the input."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = tensor.shape
    codes, powers = (
        torch.randint(16, (experts, outputs, inputs // 32, 32)),
        torch.randint(-6, -3, (experts, outputs, inputs // 32)),
    )
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** powers[..., None]
    stored = {f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{key}_scales": (powers + 127).byte()}
    return stored, values.flatten(2).mT


def fp8(key, tensor):
    if not key.endswith("_proj.weight"):
        return None
    scales = 0.01 + 0.01 * torch.rand(tensor.shape[0] // 32, tensor.shape[1] // 32)
    spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
    codes = (tensor / spread).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale_inv": scales}, codes.float() * spread


@pytest.mark.parametrize(
    ("name", "method", "encode"),
    [
        ("gpt-oss", {"quant_method": "mxfp4"}, mxfp4),
        ("Qwen3", {"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8),
    ],
    ids=["mxfp4", "fp8"],
)
def test_a_base_in_mxfp4_or_fp8_is_dequantized(name, method, encode):
    values = store_quantized(name, method, encode)
    source = find_model(Model(name="model"))
    model = load.load_model(source, torch.float32, device=CPU)

    torch.testing.assert_close(model.state_dict(), values)
    assert not hasattr(model.config, "quantization_config")
    with pytest.raises(UnfitError, match=r"model\.quantization=none"):
        load.require_quantizable(source)


@slow
def test_a_base_in_mxfp4_trains_and_says_how_to_merge():
    store_quantized("gpt-oss", {"quant_method": "mxfp4"}, mxfp4)
    trainer("train", recipe_for("model")).ok()
    refused = trainer("export", "run", "--format", "merged", "--output", "merged")
    assert refused.code == 2 and "merge_and_unload" in refused.err and not Path("merged").exists()


def test_a_base_in_4_bits_is_refused_with_its_original():
    store_quantized("Qwen3", {"quant_method": "bitsandbytes", "load_in_4bit": True}, lambda *_: None)
    with pytest.raises(UnfitError, match=r"may be \S*qwen, with model.quantization=nf4"):
        find_model(Model(name=str(Path("model").rename("qwen-bnb-4bit")))).config()
