"""Shrink any model's config by rule, keeping every kind of layer and making every threshold easy to reach."""

import re
from typing import Any

_HIDDEN, _HEADS, _HEAD_SIZE, _FEWEST_LAYERS = 64, 4, 32, 4
_LAYER_COUNT = re.compile(r"^(num_hidden_layers|n_layers?|num_layers|depth|decoder_layers)$")
# The first pattern that a whole number's key matches gives the most that it may be.
_LIMITS = [
    (r"token|_ids?$|^max_(position|seq|target)|^n_(positions|ctx)$|patch|image|theta", None),
    (r"^(hidden_size|n_embd|d_model|embed_dim|embedding_size|word_embed_proj_dim)$", _HIDDEN),
    (r"(key_value|kv|key)_heads$|^n_groups?$|_n_groups$|per_tok$|^top_k_experts$|^moe_(k|top_?k)$", 2),
    (r"heads$|^n_head$|experts$", _HEADS),
    (r"^topk_group$", 1),
    (r"layers$|depth", None),
    (r"rope_head_dim$|rotary_dim$", 8),
    (r"nope_head_dim$", 24),
    (r"head_dim$|d_head$|d_state$|state_size$", _HEAD_SIZE),
    (r"window", 7),
    (r"^attention_chunk_size$", 11),
    (r"chunk|floor|original_max|top_?k|block_size", 8),
    (r"size|dim|rank|width|inner|multiple_of", 64),
]


def shrunk(config: Any, vocabulary: int | None = None, all_layers: bool = False) -> Any:
    """Return a config of the same class, with `vocabulary` tokens if that is given."""
    values = config.to_dict()
    text_key = next((key for key, part in vars(config).items() if part is config.get_text_config()), None)
    for key in config.sub_configs:
        if key != text_key and isinstance(values.get(key), dict):  # a tower, which text does not pass through
            values[key] = {name: 1 if _LAYER_COUNT.match(name) else part for name, part in values[key].items()}
    text = values[text_key] if text_key else values
    if not all_layers:
        _keep_first_layers(text, config.get_text_config().num_hidden_layers)
    values = _narrowed(values, keeps_lengths=rope_threshold(config) is not None)
    text = values[text_key] if text_key else values
    _make_consistent(text, config.get_text_config().to_dict())
    for key, value in text.items() if vocabulary else ():
        if key.startswith("vocab_size") and value:
            text[key] = vocabulary
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            text[key] = 0
    values.pop("quantization_config", None)
    return type(config).from_dict(values)


def _rope_settings(parameters: Any) -> list[dict[str, Any]]:
    """Return the one set of rotary settings, or that of each kind of layer."""
    parameters = parameters or {}
    return [part for part in parameters.values() if isinstance(part, dict)] or [parameters]


def rope_threshold(config: Any) -> int | None:
    """Return the length past which rotary frequencies depend on the longest position in a forward pass, if they do."""
    text = config.get_text_config()
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else text.max_position_embeddings
        for rope in _rope_settings(getattr(text, "rope_parameters", None))
        if re.search("dynamic|longrope", rope.get("rope_type", ""))
    ]
    return min(lengths, default=None)


def _keep_first_layers(text: dict[str, Any], layers: int) -> None:
    """Keep the fewest layers that include every kind."""
    by_layer = [
        key
        for key, value in text.items()
        if isinstance(value, list) and len(value) == layers and re.search("layer|size|pattern", key)
    ]
    numbered = [key for key in ("moe_layers", "mlp_only_layers", "full_attn_idxs") if text.get(key)]
    by_layer = [key for key in by_layer if key not in numbered]
    kinds = [[text[key][at] for key in by_layer] + [at in text[key] for key in numbered] for at in range(layers)]
    count = max(_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds))
    if text.get("num_kv_shared_layers"):  # the last ones, which read the keys of an earlier layer of their kind
        if 2 * count > layers:
            return
        text["num_kv_shared_layers"], count = count, 2 * count
    for key, value in text.items():
        if key in by_layer:
            text[key] = value[:count]
        elif key in numbered:
            text[key] = [at for at in value if at < count]
        elif key == "per_layer_config" and value:
            text[key] = {at: part for at, part in value.items() if int(at) < count}
        elif _LAYER_COUNT.match(key) and value:
            text[key] = min(value, count)


def _narrowed(values: dict[str, Any], keeps_lengths: bool) -> dict[str, Any]:
    def narrow(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _narrowed(value, keeps_lengths)
        if isinstance(value, list) and key.endswith("_size"):
            return [narrow(key, item) for item in value]
        if "softcap" in key and value:
            return 1.5
        if type(value) is not int or key.startswith("vocab_size") or (keeps_lengths and "original_max" in key):
            return value
        # A large number of unknown meaning may be a threshold.
        most = next((most for pattern, most in _LIMITS if re.search(pattern, key)), 8 if value > 128 else None)
        return value if most is None else min(value, most)

    return {key: narrow(str(key), value) for key, value in values.items()}


def _make_consistent(text: dict[str, Any], real: dict[str, Any]) -> None:
    """Restore the relations between sizes that configs check or assume."""
    if "num_key_value_heads" in real and real["num_key_value_heads"] == real.get("num_attention_heads"):
        text["num_key_value_heads"] = text["num_attention_heads"]
    if "qk_rope_head_dim" in text:
        text["head_dim"] = text["qk_rope_head_dim"]
        text.pop("qk_head_dim", None)
    if "mamba_d_head" in text:
        text |= {"mamba_d_ssm": None} if "mamba_d_ssm" in text else {}
        text["mamba_d_head"] = text.get("mamba_expand", 2) * text["hidden_size"] // text["mamba_n_heads"]
    for rope in _rope_settings(text.get("rope_parameters")):
        if rope.keys() & {"mrope_section", "short_factor"}:
            size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
            pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
            rope |= {key: rope[key][:pairs] for key in ("short_factor", "long_factor") if key in rope}
            if "mrope_section" in rope:
                rope["mrope_section"] = [pairs - 2 * (pairs // 4), pairs // 4, pairs // 4]
