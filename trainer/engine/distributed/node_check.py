"""Check every card and the links between them in a few seconds, before hours are spent on them.

Only a wrong result or a device's own error fails the check. A card that is slow or full may merely be shared, so it is
named in a warning.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainer.console import say, size, warn
from trainer.engine.distributed.world import World
from trainer.environment import node_name
from trainer.errors import AgreedError, RetryableError
from trainer.plan.gpus import peak_operations

_MEMORY_BYTES = 2**33  # at most; and at most a quarter of what is free, which leaves room for others on the card
_BLOCK_BYTES = 2**26
_SLOW_AMONG_PEERS, _SLOW_OF_PEAK = 0.7, 0.25


class FailingNodeError(AgreedError, RetryableError):
    """A card or a link gave a wrong result, of which all ranks have heard."""


@dataclass(frozen=True)
class Card:
    """What one rank has measured."""

    place: str
    name: str
    free: int
    total: int
    operations: float | None = None  # a second; None where the card had no room to measure them
    fault: str | None = None


def _seconds(work: Callable[[], object], device: torch.device, rounds: int = 5) -> float:
    """Time the fastest of some rounds, since another process can only slow a round down."""
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _memory_holds(device: torch.device, count: int) -> bool:
    """Write alternating bits, and then their inverse, and read both back."""
    length = min(count, _BLOCK_BYTES) // 4
    blocks = [torch.empty(length, dtype=torch.int32, device=device) for _ in range(max(1, count // _BLOCK_BYTES))]
    for pattern in (0x55555555, ~0x55555555):
        for number, block in enumerate(blocks):
            block.fill_(pattern ^ number)
        if not all(bool((block == pattern ^ number).all()) for number, block in enumerate(blocks)):
            return False
    return True


def _multiply(device: torch.device) -> tuple[float, bool]:
    """Return the speed of matrix products, and whether they are right. Of −1, 0 and 1 they are exact, in any order."""
    side, dtype = (4096, torch.float16) if device.type == "cuda" else (128, torch.float32)
    generator = torch.Generator(device).manual_seed(0)
    left, right = torch.randint(-1, 2, (2, side, side), generator=generator, device=device, dtype=dtype)
    seconds = _seconds(lambda: [(left @ right).shape for _ in range(10)], device)
    expected = (left.float() * right.sum(1, dtype=torch.float32)).sum(1)
    return 10 * 2 * side**3 / seconds, torch.equal((left @ right).sum(1, dtype=torch.float32), expected)


def measure_card(world: World) -> Card:
    device, on_gpu = world.device, world.device.type == "cuda"
    place = f"{f'GPU {device.index}' if on_gpu else f'rank {world.rank}'} of node {node_name()}"
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    free, total = torch.cuda.mem_get_info(device) if on_gpu else (2**22, 2**22)
    try:
        if not _memory_holds(device, min(_MEMORY_BYTES, free // 4)):
            return Card(place, name, free, total, fault="its memory does not hold what was written")
        operations, right = _multiply(device)
    except RuntimeError as error:
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        return Card(place, name, free, total)
    return Card(place, name, free, total, operations, None if right else "it multiplies matrices wrongly")


def _all_reduce(world: World) -> tuple[float, bool]:
    """Return the bus bandwidth in bytes a second, as NCCL's own tests define it, and whether the sum is right."""
    values = torch.empty(2**24 if world.device.type == "cuda" else 2**12, device=world.device)
    seconds = _seconds(lambda: dist.all_reduce(values.fill_(world.rank + 1)), world.device, rounds=3)
    right = bool((values == world.size * (world.size + 1) / 2).all())
    return values.nbytes * 2 * (world.size - 1) / world.size / seconds, right


def doubts(cards: list[Card]) -> list[str]:
    """Name the cards that are slow beside their peers or their rated speed, or whose memory others use."""
    lines = []
    for card in cards:
        if card.free < 0.8 * card.total:
            lines.append(
                f"{card.place} has only {size(card.free)} of {size(card.total)} free: another process uses it."
            )
        if card.operations is None:
            continue
        usual = statistics.median_high(peer.operations for peer in cards if peer.name == card.name and peer.operations)
        peak = peak_operations(card.name) or 0
        if card.operations < max(_SLOW_AMONG_PEERS * usual, _SLOW_OF_PEAK * peak):
            lags = card.operations < _SLOW_AMONG_PEERS * usual
            beside = f"its peers reach {usual / 1e12:,.0f}" if lags else f"its peak is {peak / 1e12:,.0f}"
            lines.append(
                f"{card.place} is slow: {card.operations / 1e12:,.0f} TFLOP/s, and {beside}. "
                "It is shared, hot or failing, and every step waits for it."
            )
    return lines


def _fail_on(faults: list[str]) -> None:
    if faults:
        advice = "Nothing is lost. Take that node out of service; on another, the same command resumes."
        raise FailingNodeError("\n".join([*faults, advice]))


def check_nodes(world: World) -> list[Card]:
    """Run the check on all ranks together. It leaves no tensor behind, and draws on no shared generator."""
    cards = world.from_all(measure_card(world))
    _fail_on([f"{card.place} is failing: {card.fault}." for card in cards if card.fault])
    speeds = [card.operations / 1e12 for card in cards if card.operations]
    found = [f"{min(speeds):,.0f} to {max(speeds):,.0f} TFLOP/s"] if speeds else []
    if world.size > 1:
        bandwidth, right = _all_reduce(world)
        wrong = [card for card, is_right in zip(cards, world.from_all(right), strict=True) if not is_right]
        _fail_on([f"{card.place} got a wrong sum from an all-reduce." for card in wrong])
        found.append(f"all-reduce at {bandwidth / 1e9:,.1f} GB/s")
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)
    say(f"Checked {len(cards)} card(s): {', '.join(found) or 'no room to measure their speed'}")
    for line in doubts(cards):
        warn(line)
    return cards
