"""How far a job has come, read from the last line of progress that its first node has printed."""

import re
from collections.abc import Iterable
from contextlib import suppress

from trainer.cluster.kubernetes.client import Cluster
from trainer.cluster.kubernetes.pod import Object
from trainer.errors import UnfitError

_KEYS = ("step", "steps", "loss", "reward", "seconds_left")
_TAIL_LINES = 500
# As engine/progress.py prints it. A run that learns from rewards shows those in place of its loss.
_LINE = re.compile(
    r"step (?P<step>\d+)/(?P<steps>\d+) \[[#.]+\] (?P<measure>loss|reward) (?P<value>-?\d+\.\d+) .*  "
    r"((?P<days>\d+) days?, )?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d) left"
)


def parse_progress(lines: Iterable[str]) -> Object | None:
    """Return what the last line of progress says, with None for what it does not."""
    matches = [match for match in map(_LINE.match, lines) if match]
    if not matches:
        return None
    last = matches[-1]
    hours = 24 * int(last["days"] or 0) + int(last["hours"])
    return dict.fromkeys(_KEYS) | {
        "step": int(last["step"]),
        "steps": int(last["steps"]),
        last["measure"]: float(last["value"]),
        "seconds_left": 3600 * hours + 60 * int(last["minutes"]) + int(last["seconds"]),
    }


def latest_progress(cluster: Cluster, pods: list[Object]) -> Object:
    """Return the progress in the newest of the first node's pods that shows any. `pods` has the oldest first."""
    for pod in reversed(pods):
        query = {"container": pod["spec"]["containers"][0]["name"], "tailLines": _TAIL_LINES}
        with suppress(UnfitError):  # the pod has not started, or its node is out of reach
            lines = cluster.log(pod["metadata"]["name"], query, wait=10)
            if progress := parse_progress(line.decode(errors="replace") for line in lines):
                return progress
    return dict.fromkeys(_KEYS)
