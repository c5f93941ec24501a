"""Copy files onto a job's volume or off it, through a short-lived pod that mounts the volume."""

import io
import posixpath
import re
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.cluster.kubernetes import archive, manage, status, task
from trainer.cluster.kubernetes.client import Cluster
from trainer.cluster.kubernetes.payload import FILES, VOLUME, Payload
from trainer.cluster.kubernetes.pod import Object
from trainer.cluster.kubernetes.remote_process import RemoteProcess
from trainer.console import Activity, say, size, warn
from trainer.errors import TrainerError, UnfitError

_ON_VOLUME = re.compile(r"([^/:]+):(?!//)(.*)", re.DOTALL)
_LOCK = "/dev/shm/copy.lock"
# The pod ends by itself once no copy holds the lock, so that it never keeps the volume from a job on another node.
_IDLE = f"sleep 120; flock {_LOCK} true"
_START_SECONDS = 1800  # for a volume to be made, and the image to be pulled
_NO_IMAGE = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_BUFFER_BYTES = 2**20


def split(source: str, target: str) -> tuple[str, str, bool]:
    """Return the job's name, the path on its volume, and whether that is the target."""
    remote_source, remote_target = _ON_VOLUME.fullmatch(source), _ON_VOLUME.fullmatch(target)
    remote = remote_source or remote_target
    if remote is None or (remote_source and remote_target):
        raise UnfitError(
            "Write one of SOURCE and TARGET as NAME:PATH, on the volume of the job NAME, and the other as a path on "
            "this machine, with ./ before it if it has a colon:\n"
            "  trainer k8s cp data mine:data\n  trainer k8s cp mine:runs/mine/final final"
        )
    local = source if remote_target else target
    if not local or "://" in local:
        raise UnfitError(f'"{local}" is not a path on this machine. Name a file or a folder here.')
    if remote_target and not Path(source).expanduser().exists():
        raise UnfitError(f"There is no file or folder {source}.")
    return remote[1], remote[2], remote is remote_target


def copy(cluster: Cluster, source: str, target: str, default_image: str, **options: Any) -> None:
    """Copy `source` to `target`, one of which is NAME:PATH. `options` are those of a Task."""
    name, path, is_upload = split(source, target)
    helper = task.Task(name, ["cp"], gpus=0, cpus=0.1, memory_gib=1, **options)
    owner = task.find_owner(cluster, name)
    base = task.base_of(
        cluster,
        helper,
        owner,
        Payload(name, [], {}, [], variables=[], uses_google=False),
        default_image,
        may_create_claim=is_upload,
    )
    task.require_volume(helper, base)
    on_volume = _path_in_pod(path, base.template["spec"])
    local = Path(source if is_upload else target).expanduser()
    with _running_pod(cluster, helper, base) as pod:
        if is_upload:
            local_name = Path(posixpath.abspath(local)).name
            if _means_inside(path) or on_volume == PurePosixPath(VOLUME):
                on_volume /= local_name
            transfer = _start(cluster, pod, "receive", str(on_volume), local_name)
            copied = f"{name}:{_upload(transfer, local)}"
        else:
            if _means_inside(target):
                local /= on_volume.name
            transfer = _start(cluster, pod, "send", str(on_volume))
            copied = _download(transfer, local, on_volume.name)
    say(f"Copied {size(transfer.total)} to {copied}")


def _means_inside(target: str) -> bool:
    """Tell whether a target is the folder to copy into, and not the name of the copy itself."""
    return target.rpartition("/")[2] in ("", ".", "..")


