"""Latent attention: expand its keys and values with little memory traffic, and cache a prefix before that."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.model.prefix_cache import CacheAccess
from trainer.model.structure import text_modules

_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def expand_kv(attention: Any, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """Turn two [batch, 1, tokens, size] into keys and values of [batch, heads, tokens, size], stored token-major.

    transformers copies both halves of the keys into slices of a head-major tensor. The backward pass of each such copy
    clones the whole gradient, and one more copy then brings it back to the projection's order.
    """
    sizes = [attention.qk_nope_head_dim, attention.v_head_dim]
    content, value = attention.kv_b_proj(latent).squeeze(1).unflatten(-1, (-1, sum(sizes))).split(sizes, dim=-1)
    key = torch.cat([content, rotary.transpose(1, 2).to(content.dtype).expand(*content.shape[:-1], -1)], dim=-1)
    return key.transpose(1, 2), value.transpose(1, 2)


def latent_attentions(model: Any) -> list[Any]:
    modules = text_modules(model).values()
    return [module for module in modules if all(hasattr(module, name) for name in ("expand_kv", "kv_b_proj", *_SIZES))]


def without_weights(attention: nn.Module) -> Any:
    """Stand in for `attention` in a trial of either `expand_kv`, with a projection that changes nothing."""
    return SimpleNamespace(kv_b_proj=lambda latent: latent, **{name: getattr(attention, name) for name in _SIZES})


class _Latents:
    """Stands in for transformers' cache, which a layer hands its latents to before it expands them."""

    def __init__(self, attention: nn.Module, cache: CacheAccess) -> None:
        self._attention, self._cache = attention, cache

    def update(self, latent: Tensor, rotary: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return self._extend("latent", latent), self._extend("rotary", rotary)

    def _extend(self, name: str, own: Tensor) -> Tensor:
        """`own` and the result are [1, heads, tokens, size]."""
        return self._cache.extend((self._attention, name), own[0].transpose(0, 1)).transpose(0, 1)[None]


def _give_latents(attention: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
    paths = keywords.get("paths")
    if paths is not None and paths.cache is not None:
        keywords["cache"] = _Latents(attention, paths.cache)


def cache_latents(model: Any) -> None:
    """Have the prefix cache keep a token's latents, which in GLM-4.7-Flash are 1/18 of its keys and values."""
    for attention in latent_attentions(model):
        if not caches_latents(attention) and "cache" in inspect.signature(attention.forward).parameters:
            vars(attention)["caches_latents"] = True
            attention.register_forward_pre_hook(_give_latents, with_kwargs=True)


def caches_latents(attention: nn.Module) -> bool:
    return "caches_latents" in vars(attention)
