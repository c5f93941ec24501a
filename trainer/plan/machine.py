"""What this machine has, found without creating a CUDA context."""

import os
import platform
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel


class Machine(BaseModel):
    processor: str
    cores: int
    memory: int
    gpus: list[str] = []
    gpu_memory: int = 0  # of the smallest

    def describe(self) -> str:
        if self.gpus:
            return f"{len(self.gpus)}×{self.gpus[0]} with {self.gpu_memory / 2**30:.0f} GiB each"
        return f"no GPU, {self.cores} cores and {self.memory / 2**30:.0f} GiB of memory"


def _host_memory() -> int:
    memory = psutil.virtual_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            memory = min(memory, int(Path(limit).read_text()))
    return memory


def _gpus() -> list[tuple[str, int]]:
    """The name and memory of each GPU that CUDA_VISIBLE_DEVICES leaves."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in listed.splitlines()]
    if visible is not None:
        wanted = [entry.strip() for entry in visible.split(",") if entry.strip()]
        rows = [
            row
            for entry in wanted
            for row in (rows[:1] if entry.startswith("MIG-") else rows)
            if entry == row[0] or row[1].startswith(entry) or entry.startswith("MIG-")
        ]
    # A GPU that shares the host's memory, or a MIG slice, reports none.
    return [(row[2], int(row[3]) * 2**20 if row[3].isdigit() else _host_memory()) for row in rows]


def this_machine() -> Machine:
    gpus = _gpus()
    return Machine(
        processor=platform.machine(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory=_host_memory(),
        gpus=[name for name, _ in gpus],
        gpu_memory=min((memory for _, memory in gpus), default=0),
    )
