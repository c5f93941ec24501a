"""The GPUs that a plan can be made for."""

import re
from dataclasses import dataclass

from trainer.errors import UnfitError
from trainer.plan.machine import Machine

_HOST_MEMORY = 128 * 2**30  # assumed for each GPU; it matters to offloading alone
NODE = 8


@dataclass(frozen=True)
class Gpu:
    gib: float  # as the driver reports it, which is below the nominal size
    teraflops: float  # the maker's peak for dense bf16 with fp32 accumulation


GPUS = {
    "B300": Gpu(267.7, 2250),
    "B200": Gpu(178.3, 2250),
    "H200": Gpu(139.8, 989),
    "H100": Gpu(79.2, 989),
    "H100-PCIe": Gpu(79.2, 756),
    "A100": Gpu(79.2, 312),
    "A100-40GB": Gpu(39.4, 312),
    "L40S": Gpu(44.4, 362),
    "RTX-PRO-6000": Gpu(95.0, 504),
    "RTX5090": Gpu(31.4, 210),
    "RTX4090": Gpu(23.5, 165),
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]|nvidia|geforce", "", name.lower())


def _described(name: str) -> Gpu | None:
    """Read a card that is given by its memory and its peak, like 48GiB,362TFLOPS."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)gi?b,(\d+(?:\.\d+)?)tflop/?s", _plain(name))
    return Gpu(*map(float, found.groups())) if found and all(map(float, found.groups())) else None


def peak_operations(name: str) -> float | None:
    """Return a card's peak operations a second, by its name as nvidia-smi gives it, if that is known."""
    has_other_peak = re.search("nvl|maxq|laptop", _plain(name))
    known = [key for key in GPUS if _plain(name).startswith(_plain(key)) and not has_other_peak]
    gpu = GPUS[max(known, key=len)] if known else _described(name)
    return gpu.teraflops * 1e12 if gpu else None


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
