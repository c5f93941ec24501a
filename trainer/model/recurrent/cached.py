"""Take a scan's first states from the prefix cache, and leave there those from which other micro-batches go on."""

import torch
from torch import Tensor

from trainer.batching.tree import Level, fork_order
from trainer.model.attention.forest import Paths
from trainer.model.attention.kernels import to_device


def initial_states(paths: Paths, *inputs: Tensor) -> Tensor | None:
    """Return the states that the first level's `parents` number, or None where all are zero."""
    return None if paths.cache is None else paths.cache.initial_states((paths.cache.layer, "scan"), *inputs)


def write_states(paths: Paths, found: list[Level], at_forks: list[Tensor], output: Tensor) -> Tensor:
    """Keep the states `at_forks`, which come level by level, and return the scan's `output`."""
    if paths.cache is None or not at_forks:
        return output
    states = torch.cat(at_forks).index_select(0, to_device(fork_order(found), output.device))
    return paths.cache.write_states((paths.cache.layer, "scan"), states, output)
