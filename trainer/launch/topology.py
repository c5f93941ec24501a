"""How many ranks there are, and where: from a launcher's variables, Kubeflow's, or the flags."""

import os
from dataclasses import dataclass

from trainer.console import started_by_launcher
from trainer.errors import UnfitError


@dataclass(frozen=True)
class Topology:
    nodes: int
    local_ranks: int
    node_rank: int = 0

    @property
    def ranks(self) -> int:
        return self.nodes * self.local_ranks


def _number(name: str, default: int) -> int:
    value = os.environ.get(name, str(default))
    if not value.isdigit():
        raise UnfitError(f'{name} is "{value}"; expected a whole number. Elastic ranges are not supported.')
    return int(value)


def find_topology(nproc: int | None, gpus: int) -> Topology:
    """Return the layout of the ranks. By default a node has one for each of its `gpus`."""
    if started_by_launcher():
        ranks = _number("WORLD_SIZE", 1)
        local = _number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", ranks))
        if nproc not in (None, local):
            raise UnfitError(f"--nproc is {nproc}, and the launcher started {local} ranks here. Leave --nproc out.")
        topology = Topology(ranks // local, local, _number("RANK", 0) // local)
    else:
        injected = os.environ.get("PET_NPROC_PER_NODE", "auto")
        local = nproc or (int(injected) if injected.isdigit() else max(1, gpus))
        topology = Topology(_number("PET_NNODES", 1), local, _number("PET_NODE_RANK", 0))
        if topology.nodes > 1 and not os.environ.get("PET_MASTER_ADDR"):
            raise UnfitError(f"PET_NNODES is {topology.nodes}. Set PET_MASTER_ADDR to the first node's address too.")
    if 0 < gpus < topology.local_ranks:
        raise UnfitError(f"{topology.local_ranks} ranks were asked for, and there are {gpus} GPUs. Lower --nproc.")
    return topology
