"""The architectures that people train, at their real sizes, and miniatures of them with a tokenizer."""

import copy
import os
from functools import cache

import torch
from transformers import AutoConfig

from trainer.model.loading import load
from trainer.model.loading.source import find_model
from trainer.model.miniature.build import miniature_config, miniature_folder
from trainer.model.probe import enliven
from trainer.recipe.schema import Model
from trainer.storage.files import cache_folder

_FACTORS = {"short_factor": [1.0 + at / 50 for at in range(48)], "long_factor": [2.0 + at for at in range(48)]}
_LONGROPE = {"max_position_embeddings": 131072, "rope_parameters": {"rope_type": "longrope", **_FACTORS}}
_GRANITE = {
    "logits_scaling": 8.0,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
}
_GEMMA4 = {"final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision"}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_WIDE_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}

# By the name in docs/reference/models.md: the model type, and the settings that are not its config's defaults.
ARCHITECTURES = {
    "Llama 2 and 3, SmolLM2": ("llama", {"num_key_value_heads": 8}),
    "Llama 4": ("llama4_text", {"interleave_moe_layer_step": 2}),
    "Llama 4, multimodal": ("llama4", {}),
    "Mistral": ("mistral", {}),
    "Mixtral": ("mixtral", {}),
    "Ministral 3": ("ministral3", {}),
    "Ministral 3, multimodal": ("mistral3", {"text_config": {"model_type": "ministral3"}}),
    "Qwen2 and 2.5": ("qwen2", {"use_sliding_window": True, "max_window_layers": 2, "num_key_value_heads": 4}),
    "Qwen2 MoE": ("qwen2_moe", {"use_sliding_window": True}),
    "Qwen3": ("qwen3", {"num_key_value_heads": 8}),
    "Qwen3 MoE": ("qwen3_moe", {}),
    "Qwen3-Next": ("qwen3_next", {}),
    "Qwen3.5": ("qwen3_5_text", {}),
    "Qwen3.5, multimodal": ("qwen3_5", {}),
    "Qwen3.5 MoE, multimodal": ("qwen3_5_moe", {}),
    "Gemma 2": ("gemma2", {}),
    "Gemma 3": ("gemma3_text", {"final_logit_softcapping": 30.0}),
    "Gemma 3, multimodal": ("gemma3", {}),
    "Gemma 4 MoE": ("gemma4_text", _GEMMA4 | _GEMMA4_MOE | _WIDE_KEYS),
    "Gemma 4, multimodal": ("gemma4", {"text_config": _GEMMA4 | {"num_kv_shared_layers": 18}, "vision_config": {}}),
    "gpt-oss": ("gpt_oss", {}),
    "Phi-3 and 4": ("phi3", {"sliding_window": 2047}),
    "Phi-3.5 and 4-mini": ("phi3", _LONGROPE),
    "DeepSeek-V3": ("deepseek_v3", {}),
    "GLM-4 MoE": ("glm4_moe", {"head_dim": 128, "use_qk_norm": True}),
    "GLM-4.7-Flash": ("glm4_moe_lite", {}),
    "OLMo 3": ("olmo3", {}),
    "SmolLM3": ("smollm3", {}),
    "Granite": ("granite", _GRANITE),
    "Granite hybrid": ("granitemoehybrid", _GRANITE | {"layer_types": ["mamba", "attention", "mamba", "mamba"] * 8}),
    "Cohere 2": ("cohere2", {}),
    "LFM2": ("lfm2", {"full_attn_idxs": [2, 5, 8]}),
    "Nemotron-H": ("nemotron_h", {}),
    "GPT-2": ("gpt2", {}),
}


def real_config(name):
    model_type, settings = ARCHITECTURES[name]
    return AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def save_miniature(config, folder):
    torch.manual_seed(0)
    enliven(load.auto_class(config).from_config(config)).save_pretrained(folder)
    find_model(Model(name=str(miniature_folder("llama")))).tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def miniature(name):
    """Its folder. The weights are large and the windows short, so that every part matters."""
    folder = cache_folder() / f"architecture-{os.getpid()}-{list(ARCHITECTURES).index(name)}"
    return save_miniature(miniature_config(real_config(name), vocabulary=1024), folder)
