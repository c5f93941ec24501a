"""The one sampler, for `chat`, `eval`, `predict`, task metrics and on-policy training.

What prompts start with alike is read once. A reply leaves the batch when it ends, and waiting prompts take its place.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from trainer.errors import UnfitError
from trainer.generation import cache as caches
from trainer.generation.draws import Decoding, folded, key_of
from trainer.generation.prompts import Prompt, read_prompts
from trainer.generation.setup import context_length, generating, reach_of, rows_that_fit


class PromptTooLongError(UnfitError):
    """A prompt leaves the model no room for a reply."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    key: Sequence[int] | None = None  # decides the draws, like (seed, step, example, sample); else torch's generator
    token_keys: Sequence[int] | None = None  # what tells the prompt's tokens apart, where their ids do not


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # without the stop token
    stopped: bool  # False where it was cut off
    stop: int | None = field(default=None, compare=False)  # the token that ended it
    entropy: float | None = field(default=None, compare=False)  # added up over `tokens`, where it was asked for
    log_probabilities: list[float] | None = field(default=None, compare=False)  # of `tokens`, from a server

    @property
    def tokens(self) -> list[int]:
        """All that were drawn, the stop too."""
        return self.ids if self.stop is None else [*self.ids, self.stop]


@dataclass
class _Row:
    """A reply in the making."""

    index: int
    prompt: Prompt
    token_keys: Prompt
    limit: int
    key: np.uint64
    on_token: Callable[[int], None] | None
    made: list[int] = field(default_factory=list)
    entropy: float | None = None

    def __len__(self) -> int:
        return len(self.prompt) + len(self.made)

    def reply(self, stops: Sequence[int]) -> Reply | None:
        if self.made[-1] in stops:
            return Reply(self.made[:-1], True, self.made[-1], self.entropy)
        return Reply(self.made, False, None, self.entropy) if len(self.made) >= self.limit else None


def room_after(prompt: Sequence[int], config: Any) -> int:
    """Return how many tokens the model's context has left for a reply, or refuse the prompt."""
    context = context_length(config) or sys.maxsize
    if len(prompt) >= context:
        raise PromptTooLongError(
            f"A prompt has {len(prompt):,} tokens, and the model was made for {context:,}. Shorten it."
        )
    return context - len(prompt)


def generate(
    model: Any,
    requests: Sequence[Request],
    decoding: Decoding,
    on_token: Callable[[int], None] | None = None,
    *,
    batch_size: int | None = None,
    on_reply: Callable[[int, Reply], None] | None = None,
    any_busy: Callable[[bool], bool] | None = None,
) -> list[Reply]:
    """Return a reply to each request. None depends on the others or on `batch_size`, but for rounding.

    The default batch size suits the free memory. `on_token` gets each token of the first reply as it is made, the stop
    too. `on_reply` gets each reply as it ends, with its request's index.

    Where weights are sharded, every rank must make as many forward passes. `any_busy` is then told before each whether
    this rank has work left, and answers whether any has.
    """
    rows = [
        _Row(
            index,
            tuple(request.prompt),
            tuple(request.token_keys or request.prompt),
            min(request.max_new_tokens, room_after(request.prompt, model.config)),
            key_of(request.key if decoding.temperature else ()),
            on_token if index == 0 else None,
        )
        for index, request in enumerate(requests)
    ]
    reach = reach_of(model)
    together = [row for row in rows if len(row) + row.limit <= reach]
    alone = [row for row in rows if len(row) + row.limit > reach]
    replies: dict[int, Reply] = {}
    with generating(model):
        with ExitStack() as stack:
            if any_busy is not None:
                stack.enter_context(model.register_forward_pre_hook(lambda *_: _announce(any_busy), prepend=True))
            for ended in (_together(model, together, decoding, batch_size, reach), _alone(model, alone, decoding)):
                for index, reply in ended:
                    replies[index] = reply
                    if on_reply is not None:
                        on_reply(index, reply)
        while any_busy is not None and any_busy(False):
            model(input_ids=torch.ones((1, 2), dtype=torch.long, device=model.device), use_cache=False)
    return [replies[index] for index in range(len(rows))]


def _announce(any_busy: Callable[[bool], bool]) -> None:
    any_busy(True)


def _add_tokens(rows: Sequence[_Row], logits: Tensor, decoding: Decoding) -> None:
    keys = folded(np.array([row.key for row in rows]), [len(row.made) for row in rows])
    for row, token in zip(rows, decoding.choose(logits, keys).tolist(), strict=True):
        row.made.append(token)
        if row.on_token is not None:
            row.on_token(token)
    if decoding.measures_entropy:
        for row, entropy in zip(rows, decoding.entropies(logits).tolist(), strict=True):
            row.entropy = entropy + (row.entropy or 0.0)


def _together(
    model: Any, rows: list[_Row], decoding: Decoding, batch_size: int | None, reach: int
) -> Iterator[tuple[int, Reply]]:
    """Yield each row's reply as it ends, from a batch whose cache is padded on the left."""
    if not rows:
        return
    size, device = batch_size or rows_that_fit(model, max(len(row) + row.limit for row in rows)), model.device
    asking = defaultdict(list)
    for row in rows:
        asking[row.token_keys].append(row)
    read = read_prompts(model, {row.token_keys: row.prompt for row in rows})
    waiting, unread = ((row, own, logits) for prompt, own, logits in read for row in asking[prompt]), len(rows)
    batch: list[_Row] = []
    cache, width = None, 0
    while batch or unread:
        # Joining copies the cache, so it waits until a quarter of the batch is free.
        if (unread and 4 * (size - len(batch)) >= size) or width >= reach:
            parts = [cache] if batch else []
            for row, own, logits in islice(waiting, size - len(batch)):
                unread -= 1
                _add_tokens([row], logits, decoding)
                if reply := row.reply(decoding.stops):
                    yield row.index, reply
                else:
                    batch.append(row)
                    parts.append(caches.fork(own))
            if not batch:
                continue
            width = max(map(len, batch)) - 1
            cache = caches.join(parts, width)

        tokens, positions = torch.tensor([[row.made[-1], len(row) - 1] for row in batch], device=device).split(1, 1)
        padded = min(map(len, batch)) - 1 < width
        mask = torch.arange(width + 1, device=device) >= width - positions if padded else None
        output = model(input_ids=tokens, position_ids=positions, attention_mask=mask, cache=cache, use_cache=True)
        _add_tokens(batch, output.logits[:, -1], decoding)
        width += 1
        replies = [row.reply(decoding.stops) for row in batch]
        yield from ((row.index, reply) for row, reply in zip(batch, replies, strict=True) if reply)
        if any(replies):
            batch = [batch[at] for at in caches.keep(cache, [reply is None for reply in replies], device)]


def _alone(model: Any, rows: list[_Row], decoding: Decoding) -> Iterator[tuple[int, Reply]]:
    """Yield each row's reply from the model's own `generate`, which is made to take our choice of token."""
    for row in rows:

        def force(_: Tensor, logits: Tensor, row: _Row = row) -> Tensor:
            _add_tokens([row], logits, decoding)
            forced = torch.full_like(logits, -torch.inf)
            forced[0, row.made[-1]] = 0
            return forced

        ids = torch.tensor([row.prompt], device=model.device)
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=[lambda *_, row=row, **__: row.reply(decoding.stops) is not None],
            max_new_tokens=row.limit,
            synced_gpus=False,
        )
        reply = row.reply(decoding.stops)
        assert reply is not None
        yield row.index, reply
