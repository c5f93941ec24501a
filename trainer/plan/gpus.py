"""The GPUs that a plan can be made for."""

import re
from dataclasses import dataclass

from trainer.errors import UnfitError
from trainer.plan.machine import Machine

_HOST_MEMORY = 128 * 2**30  # assumed for each GPU; it matters to offloading alone
NODE = 8
MFU = (0.40, 0.20)  # that a plan assumes, for the low and the high end of its hours
NETWORK_GBIT = 100.0  # that one node is taken to send, unless a plan is told


@dataclass(frozen=True)
class Gpu:
    gib: float  # as the driver reports it, which is below the nominal size
    teraflops: float  # the maker's peak for dense bf16 with fp32 accumulation
    link: float = 32  # GB/s that it sends to the node's other cards, over NVLink or PCIe; by default PCIe 4


GPUS = {
    "B300": Gpu(267.7, 2250, 900),
    "B200": Gpu(178.3, 2250, 900),
    "H200": Gpu(139.8, 989, 450),
    "H100": Gpu(79.2, 989, 450),
    "H100-PCIe": Gpu(79.2, 756, 64),
    "A100": Gpu(79.2, 312, 300),
    "A100-40GB": Gpu(39.4, 312, 300),
    "L40S": Gpu(44.4, 362),
    "RTX-PRO-6000": Gpu(95.0, 504, 64),
    "RTX5090": Gpu(31.4, 210, 64),
    "RTX4090": Gpu(23.5, 165),
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]|nvidia|geforce", "", name.lower())


def _described(name: str) -> Gpu | None:
    """Read a card that is given by its memory and its peak, like 48GiB,362TFLOPS."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)gi?b,(\d+(?:\.\d+)?)tflop/?s", _plain(name))
    return Gpu(*map(float, found.groups())) if found and all(map(float, found.groups())) else None


def _known(name: str) -> Gpu | None:
    """Find a card by its name as nvidia-smi gives it."""
    has_other_peak = re.search("nvl|maxq|laptop", _plain(name))
    known = [key for key in GPUS if _plain(name).startswith(_plain(key)) and not has_other_peak]
    return GPUS[max(known, key=len)] if known else _described(name)


def peak_operations(name: str) -> float | None:
    """Return a card's peak operations a second, if that is known."""
    gpu = _known(name)
    return gpu.teraflops * 1e12 if gpu else None


def link_bytes(name: str) -> float:
    """Return the bytes a second that a card can send to the others of its node."""
    return (_known(name) or Gpu).link * 1e9


def parse_gpus(text: str) -> tuple[Machine, int]:
    """Turn a text like "8xH200" into one node of that kind, and the number of ranks."""
    count, name = re.fullmatch(r"(?:(\d+)[x×*])?(.*)", _plain(text), re.DOTALL).groups()  # type: ignore[union-attr]
    names = {_plain(key): key for key in GPUS} | {"4090": "RTX4090", "5090": "RTX5090", "a10080gb": "A100"}
    ranks, gpu = int(count or 1), GPUS[names[name]] if name in names else _described(name)
    if gpu is None or ranks < 1:
        raise UnfitError(
            f'--gpus: "{text}" is not understood. Write it like 8xH200, with one of {", ".join(GPUS)}.\n'
            "Give any other card by its memory and its dense bf16 peak, like 4x48GiB,362TFLOPS."
        )
    local, name = min(ranks, NODE), names.get(name, f"{gpu.gib:g}GiB,{gpu.teraflops:g}TFLOPS")
    memory = _HOST_MEMORY * local
    return Machine(processor="", cores=1, memory=memory, gpus=[name] * local, gpu_memory=int(gpu.gib * 2**30)), ranks
