"""Find the network interface that this node's ranks should listen on."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def interface_towards(host: str) -> str | None:
    """Return the interface over which this node reaches `host`, the first node.

    Left alone, gloo listens on whatever the host name resolves to, which is often a loopback address.
    """
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # this picks a route, and sends nothing
        own = probe.getsockname()[0]
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", address[0]):
        with suppress(OSError):  # the first node's name for itself, which is of no use to the others
            routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
            return next((route[0] for route in routes if route[1] == "00000000"), None)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), None)
