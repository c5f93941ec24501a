"""The built-in recipes on their real architectures, on the meta device."""

import shutil
from pathlib import Path

import pytest
import torch

from trainer.errors import UnfitError
from trainer.families import KNOWN_MODELS
from trainer.model.loading import load
from trainer.model.loading.source import find_architecture, find_model
from trainer.plan.gpus import parse_gpus
from trainer.recipe.load import load_recipe
from trainer.recipe.schema import Model
from trainer.workflows.preflight.check import inspect_model

CONFIGS = {
    "zai-org/GLM-4.7-Flash": "glm-4.7-flash",
    "Tesslate/Synthia-S1-27b": "gemma-3-27b",
    "meta-llama/Meta-Llama-3-8B": "llama-3-8b",
    "ornith-ai/Ornith-1.0-35B": "qwen3.5-35b-a3b",
    "mistralai/Mistral-7B-v0.1": "mistral-7b-v0.1",
}


def published(shared, name):
    Path("model").mkdir()
    shutil.copyfile(shared / "model-configs" / f"{CONFIGS[name]}.json", "model/config.json")
    return find_model(Model(name="model"))


def widths(*shapes):
    return sum(map(sum, shapes))


def gated(hidden, inner):
    return 3 * (hidden + inner)


GLM_ATTENTION = widths((2048, 768), (768, 20 * 256), (2048, 512 + 64), (512, 20 * (192 + 256)), (20 * 256, 2048))
GLM = 64 * (47 * GLM_ATTENTION + gated(2048, 10240) + 46 * gated(2048, 1536))
GEMMA_ATTENTION = widths((5376, 4096), (5376, 2048), (5376, 2048), (4096, 5376))
LLAMA_ATTENTION = widths((4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096))
QWEN_FULL = widths((2048, 2 * 4096), (2048, 512), (2048, 512), (4096, 2048))
QWEN_LINEAR = widths((2048, 8192), (2048, 4096), (2048, 32), (2048, 32), (4096, 2048))


@pytest.mark.parametrize(
    ("words", "trainable", "named"),
    [
        (["zen-coder-flash"], GLM, ["kv_a_proj_with_mqa ×47", "mlp.down_proj ×1,", "shared_experts.up_proj ×46"]),
        (
            ["zen-coder-flash-qlora", "adapter.targets=[attention, mlp, experts]"],
            GLM + 64 * 46 * 64 * widths((2048, 2 * 1536), (1536, 2048)),
            ["mlp.experts ×46"],
        ),
        (["synthia-tool-calling"], 64 * 62 * (GEMMA_ATTENTION + gated(5376, 21504)), ["self_attn.q_proj ×62"]),
        (
            ["llama3-orpo"],
            16 * 32 * (LLAMA_ATTENTION + gated(4096, 14336)) + 2 * 128256 * 4096,
            ["trained whole: model.embed_tokens ×1, lm_head ×1"],
        ),
        (
            ["ornith-35b-lora"],
            16 * (10 * QWEN_FULL + 30 * QWEN_LINEAR + 40 * gated(2048, 512)),
            ["linear_attn.in_proj_qkv ×30", "self_attn.q_proj ×10", "shared_expert.down_proj ×40"],
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and "×" not in value[0] else "",
)
def test_a_recipe_adapts_the_modules_that_it_should(shared, capsys, words, trainable, named):
    recipe = load_recipe(words[0], words[1:])
    sizes = inspect_model(recipe, published(shared, recipe.model.name), parse_gpus("H200")[0])

    said = capsys.readouterr().err
    assert sizes.trainable == trainable and all(part in said for part in named), said


@pytest.mark.parametrize("name", CONFIGS)
def test_the_sizes_that_ship_build_the_published_architecture(shared, name):
    def shapes(source):
        model = load.empty_model(source.config(), torch.bfloat16)
        assert model.num_parameters() == KNOWN_MODELS[name].parameters
        text = model.config.get_text_config()
        attention = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
        return type(model), attention, {key: tensor.shape for key, tensor in model.state_dict().items()}

    assert f"{KNOWN_MODELS[name].parameters:,}" in (shared / "model-configs/SOURCES.md").read_text()
    assert shapes(find_architecture(Model(name=name))) == shapes(published(shared, name))


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("adapter.targets=[q_a_proj, k_proj]", '"k_proj" matches nothing in this glm4_moe_lite'),
        ("adapter.targets=embed_tokens", "adapter.train_modules"),
        ("adapter.train_modules=lm_haed", 'Did you mean "lm_head"'),
    ],
)
def test_a_name_that_matches_nothing_is_an_error(override, reason):
    recipe = load_recipe("zen-coder-flash", ["model.name=miniature:glm4_moe_lite", override])
    with pytest.raises(UnfitError, match=reason):
        inspect_model(recipe, find_model(recipe.model), parse_gpus("H200")[0])
