"""The ranks of a run, and the few things that they tell each other beside gradients."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.engine.distributed.rendezvous import meet
from trainer.engine.job import Job
from trainer.errors import UnfitError
from trainer.launch.child import CALL_VARIABLE
from trainer.launch.control import SLOW_SECONDS
from trainer.launch.watch import Watch
from trainer.plan.strategies import sharding_of

T = TypeVar("T")


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    store: Any = None
    host_group: Any = None  # gloo, so that agreeing on a number never waits for a GPU
    timeout: timedelta | None = None  # of every process group

    @classmethod
    @contextmanager
    def join(cls, job: Job, watch: Watch) -> Iterator["World"]:
        device = _device(job)
        watch.computes_on_cpu = device.type == "cpu"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = job.choices.dtype != "fp32"
        # On a CPU this costs nothing, and without it threads add into an index in any order.
        torch.use_deterministic_algorithms(job.recipe.execution.deterministic or device.type == "cpu")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if job.ranks == 1 and not sharding_of(job.choices.strategy).optimizer:
            yield cls(0, 1, device)
            return
        # The watch notices a hang first, and can say so.
        timeout = timedelta(seconds=2 * max(SLOW_SECONDS, job.recipe.execution.timeout_seconds))
        prefix = "/".join(["trainer", *(os.environ.get(n, "0") for n in ("TORCHELASTIC_RESTART_COUNT", CALL_VARIABLE))])
        with meet(prefix, timeout, watch, job.recipe.execution.timeout_seconds) as (store, rank, size):
            if size != job.ranks:
                raise UnfitError(f"{job.ranks} ranks were expected, and the launcher started {size}.")
            on_gpu = device.type == "cuda"
            with watch.expecting_progress("waiting for the other ranks", timeout.total_seconds()):
                dist.init_process_group(
                    "nccl" if on_gpu else "gloo",
                    store=store,
                    rank=rank,
                    world_size=size,
                    timeout=timeout,
                    device_id=device if on_gpu else None,
                )
                host_group = dist.new_group(backend="gloo", timeout=timeout)
            yield cls(rank, size, device, store, host_group, timeout)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def total(self, values: list[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.total([0])

    def largest(self, value: int) -> int:
        return int(self._reduce([value], dist.ReduceOp.MAX)[0])

    def _reduce(self, values: list[float], operation: Any) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, group=self.host_group)
        return tensor.tolist()

    def from_main(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def from_all(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def stop_requested(self, own_signal: int) -> bool:
        """Whether any rank has been signalled, without waiting for the others."""
        if self.size > 1 and own_signal:
            self.store.set("stop", "1")
        return bool(own_signal) or (self.size > 1 and self.store.check(["stop"]))


def _device(job: Job) -> torch.device:
    if not job.machine.gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnfitError(
            f"nvidia-smi shows {job.machine.gpus[0]}, and torch {torch.__version__} cannot use it. It needs its CUDA "
            "build and driver 580 or newer.\nTo train on the CPU instead, set CUDA_VISIBLE_DEVICES= (empty)."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # for a model's own attention: see `sdpa_backends`
    if job.choices.dtype == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UnfitError(f"{job.machine.gpus[0]} has no bf16 arithmetic. Set model.dtype=fp32.")
    return device
