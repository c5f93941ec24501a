"""The logs of a run: one file for each start of each node, named so that they sort by time."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from trainer.errors import UnfitError
from trainer.storage import buckets

FOLDER = "logs"
EARLIER_START = "The last start here"  # begins the line in which a start says how the one before it died
_OWN_LINE = re.compile(rf"{EARLIER_START}|^recipe-trainer \S+: \S+ starts on ")  # starts within a second share a log
_NATIVE_ERROR = re.compile(r"CUDA error|NCCL (error|WARN)|Watchdog caught|what\(\):|Fatal Python error")
_NAME = re.compile(r"\d{8}-\d{6}-node-(\d+)\.log")


def log_path(run: Path, node: int, began: float) -> Path:
    return run / FOLDER / f"{datetime.fromtimestamp(began, UTC):%Y%m%d-%H%M%S}-node-{node}.log"


def is_count(name: str) -> bool:
    """Tell whether a path within a run is a count of deaths."""
    return re.fullmatch(rf"{FOLDER}/deaths-[\w-]+\.json", name) is not None


def is_ours(name: str) -> bool:
    """Tell whether a path within a run is a log or a count, and not another file in the same folder."""
    folder, _, file = name.partition("/")
    return is_count(name) or (folder == FOLDER and _NAME.fullmatch(file) is not None)


def _of_node(names: Iterable[str], node: int | None) -> list[str]:
    return sorted(found[0] for found in map(_NAME.fullmatch, names) if found and node in (None, int(found[1])))


def saved_lines(run: str, node: int | None, starts: int | None, tail: int | None) -> Iterator[bytes]:
    """Yield the logs of a run directory or an `output.remote`, the oldest first, each under its name."""
    remote = buckets.Folder(f"{run.rstrip('/')}/{FOLDER}", "RUN") if buckets.is_url(run) else None
    folder = Path(run).expanduser() / FOLDER
    names = _of_node(remote.list() if remote else (path.name for path in folder.glob("*.log")), node)
    if not names:
        raise UnfitError(f"{run} has no log{'' if node is None else f' of node {node}'}. Name a run that has started.")
    for name in names[-starts if starts else 0 :]:
        lines = (remote.read(name) if remote else (folder / name).read_bytes()).splitlines()
        yield f"==> {FOLDER}/{name} <==".encode()
        yield from lines if tail is None else lines[max(0, len(lines) - tail) :]


def telling_line(log: Path, offset: int, or_last: bool) -> str | None:
    """Return the first error that NCCL, CUDA or the C++ runtime printed, which no Python exception may have carried.

    The start's own output begins at byte `offset`.
    """
    try:
        lines = [line for line in log.read_bytes()[offset:].decode(errors="replace").splitlines() if line]
    except OSError:
        return None
    lines = [line for line in lines if not _OWN_LINE.search(line)]
    found = next(filter(_NATIVE_ERROR.search, lines), lines[-1] if or_last and lines else None)
    return found and found.strip()[:500]
