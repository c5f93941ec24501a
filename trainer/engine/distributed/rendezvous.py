"""Let the ranks meet, and end them all when one of them has been replaced or a node falls silent.

A node that is lost closes no connection, so the others would wait for it, and its replacement for them.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer import errors
from trainer.console import complain, started_by_launcher
from trainer.launch.node import interface_towards
from trainer.launch.outcome import Outcome
from trainer.launch.watch import Watch

POLL_SECONDS = 1
SILENT_SECONDS = 120  # the store answers from a thread of its own, however busy the first rank is
GRACE_SECONDS = 20  # for a rank that is already on its way out, as after a preemption
_REPLACED, _PROGRESS, _HEARTBEATS = "replaced", "progress", "heartbeats"


@contextmanager
def meet(prefix: str, timeout: timedelta, watch: Watch, lost_after: float) -> Iterator[tuple[Any, int, int]]:
    """Yield the ranks' store, this rank, and their number. A rank is lost after `lost_after` seconds of silence."""
    if not started_by_launcher():
        os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")  # DeepSpeed reads these
        yield dist.PrefixStore(prefix, dist.HashStore()), 0, 1
        return
    # A user's torchrun keeps the store itself, and restarts all ranks together.
    is_ours = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    while True:
        server, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(prefix, server)
        if not is_ours or store.add(f"joined/{rank}", 1) == 1:
            break
        complain(f"Rank {rank} replaces one that was lost. Waiting for the other nodes to start again.")
        store.set(_REPLACED, str(rank))
        line = _Line(prefix)
        while line.ask():  # until that store is gone, or a new one has its address
            time.sleep(POLL_SECONDS)
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := interface_towards(os.environ["MASTER_ADDR"])):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    left = threading.Event()
    if is_ours and size > 1:
        threading.Thread(target=_keep_watch, args=(prefix, watch, left), daemon=True).start()
    if size > 1:
        threading.Thread(target=_share_progress, args=(prefix, rank, watch, left), daemon=True).start()
    if size > 1 and rank == 0:
        arguments = (prefix, size, max(SILENT_SECONDS, lost_after), watch, left)
        threading.Thread(target=_watch_heartbeats, args=arguments, daemon=True).start()
    try:
        yield store, rank, size
    finally:
        left.set()


def _connect(prefix: str) -> Any:
    """Open another connection to the store, since a rank's waits block the one that it has."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    client = dist.TCPStore(address, port, timeout=timedelta(seconds=SILENT_SECONDS), wait_for_workers=False)
    return dist.PrefixStore(prefix, client)


def _share_progress(prefix: str, rank: int, watch: Watch, left: threading.Event) -> None:
    """Send this rank's heartbeat and progress to the store, and tell the watch of the others' progress."""
    with suppress(dist.DistError):  # with the store gone, each rank goes by its own progress
        store, reported, seen = _connect(prefix), 0, 0
        while not left.wait(POLL_SECONDS / 2):
            store.add(f"{_HEARTBEATS}/{rank}", 1)
            signs = watch.signs_of_life
            own = int(signs != reported)
            total = store.add(_PROGRESS, own)
            if total - own != seen:
                watch.others_progressed()
            reported, seen = signs, total


def _watch_heartbeats(prefix: str, size: int, seconds: float, watch: Watch, left: threading.Event) -> None:
    """End the first rank once another has been silent for `seconds`. The rest then lose the store, and end too.

    Loading, saving and callbacks may take an hour without progress, so the watch alone would wait that long.
    """
    with suppress(dist.DistError):
        store, beats, silent_ticks = _connect(prefix), [0] * size, [0] * size
        while not left.wait(POLL_SECONDS):  # in ticks, since time in which this process is frozen must not count
            for rank in range(1, size):
                count = store.add(f"{_HEARTBEATS}/{rank}", 0)
                silent_ticks[rank] = silent_ticks[rank] + 1 if count == beats[rank] else 0
                beats[rank] = count
                # At the end the others leave, while the first rank writes the report and waits for nobody.
                if silent_ticks[rank] * POLL_SECONDS > seconds and watch.expects_progress:
                    message = (
                        f"Rank {rank} has been silent for {seconds:g} s: its node or its network is lost.\n"
                        "The same command resumes."
                    )
                    watch.exit(Outcome(code=errors.RETRYABLE, message=message))


class _Line:
    """Asks the store whether a rank was replaced."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._store: Any = None

    def ask(self) -> str | None:
        """Return the rank that was replaced, "" if none was, or None if the store is gone or silent."""
        answers: list[str] = []
        thread = threading.Thread(target=self._ask, args=(answers,), daemon=True)
        thread.start()
        for _ in range(SILENT_SECONDS):  # in ticks, since time in which this process is frozen must not count
            thread.join(1)
        return answers[0] if answers else None

    def _ask(self, answers: list[str]) -> None:
        with suppress(dist.DistError):
            if self._store is None:
                self._store = _connect(self._prefix)
            answers.append(self._store.get(_REPLACED).decode() if self._store.check([_REPLACED]) else "")


def _keep_watch(prefix: str, watch: Watch, left: threading.Event) -> None:
    line = _Line(prefix)
    while not left.wait(POLL_SECONDS):
        if (replaced := line.ask()) != "":
            if not left.wait(GRACE_SECONDS):
                cause = "The first node does not answer" if replaced is None else f"Rank {replaced} has been replaced"
                message = f"{cause}, so all ranks start again.\nThe same command resumes."
                watch.exit(Outcome(code=errors.RETRYABLE, message=message))
            return
