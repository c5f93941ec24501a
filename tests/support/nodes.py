"""Two nodes in network namespaces of their own, joined by one link whose bytes can be counted."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Process, command_line

LINK = "between"
_CLONE_NEWNET = 0x40000000


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextmanager
def two_nodes():
    names = [f"trainer-{os.getpid()}-{node}" for node in range(2)]
    try:
        for name in names:
            _ip("netns", "add", name)
        _ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1])
        for node, name in enumerate(names):
            _ip("-n", name, "address", "add", f"10.99.0.{node + 1}/24", "dev", LINK)
            for device in ("lo", LINK):
                _ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def in_namespace(name, *words):
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    command_line(*words)


def train_on(nodes, *words):
    """Run two ranks on each node, to the end."""
    common = {"MASTER_ADDR": "10.99.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": LINK}
    common |= {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        Process(
            nodes[rank // 2],
            "train",
            *words,
            env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank % 2)},
            target=in_namespace,
        )
        for rank in range(4)
    ]
    return [rank.wait(600).ok() for rank in ranks][0]  # noqa: RUF015
