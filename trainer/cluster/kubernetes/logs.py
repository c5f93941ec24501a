"""The log of one node of a job, followed from pod to pod as the job restarts."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress

from trainer.cluster.kubernetes import manage, task
from trainer.cluster.kubernetes.client import AbsentError, Cluster, UnreachableError
from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.status import pod_reasons
from trainer.console import say
from trainer.errors import UnfitError

_POLL_SECONDS = 1
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+(Z|[-+][\d:]+)")


def lines(cluster: Cluster, name: str, node: int, follow: bool, tail: int | None) -> Iterator[bytes]:
    job = manage.require_job(cluster, name)
    nodes = manage.node_count(job)
    if node >= nodes:
        raise UnfitError(f"--node is {node}, and {name} has {nodes} node(s), counted from 0.")
    readers: dict[str, _Reader] = {}
    told = None
    while True:
        state = manage.state_of(job)
        pod = next((pod for pod in reversed(manage.pods_of(cluster, job)) if manage.node_rank(pod) == node), None)
        last_look = not follow or state in manage.ENDED
        if pod is not None and _has_started(pod):
            uid = pod["metadata"]["uid"]
            if uid not in readers:
                if readers:
                    say(f"{name} has restarted, in a new pod.")
                readers[uid] = _Reader(None if readers else tail)
            yield from readers[uid].read(cluster, pod, follow)
        else:
            cause = f"It is {state.lower()}, and has no pod."
            if pod:
                cause = " ".join(pod_reasons(pod)) or "Its pod has not started yet."
            if last_look and not readers:
                raise UnfitError(
                    f"{name} has no log. {cause}\n`trainer k8s status {name}` may say more, and --saved shows the "
                    "logs of earlier starts."
                )
            if cause != told and not last_look:
                say(f"Waiting for {name}. {cause}")
                told = cause
        if last_look:
            return
        time.sleep(_POLL_SECONDS)
        found = manage.find_job(cluster, name)
        if found is None:
            say(f"{name} has been deleted.")
            return
        job = found


def saved_lines(cluster: Cluster, name: str, node: int, tail: int | None) -> Iterator[bytes]:
    """Yield the logs of all starts, which a short-lived Job reads from the run's volume or its output.remote."""
    run = manage.run_of(manage.require_job(cluster, name))
    if run is None:
        raise UnfitError(f"{name} does not say where its run is. Try: trainer k8s run {name} -f -- logs runs/NAME")
    words = ["logs", f"--node={node}", *([] if tail is None else [f"--tail={tail}"]), "--", run]
    reader = task.start(cluster, task.Task(name, words, cpus=0.1, memory_gib=1), "")["metadata"]["name"]
    try:
        yield from lines(cluster, reader, 0, follow=True, tail=None)
        if manage.state_of(manage.require_job(cluster, reader)) == "Failed":
            raise UnfitError(f"The saved logs of {name} cannot be read; the reason is above.")
    finally:
        manage.delete(cluster, reader)


def _has_started(pod: Object) -> bool:
    return any("waiting" not in container["state"] for container in pod["status"].get("containerStatuses", []))


class _Reader:
    """Read one pod's log with no line lost or repeated, by its time stamps, since servers end long streams at will."""

    def __init__(self, tail: int | None) -> None:
        self._tail, self._done = tail, False
        self._shown = b""  # the last line's time stamp; the kubelet gives them all one width, so they sort

    def read(self, cluster: Cluster, pod: Object, follow: bool) -> Iterator[bytes]:
        if self._done:
            return
        self._done, since = pod["status"]["phase"] in manage.ENDED, self._shown
        query: Object = {"container": pod["spec"]["containers"][0]["name"], "follow": follow, "timestamps": True}
        if since:
            query["sinceTime"] = since.decode()
        elif self._tail is not None:
            query["tailLines"] = self._tail
        # The pod may have been deleted a moment ago, and a proxy may cut a stream that is silent. The next look at the
        # job tells whether the cluster is really out of reach.
        passing: list[type[Exception]] = [AbsentError, UnreachableError] if follow and not self._done else [AbsentError]
        with suppress(*passing):
            for line in cluster.log(pod["metadata"]["name"], query):
                stamp, _, text = line.partition(b" ")
                if not _STAMP.fullmatch(stamp):
                    yield line  # the kubelet's own words
                elif stamp > since:
                    self._shown = stamp
                    yield text
