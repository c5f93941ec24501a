"""The command lines of the two launchers."""

import os
import socket
import sys
from pathlib import Path

from trainer.launch.topology import Topology

RANK_MODULE = "trainer.cli.rank"
_MEETING_SECONDS = 3600  # another node may still wait for a machine, or be fetching the image or the model


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launcher_command(launcher: str, topology: Topology, folder: Path) -> list[str]:
    """`folder` takes the hostfile, which keeps DeepSpeed from reading the machine's own."""
    if topology.nodes > 1:
        address, port = os.environ["PET_MASTER_ADDR"], os.environ.get("PET_MASTER_PORT", "29500")
    else:
        address, port = "127.0.0.1", str(_free_port())
    if launcher == "torchrun":
        flags = [f"--nnodes={topology.nodes}", f"--nproc-per-node={topology.local_ranks}", "--rdzv-backend=static"]
        flags.append(f"--rdzv-conf=timeout={_MEETING_SECONDS}")
        start = ["-m", "torch.distributed.run", *flags]
    else:
        hostfile = folder / "hostfile"
        hostfile.write_text("".join(f"node-{node} slots={topology.local_ranks}\n" for node in range(topology.nodes)))
        flags = [f"--hostfile={hostfile}", "--no_ssh", "--no_local_rank", "--quiet"]
        start = ["-m", "deepspeed.launcher.runner", *flags]
    where = [f"--node_rank={topology.node_rank}", f"--master_addr={address}", f"--master_port={port}"]
    return [sys.executable, *start, *where, "--module", RANK_MODULE]
