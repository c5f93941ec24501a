"""The GPUs that a plan can be made for."""

import re
from dataclasses import dataclass

from trainer.errors import UnfitError
from trainer.plan.machine import Machine

_HOST_MEMORY = 128 * 2**30  # assumed for each GPU; it matters to zero3_offload alone
NODE = 8


@dataclass(frozen=True)
class Gpu:
    gib: float  # as the driver reports it, which is below the nominal size
    teraflops: float  # the maker's peak for dense bf16 with fp32 accumulation


GPUS = {
    "H200": Gpu(139.8, 989),
    "H100": Gpu(79.2, 989),
    "H100-PCIe": Gpu(79.2, 756),
    "A100": Gpu(79.2, 312),
    "A100-40GB": Gpu(39.4, 312),
    "L40S": Gpu(44.4, 362),
    "RTX4090": Gpu(23.5, 165),
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]|nvidia|geforce", "", name.lower())


def peak_operations(name: str) -> float | None:
    """A second, for a name as nvidia-smi gives it. The NVL cards have other peaks."""
    known = [key for key in GPUS if _plain(name).startswith(_plain(key)) and "nvl" not in _plain(name)]
    return GPUS[max(known, key=len)].teraflops * 1e12 if known else None


def parse_gpus(text: str) -> tuple[Machine, int]:
    """Like "8xH200": one node of that kind, and the number of ranks."""
    count, name = re.fullmatch(r"(?:(\d+)[x×*])?(.*)", _plain(text), re.DOTALL).groups()  # type: ignore[union-attr]
    names = {_plain(key): key for key in GPUS} | {"4090": "RTX4090", "a10080gb": "A100"}
    ranks = int(count or 1)
    if name not in names or ranks < 1:
        raise UnfitError(f'--gpus: "{text}" is not understood. Write it like 8xH200, with one of {", ".join(GPUS)}.')
    local = min(ranks, NODE)
    memory = int(GPUS[names[name]].gib * 2**30)
    node = Machine(processor="", cores=1, memory=_HOST_MEMORY * local, gpus=[names[name]] * local, gpu_memory=memory)
    return node, ranks
