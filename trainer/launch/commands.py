"""The command lines of the two launchers."""

import os
import socket
import sys
from pathlib import Path

from trainer.launch.topology import Topology

RANK_MODULE = "trainer.cli.rank"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _rendezvous_address(topology: Topology) -> tuple[str, str]:
    if topology.nodes > 1:
        return os.environ["PET_MASTER_ADDR"], os.environ.get("PET_MASTER_PORT", "29500")
    return "127.0.0.1", str(_free_port())


def launcher_command(launcher: str, topology: Topology, folder: Path) -> list[str]:
    """Return the launcher's command. DeepSpeed gets a hostfile in `folder`, so that it does not read the machine's."""
    return _torchrun(topology) if launcher == "torchrun" else _deepspeed(topology, folder)


def _torchrun(topology: Topology) -> list[str]:
    """Return a command with which each node's torchrun stands alone, and only the ranks meet.

    Pods restart one by one. Had the torchruns met first, a new one on the first node would wait for the others to meet
    it again, while their ranks, started in between, waited for its ranks.
    """
    alone = ["--nnodes=1", "--node_rank=0", "--master_addr=127.0.0.1", f"--master_port={_free_port()}"]
    start = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=static", *alone]
    start.append(f"--nproc-per-node={topology.local_ranks}")
    if topology.nodes == 1:
        return [*start, "--module", RANK_MODULE]
    address, port = _rendezvous_address(topology)
    numbered = f'exec env RANK=$(({topology.node_rank * topology.local_ranks} + LOCAL_RANK)) "$@"'
    variables = [f"WORLD_SIZE={topology.ranks}", f"MASTER_ADDR={address}", f"MASTER_PORT={port}"]
    variables += [f"GROUP_RANK={topology.node_rank}", f"GROUP_WORLD_SIZE={topology.nodes}"]
    variables.append("TORCHELASTIC_USE_AGENT_STORE=False")
    return [*start, "--no-python", "sh", "-c", numbered, "sh", *variables, sys.executable, "-u", "-m", RANK_MODULE]


def _deepspeed(topology: Topology, folder: Path) -> list[str]:
    address, port = _rendezvous_address(topology)
    hostfile = folder / "hostfile"
    hostfile.write_text("".join(f"node-{node} slots={topology.local_ranks}\n" for node in range(topology.nodes)))
    flags = [f"--hostfile={hostfile}", "--no_ssh", "--no_local_rank", "--quiet"]
    where = [f"--node_rank={topology.node_rank}", f"--master_addr={address}", f"--master_port={port}"]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *flags, *where, "--module", RANK_MODULE]
