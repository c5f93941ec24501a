import time

import pytest
import torch

from trainer.engine.distributed.node_check import check_nodes, doubts
from trainer.engine.distributed.world import World

pytestmark = pytest.mark.gpu


def test_a_healthy_card_passes_in_seconds_and_is_left_as_it_was(device, record_property):
    module = torch.get_device_module(device)
    torch.zeros(1, device=device)
    held = getattr(module, "memory_allocated", lambda: 0)
    torch.ones(8, 8, device=device, dtype=torch.float16) @ torch.ones(8, 8, device=device, dtype=torch.float16)
    before, generator, began = held(), getattr(module, "get_rng_state", torch.get_rng_state)(), time.monotonic()
    (card,) = check_nodes(World(0, 1, device))
    seconds = time.monotonic() - began
    print(card, doubts([card]), f"{seconds:.2f} s")
    record_property("teraflops", card.operations and card.operations / 1e12)

    assert card.fault is None and card.operations > 0 and seconds < 30
    assert held() - before < 2**20
    assert torch.equal(generator, getattr(module, "get_rng_state", torch.get_rng_state)())
