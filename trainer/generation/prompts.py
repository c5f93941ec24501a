"""Read prompts into caches along their prefix tree, so that what they start with alike is computed once."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from trainer.batching.forest import common_start
from trainer.generation import cache as caches

_WORTH_A_PASS = 16  # tokens; prompts that share fewer each read them again
_PASS_TOKENS = 4096  # which bounds the attention mask
_ENDINGS_AT_ONCE = 16

Prompt = tuple[int, ...]


def read_prompts(model: Any, ids: Mapping[Prompt, Prompt]) -> Iterator[tuple[Prompt, Any, Tensor]]:
    """Yield each prompt, with its cache and its next token's logits. Each is read only shortly before.

    A prompt is known by its token keys, which decide what is shared. `ids` has the tokens that the model reads for it.
    """
    for (cache, read), leaves in groupby(_leaves(model, ids), key=lambda leaf: leaf[:2]):
        waiting = sorted((leaf[2] for leaf in leaves), key=len, reverse=True)
        while waiting:
            count = min(_ENDINGS_AT_ONCE, _PASS_TOKENS // (len(waiting[0]) - read)) if caches.can_cut(cache) else 1
            batch, waiting = waiting[: max(count, 1)], waiting[max(count, 1) :]
            if len(batch) == 1:
                yield batch[0], *_extend(model, cache, ids[batch[0]], read)
            else:
                yield from _endings(model, cache, batch, ids, read)


def _leaves(model: Any, ids: Mapping[Prompt, Prompt]) -> Iterator[tuple[Any, int, Prompt]]:
    """Yield each prompt after a cache of what it shares with others, and that cache's length."""
    stack = [(sorted(ids), 0, DynamicCache(config=model.config))]
    while stack:
        group, read, cache = stack.pop()
        if len(group) == 1:
            yield cache, read, group[0]
            continue
        common = common_start(np.array(group[0]), np.array(group[-1]))
        shared = min(common, len(group[0]) - 1)  # every prompt keeps a token to get its logits from
        if shared - read >= _WORTH_A_PASS:
            cache, read = _extend(model, cache, ids[group[0]][:shared], read)[0], shared
        branches = [list(branch) for _, branch in groupby(group, key=lambda prompt: prompt[common : common + 1])]
        stack += [(branch, read, cache) for branch in sorted(branches, key=len, reverse=True)]


def _extend(model: Any, cache: Any, tokens: Prompt, read: int) -> tuple[Any, Tensor]:
    """Return a new cache of all `tokens`, given one of the first `read`, and the logits after them."""
    cache = caches.fork(cache)
    for start in range(read, len(tokens), _PASS_TOKENS):
        logits = _forward(model, cache, [tokens[start : start + _PASS_TOKENS]], start, 1)
    return cache, logits[:, -1]


def _endings(
    model: Any, cache: Any, prompts: list[Prompt], ids: Mapping[Prompt, Prompt], read: int
) -> Iterator[tuple[Prompt, Any, Tensor]]:
    """Read the rest of several prompts in one pass, the longest first. Their padding comes last, and is cut off."""
    cache, lengths = caches.repeated(cache, len(prompts)), sorted({len(prompt) for prompt in prompts})
    padded = [ids[prompt][read:] + ids[prompt][-1:] * (lengths[-1] - len(prompt)) for prompt in prompts]
    logits = _forward(model, cache, padded, read, torch.tensor(lengths, device=model.device) - read - 1)
    for row, prompt in enumerate(prompts):
        yield prompt, caches.cut(cache, row, len(prompt)), logits[row, lengths.index(len(prompt))][None]


def _forward(model: Any, cache: Any, rows: list[Prompt], start: int, logits_at: int | Tensor) -> Tensor:
    ids = torch.tensor(rows, device=model.device)
    positions = torch.arange(start, start + ids.shape[1], device=ids.device).expand_as(ids)
    return model(input_ids=ids, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=logits_at).logits
