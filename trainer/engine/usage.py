"""How much of its device a rank uses."""

import resource
import sys

import torch

from trainer.engine.distributed.world import World
from trainer.engine.job import Job
from trainer.plan.gpus import peak_operations
from trainer.run.metrics import Line


def peak_gib(world: World) -> float:
    """Return the peak of tensors on a GPU, or on a CPU of the process, whose libraries take most of a gibibyte."""
    if world.device.type == "cuda":
        return torch.cuda.max_memory_allocated(world.device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def gpu_metrics(line: Line, job: Job, world: World) -> Line:
    """Return what a step's line gains on a GPU."""
    if not job.machine.gpus:
        return {}
    metrics = {"tokens_per_second": line["tokens"] / line["seconds"], "peak_gib": peak_gib(world)}
    peak = peak_operations(job.machine.gpus[0]) if job.choices.dtype == "bf16" else None
    if peak:
        metrics["mfu"] = line["operations"] / line["seconds"] / (peak * world.size)
    return metrics
