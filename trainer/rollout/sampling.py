"""Generate with the model that is being trained, on all ranks, under any strategy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch.distributed.fsdp import FSDPModule

from trainer.generation.generate import Decoding, Reply, Request, generate

if TYPE_CHECKING:
    from trainer.engine.loop import Loop


class _SignalledError(Exception):
    pass


def sample(loop: "Loop", requests: Sequence[Request], decoding: Decoding, batch_size: int | None = None) -> list[Reply]:
    """Return all replies on every rank, each of which must call this with the same requests. A signal ends the run."""
    world, learner, watch = loop.world, loop.learner, loop.watch
    order = sorted(range(len(requests)), key=lambda index: tuple(requests[index].prompt))  # neighbours share most
    own = order[len(order) * world.rank // world.size : len(order) * (world.rank + 1) // world.size]

    def any_busy(busy: bool) -> bool:
        watch.progress()
        if loop.batcher.partitioning.lockstep:
            busy_ranks, signalled = world.total([busy, watch.signal])
        else:
            busy_ranks, signalled = busy, world.stop_wanted(watch.signal)
        if signalled:
            raise _SignalledError
        return bool(busy_ranks)

    if isinstance(learner, FSDPModule):
        learner.unshard()  # the embeddings and the head are its own, and its forward pass is not called here
    mixed = learner.compute_dtype != torch.float32
    try:
        with torch.autocast(world.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            asked = [requests[index] for index in own]
            made = generate(learner.model, asked, decoding, batch_size=batch_size, any_busy=any_busy)
    except _SignalledError:
        made = None
    parts = world.from_all(made)
    if any(part is None for part in parts):
        loop.end_on_signal()
    replies = dict(zip(order, (reply for part in parts for reply in part or ()), strict=True))
    return [replies[index] for index in range(len(requests))]
