"""Read the sizes that decide memory and cost off a model on the meta device."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.console import warn
from trainer.data.examples import Tokens
from trainer.model import experts
from trainer.model.activations.lean import use_lean_forms
from trainer.model.activations.tiling import tileable
from trainer.model.attention.latent import cache_latents, caches_latents, latent_attentions
from trainer.model.attention.selection import Heads, layer_configs
from trainer.model.capabilities import capabilities_of
from trainer.model.scorer import Batch, Scorer
from trainer.model.structure import blocks, is_fused_experts, trained_matrices
from trainer.model.vision.measure import measure_tower
from trainer.plan.sizes import Sizes

_TRACED_LAYERS = 5


def measure(model: Any, parameters: int, dtype: torch.dtype) -> Sizes:
    """`model` has its adapter, and is of no use afterwards. `parameters` is the count from before the adapter."""
    config, capabilities = model.config.get_text_config(), capabilities_of(model.config)
    on_forests = capabilities.runs_on_forests
    layers, tower = blocks(model), measure_tower(model)
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    active = widths = quantizable = 0
    for name, module in ((name, module) for layer in layers for name, module in layer.named_modules()):
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
            active += module.weight.numel()
            widths += sum(module.weight.shape)
            quantizable += module.weight.numel()
        elif is_fused_experts(module):
            for count, *shape in (getattr(module, weight).shape for weight in experts.weights_of(module)):
                active += top_k * shape[0] * shape[1]
                widths += top_k * sum(shape)
                quantizable += count * shape[0] * shape[1] if on_forests else 0
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    count = max(1, len(layers))
    trained = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter.numel() for parameter in trained_matrices(model)]
    # Only the first layers are traced, and frozen ones would keep nothing, though later ones are trained.
    for layer in (layer for layer in layers if matrices and not any(p.requires_grad for p in layer.parameters())):
        layer.requires_grad_(True)
    kept, mlp, widest_mlp, width = (1.6 * widths * dtype.itemsize + 16 * hidden * count) / count, 0.0, 0.0, hidden
    if on_forests:
        kinds = [Heads.of(layer) for layer in layer_configs(config)]
        width = int(np.mean([heads.queries * (heads.size + heads.value_size) // 2 for heads in kinds] or [1]))
        try:
            kept, mlp, widest_mlp = _kept_by_a_layer(model, dtype)
        except RuntimeError as error:  # its code depends on values, which the meta device does not have
            warn(f"the model cannot be traced ({str(error).splitlines()[0][:120]}), so its memory is a rough estimate.")
    return Sizes(
        parameters=parameters,
        frozen=sum(parameter.numel() for parameter in model.parameters()) - sum(trained),
        trainable=sum(trained),
        largest_trained=max(trained, default=0),
        trained_in_matrices=sum(matrices),
        largest_matrix=max(matrices, default=0),
        quantizable=quantizable,
        layers=count,
        largest_layer=max((sum(p.numel() for p in layer.parameters()) for layer in layers), default=0),
        hidden=hidden,
        vocabulary=vocabulary,
        active=active,
        attention_width=width,
        cached=cached_values(config) if on_forests else 2 * count * hidden,
        prefix_values=_prefix_values(model, hidden) if capabilities.caches_prefixes else 0,
        fork_values=_fork_values(layers),
        windows=_windows(config, count),
        kept_bytes=kept,
        mlp_bytes=mlp,
        widest_mlp_bytes=widest_mlp,
        packs=on_forests,
        full_logits=not on_forests,
        tower=tower,
    )


def _prefix_values(model: Any, hidden: int) -> int:
    """Count the numbers that the prefix cache keeps of a token: keys and values or their latents, and a final state."""
    cache_latents(model)
    latent = [attention for attention in latent_attentions(model) if caches_latents(attention)]
    if latent:
        return hidden + sum(attention.kv_lora_rank + attention.qk_rope_head_dim for attention in latent)
    config, layers = model.config.get_text_config(), len(blocks(model))
    return hidden + cached_values(config) * (len(_windows(config, layers)) or layers) // layers


def _fork_values(layers: list[nn.Module]) -> int:
    """Count the numbers in the states of all convolutions, delta rules and Mamba scans."""
    total = 0
    for module in (module for layer in layers for module in layer.modules()):
        if isinstance(module, nn.Conv1d):
            total += module.weight.numel()
        for sizes in (("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "head_dim", "ssm_state_size")):
            total += math.prod(getattr(module, size, 0) for size in sizes)
    return total


def _windows(config: Any, layers: int) -> list[int]:
    window, chunk = (getattr(config, key, None) or 0 for key in ("sliding_window", "attention_chunk_size"))
    reach = {"sliding_attention": window, "chunked_attention": chunk // 2, "full_attention": 0}
    return [
        reach[kind] for kind in getattr(config, "layer_types", None) or ["sliding_attention"] * layers if kind in reach
    ]


class _Traced(Exception):
    pass


def _kept_by_a_layer(model: Any, dtype: torch.dtype) -> tuple[float, float, float]:
    """Trace the first few layers, and return the bytes that autograd saves for each token.

    They are those of the mean layer, and of the parts that can be run in tiles, in the mean layer and at the most.
    """
    model.to(dtype).train()
    capabilities = capabilities_of(model.config)
    use_lean_forms(model, capabilities, dtype)
    scorer = Scorer(model, capabilities, _shapes_only)
    scorer.modified_kernel = _shapes_only
    if dtype != torch.float32:  # as on a GPU
        scorer.delta_rule = _delta_rule_shapes
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):  # which reads the positions' values
            module.rope_type = (
                "default" if isinstance(module.rope_type, str) else dict.fromkeys(module.rope_type, "default")
            )
    seen = {id(tensor.untyped_storage()): tensor for tensor in model.parameters()}
    layers, kept, in_mlp = blocks(model), [0], [0]

    def save(tensor: Tensor) -> Tensor:
        if id(tensor.untyped_storage()) not in seen:
            seen[id(tensor.untyped_storage())] = tensor
            kept[-1] += tensor.untyped_storage().nbytes()
        return tensor

    def end_layer(*_: object) -> None:
        if len(kept) == min(_TRACED_LAYERS, len(layers)):
            raise _Traced
        kept.append(0)
        in_mlp.append(0)

    def mark(sign: int, *_: object) -> None:
        in_mlp[-1] += sign * kept[-1]

    def mean(values: list[int]) -> float:
        return (values[0] + float(np.mean(values[1:] or values)) * (len(layers) - 1)) / len(layers) / tokens

    for layer in layers:
        layer.register_forward_hook(end_layer)
    # A balancing loss takes the routers' logits with their gradient, which a tile does not keep.
    for module in [] if scorer.balancing_weight else tileable(model):
        module.register_forward_pre_hook(partial(mark, -1))
        module.register_forward_hook(partial(mark, 1))
    # Many, so that what does not grow with them weighs little; but linear attention loops over them in Python.
    tokens = 1024 if scorer.capabilities.recurrent else 8192
    sequence = Tokens(np.ones(tokens, dtype=np.int64), np.arange(tokens) > 0)
    with suppress(_Traced), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        scorer(Batch([sequence], scorer.packs, share=False), torch.device("meta"))
    return mean(kept), mean(in_mlp), max(in_mlp) / tokens


class _Attention(torch.autograd.Function):
    """Saves what a fused kernel does. On the meta device, SDPA would save all its scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty((*query.shape[:-1], value.shape[-1]))
        ctx.save_for_backward(query, key, value, output)
        return output


def _shapes_only(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return _Attention.apply(query, key, value)


def _delta_rule_shapes(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, _: object) -> Tensor:
    return _Attention.apply(query.clone(), key.clone(), value * (decay + beta)[..., None].to(value.dtype))


def cached_values(config: Any) -> int:
    """Count the numbers that generation keeps for one token, were every layer to attend to all before it."""
    text = config.get_text_config()
    kinds = [Heads.of(layer) for layer in layer_configs(text)]
    widths = [heads.keys * (heads.size + heads.value_size) for heads in kinds]
    return int(text.num_hidden_layers * np.mean(widths or [2 * text.hidden_size]))
