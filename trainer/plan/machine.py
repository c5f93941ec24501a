"""What this machine has, found without creating a CUDA context."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from trainer.console import started_by_launcher
from trainer.environment import node_name
from trainer.errors import RetryableError, TrainerError, UnfitError

EXPECTED_GPUS = "TRAINER_GPUS"  # in a pod: how many GPUs it was given
_EXPECTING = (EXPECTED_GPUS, "SLURM_GPUS_ON_NODE")
_DRIVER = Path("/dev/nvidiactl")
# nvidia-smi's codes for a loose power cable, an interrupt fault, a corrupt infoROM, and a card that is off the bus.
_HARDWARE_CODES = (8, 10, 14, 15)
_HARDWARE_WORDS = re.compile(r"off the bus|GPU is lost|Unknown Error|determine the device handle|requires reset", re.I)
_ON_THE_CPU = "To run on the CPU instead, set CUDA_VISIBLE_DEVICES= (empty)."
_AFTER_A_FAULT = "Nothing was started. The same command resumes on a sound node."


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


def _listed() -> list[list[str]]:
    """Return nvidia-smi's index, id, name and memory for each GPU, or raise why it cannot tell."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired as error:
        raise RetryableError(f"nvidia-smi does not answer on {node_name()}.\n{_AFTER_A_FAULT}") from error
    except OSError as error:
        if not _DRIVER.exists():
            return []
        raise UnfitError(
            f"{_DRIVER} shows an NVIDIA GPU, and nvidia-smi cannot be run ({error.strerror}). Install the driver's "
            f"tools; in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.\n{_ON_THE_CPU}"
        ) from error
    said = " ".join((answer.stdout + answer.stderr).split())[:300]
    if answer.returncode in _HARDWARE_CODES or _HARDWARE_WORDS.search(answer.stdout + answer.stderr):
        raise RetryableError(f"A GPU of {node_name()} has failed. nvidia-smi says: {said}\n{_AFTER_A_FAULT}")
    if answer.returncode:
        raise UnfitError(
            f"nvidia-smi is installed, and fails with code {answer.returncode}: {said}\n"
            f"Install or load NVIDIA's driver, 580 or newer, and give this process a GPU.\n{_ON_THE_CPU}"
        )
    return [[cell.strip() for cell in line.split(",")] for line in answer.stdout.splitlines()]


def _gpus() -> list[tuple[str, int]]:
    """Return the name and memory of each GPU that CUDA_VISIBLE_DEVICES leaves, or raise why one is missing."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    requested = [entry.strip() for entry in (visible or "").split(",") if entry.strip()]
    if visible is not None and requested[:1] in ([], ["-1"], ["none"], ["NoDevFiles"]):  # the last is Slurm's
        return []
    rows = _listed()
    has_gpus = bool(rows)
    if requested:
        rows = [
            row
            for entry in requested
            for row in (rows[:1] if entry.startswith("MIG-") else rows)
            if entry == row[0] or row[1].startswith(entry) or entry.startswith("MIG-")
        ]
    expected = next((name for name in _EXPECTING if os.environ.get(name, "0") != "0"), None)
    # DeepSpeed's launcher numbers its ranks in this variable, also on a machine that has no GPU.
    named = requested and (has_gpus or not started_by_launcher())
    if not rows and (named or expected):
        name = "CUDA_VISIBLE_DEVICES" if named else expected
        raise UnfitError(
            f"{name}={os.environ[str(name)]} asks for a GPU, and nvidia-smi shows no such one on {node_name()}. "
            f"Correct it, or install NVIDIA's driver and, for a container, its toolkit.\n{_ON_THE_CPU}"
        )
    # A GPU that shares the host's memory, or a MIG slice, reports none.
    return [(row[2], int(row[3]) * 2**20 if row[3].isdigit() else _host_memory()) for row in rows]


def this_machine(must_work: bool = False) -> Machine:
    """Describe this machine. With `must_work`, GPUs that are expected and cannot be used are an error."""
    try:
        gpus = _gpus()
    except TrainerError:
        if must_work:
            raise
        gpus = []  # a login node can check and plan a run
    return Machine(
        processor=platform.machine(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory=_host_memory(),
        gpus=[name for name, _ in gpus],
        gpu_memory=min((memory for _, memory in gpus), default=0),
    )