def _path_in_pod(path: str, spec: Object) -> PurePosixPath:
    whole = PurePosixPath(posixpath.normpath(posixpath.join(VOLUME, path)))
    temporary = [volume["name"] for volume in spec["volumes"] if volume.keys() & {"emptyDir", "configMap", "secret"}]
    mounts = [mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"] if mount["name"] not in temporary]
    if path.startswith("~") or not any(whole.is_relative_to(mount) for mount in mounts):
        raise UnfitError(f'"{path}" is not on a volume. Name a relative path, or one under {" or ".join(mounts)}.')
    return whole


@contextmanager
def _running_pod(cluster: Cluster, helper: task.Task, base: task.Base) -> Iterator[str]:
    """Start the pod, yield its name, and delete it."""
    job = task.job_of(cluster, helper, base, has_files=True)
    job["spec"] |= {"backoffLimit": 0, "activeDeadlineSeconds": 24 * 3600, "ttlSecondsAfterFinished": 60}
    spec = job["spec"]["template"]["spec"]
    spec["terminationGracePeriodSeconds"] = 1
    spec["containers"][0] |= {"command": ["sh", "-c"], "args": [_IDLE], "env": []}
    job = task.create(cluster, job, base, {"archive.py": Path(archive.__file__).read_text(encoding="utf-8")})
    try:
        yield _wait_for_pod(cluster, job)
    finally:
        with suppress(UnfitError):  # it goes by itself, and an error that led here is the one to show
            cluster.delete("Job", job["metadata"]["name"])


def _wait_for_pod(cluster: Cluster, job: Object) -> str:
    began, told = time.monotonic(), ""
    while True:
        pods = manage.pods_of(cluster, job)
        if pods and pods[-1]["status"]["phase"] == "Running":
            return str(pods[-1]["metadata"]["name"])
        waited = time.monotonic() - began
        is_lost = any(map(_cannot_start, pods)) or waited > _START_SECONDS
        if is_lost or waited > 10:
            found = status.status(cluster, job["metadata"]["name"])
            reasons = "".join(f"\n  {reason}" for part in (found, *found["pods"]) for reason in part["reasons"])
            if is_lost:
                raise UnfitError(f"The pod that mounts the volume does not start, so nothing was copied.{reasons}")
            if reasons != told:
                say(f"Waiting for the pod that mounts the volume.{reasons}")
                told = reasons
        time.sleep(0.5 if waited < 10 else 2)


def _cannot_start(pod: Object) -> bool:
    states = [container["state"] for container in pod["status"].get("containerStatuses", [])]
    lacks_image = any(state.get("waiting", {}).get("reason") in _NO_IMAGE for state in states)
    return lacks_image or pod["status"]["phase"] in manage.ENDED


class _Transfer(RemoteProcess):
    """The pod's end of a copy, which shows how far that has come."""

    total = 0

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self.activity = Activity("Copying")

    def expect(self, total: int) -> None:
        self.total = total
        say(f"Copying {size(total)}.")

    def count(self, transferred: int) -> None:
        super().count(transferred)
        if self.total:
            done = min(self.transferred, self.total)
            self.activity.show(f"{size(done)} of {size(self.total)} ({done / self.total:.0%})")

    def require_success(self) -> None:
        succeeded, lines = self.wait()
        if not succeeded:
            cause = lines[-1] if lines else "The connection to the pod was lost. Run the command again."
            raise TrainerError(f"The copy has failed on the volume: {cause}")
        for line in lines:
            warn(line)


def _start(cluster: Cluster, pod: str, *words: str) -> _Transfer:
    return _Transfer(cluster.execute(pod, "trainer", ["flock", _LOCK, "python", f"{FILES}/archive.py", *words]))


def _upload(transfer: _Transfer, source: Path) -> str:
    """Send `source` to the pod, and return the path of the copy."""
    stream = io.BufferedWriter(transfer, _BUFFER_BYTES)
    with transfer, transfer.activity, _explaining():
        with suppress(BrokenPipeError):  # the pod says why it has hung up
            archive.send(source, stream, warn, transfer.expect)
        transfer.require_success()
        return transfer.readall().decode(errors="replace").rstrip("\n")


def _download(transfer: _Transfer, target: Path, name: str) -> str:
    """Receive what the pod sends, and return the path of the copy."""
    stream = io.BufferedReader(transfer, _BUFFER_BYTES)
    with transfer, transfer.activity, _explaining():
        try:
            copied = archive.receive(stream, target, name, transfer.expect)
        except tarfile.ReadError:  # the stream has ended early, and the pod says why
            transfer.require_success()
            raise
        transfer.require_success()
    return str(copied)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (archive.CopyError, OSError, tarfile.TarError) as error:
        raise TrainerError(f"The copy has failed on this machine: {error}") from error
