"""The log of one node of a job, followed from pod to pod as the job restarts."""

import re
import time
from collections.abc import Iterator

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from trainer.cluster.kubernetes import manage, task
from trainer.cluster.kubernetes.client import AbsentError, Cluster, NoRightsError, RefusedError, UnreachableError
from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.status import pod_reasons
from trainer.console import say, warn
from trainer.errors import UnfitError

_POLL_SECONDS, _OUTAGE_SECONDS = 1, 60
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+(Z|[-+][\d:]+)")


def lines(cluster: Cluster, name: str, node: int, follow: bool, tail: int | None) -> Iterator[bytes]:
    job = manage.require_job(cluster, name)
    nodes = manage.node_count(job)
    if node >= nodes:
        raise UnfitError(f"--node is {node}, and {name} has {nodes} node(s), counted from 0.")
    pods = _pods_of_node(cluster, job, node)
    log, told = _NodeLog(cluster, name, node, follow, tail, earlier=pods[:-1]), None
    while True:
        next_look = time.monotonic() + _POLL_SECONDS
        state = manage.state_of(job)
        yield from log.read(pods)
        obstacle = log.obstacle(state, pods)
        if not follow or state in manage.ENDED:
            break
        if obstacle and obstacle != told:
            say(f"Waiting for {name}. {obstacle}")
        told = obstacle
        # A stream that has lasted is taken up again at once, since a deleted pod's log is gone within a second.
        time.sleep(max(0.0, next_look - time.monotonic()))
        found, pods = _look_again(cluster, name, node)
        if found is None:
            say(f"{name} has been deleted.")
            return
        job = found
    if log.failure:
        raise log.failure
    if not log.has_begun:
        raise UnfitError(
            f"{name} has no log. {obstacle}\n`trainer k8s status {name}` may say more, and --saved shows the "
            "logs of earlier starts."
        )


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


@retry(
    retry=retry_if_exception_type(UnreachableError),
    wait=wait_fixed(_POLL_SECONDS),
    stop=stop_after_delay(_OUTAGE_SECONDS),
    reraise=True,
)
def _look_again(cluster: Cluster, name: str, node: int) -> tuple[Object | None, list[Object]]:
    """Return the job and this node's pods. Whatever has cut the stream may cut these requests too, for a while."""
    job = manage.find_job(cluster, name)
    return job, _pods_of_node(cluster, job, node) if job else []


def _pods_of_node(cluster: Cluster, job: Object, node: int) -> list[Object]:
    return [pod for pod in manage.pods_of(cluster, job) if manage.node_rank(pod) == node]


def _has_started(pod: Object) -> bool:
    return any("waiting" not in container["state"] for container in pod["status"].get("containerStatuses", []))


class _NodeLog:
    """The logs of a node's pods, each to its end, but for the `earlier` ones."""

    def __init__(
        self, cluster: Cluster, name: str, node: int, follow: bool, tail: int | None, earlier: list[Object]
    ) -> None:
        self._cluster, self._name, self._node, self._follow, self._tail = cluster, name, node, follow, tail
        self._current: _PodLog | None = None
        self._passed = {pod["metadata"]["uid"] for pod in earlier}
        self.has_begun = False

    @property
    def failure(self) -> UnfitError | None:
        return self._current.failure if self._current else None

    def read(self, pods: list[Object]) -> Iterator[bytes]:
        """Yield what is new in these pods, which come oldest first."""
        by_uid = {pod["metadata"]["uid"]: pod for pod in pods}
        for uid, pod in by_uid.items():
            if uid in self._passed or not _has_started(pod):
                continue
            if self._current is None or self._current.uid != uid:
                self._leave_pod()
                if self.has_begun:
                    say(f"{self._name} has restarted, in a new pod.")
                self._current = _PodLog(uid, None if self.has_begun else self._tail)
                self.has_begun = True
            yield from self._current.read(self._cluster, pod, self._follow)
        if self._current and self._current.uid not in by_uid:
            self._leave_pod()

    def obstacle(self, state: str, pods: list[Object]) -> str | None:
        """Say why there is no log to read just now."""
        if not pods or pods[-1]["metadata"]["uid"] in self._passed:
            return f"It is {state.lower()}, and has no pod."
        if not _has_started(pods[-1]):
            return " ".join(pod_reasons(pods[-1])) or "Its pod has not started yet."
        return f"Its log cannot be read. {self.failure}" if isinstance(self.failure, RefusedError) else None

    def _leave_pod(self) -> None:
        if self._current is None:
            return
        if self._current.is_cut_short:
            saved = f"trainer k8s logs {self._name} --node {self._node} --saved"
            warn(f"the pod's log broke off, so its last lines may be missing here. `{saved}` prints a run's own copy.")
        self._passed.add(self._current.uid)
        self._current = None


class _PodLog:
    """Read one pod's log with no line lost or repeated, by its time stamps, since servers end long streams at will."""

    def __init__(self, uid: str, tail: int | None) -> None:
        self.uid, self._tail, self._done = uid, tail, False
        self._shown = b""  # the last line's time stamp; the kubelet gives them all one width, so they sort
        self.failure: UnfitError | None = None  # of the last reading. A proxy may cut a stream, and a node may be lost
        self.is_cut_short = False  # a reading has failed, and none since has found the log

    def read(self, cluster: Cluster, pod: Object, follow: bool) -> Iterator[bytes]:
        if self._done:
            return
        self.failure = None
        try:
            yield from self._new_lines(cluster, pod, follow)
        except AbsentError:  # it has been deleted a moment ago
            return
        except NoRightsError:
            raise
        except (UnreachableError, RefusedError) as error:
            self.failure = error
            is_cleared_away = isinstance(error, RefusedError) and "deletionTimestamp" in pod["metadata"]
            self.is_cut_short |= not is_cleared_away  # the stream before may have had all of it
            return
        self._done = pod["status"]["phase"] in manage.ENDED

    def _new_lines(self, cluster: Cluster, pod: Object, follow: bool) -> Iterator[bytes]:
        since = self._shown
        query: Object = {"container": pod["spec"]["containers"][0]["name"], "follow": follow, "timestamps": True}
        if since:
            query["sinceTime"] = since.decode()  # which gives the last line again
        elif self._tail is not None:
            query["tailLines"] = self._tail
        for line in cluster.log(pod["metadata"]["name"], query):
            stamp, _, text = line.partition(b" ")
            if not _STAMP.fullmatch(stamp):
                yield line  # the kubelet's own words
                continue
            self.is_cut_short = False
            if stamp > since:
                self._shown = stamp
                yield text
