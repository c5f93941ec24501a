"""All that surrounds one start of a run, however it ends: the lock, the log, the count of deaths and the stores."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from huggingface_hub import constants

from trainer import errors
from trainer.console import is_first_rank, say, started_by_launcher, warn
from trainer.environment import node_name
from trainer.launch.outcome import Outcome
from trainer.launch.tee import Tee
from trainer.launch.topology import Topology
from trainer.recipe.schema import Recipe
from trainer.run import directory, logs
from trainer.run.deaths import Deaths
from trainer.run.manifest import require_manifest
from trainer.sync.bucket import BucketStore
from trainer.sync.hub import HubStore
from trainer.sync.mirror import Mirror
from trainer.sync.store import RunStore, StoredRun
from trainer.version import __version__

LOCK_SECONDS = 900  # longer than a pod may take to save, or a rank to notice that its peers are gone


def _stores(run: Path, recipe: Recipe) -> list[RunStore]:
    """List the places that keep a copy of the run. The bucket comes first, since it has all of it."""
    output = recipe.output
    stores: list[RunStore] = []
    if output.remote:
        stores.append(BucketStore(run, output.remote, output.keep))
    if output.hub_repo and constants.HF_HUB_OFFLINE:
        warn(f"HF_HUB_OFFLINE is set, so {output.hub_repo} is not used. To upload the run later: trainer push {run}")
    elif output.hub_repo:
        stores.append(HubStore(run, output.hub_repo, output.hub_private))
    return stores


class Attempt:
    """Holds what one start needs, from `open` until `close`. Only the leading process takes the lock and uploads."""

    def __init__(self, recipe: Recipe, topology: Topology) -> None:
        self.run, self._recipe = Path(recipe.output.dir).expanduser(), recipe
        self.is_main = topology.node_rank == 0 and is_first_rank()
        self._mirrors: list[Mirror] = []
        self._node, self._has_peers = topology.node_rank, topology.nodes > 1 or started_by_launcher()
        self._is_scheduled = topology.nodes > 1 or "PET_NNODES" in os.environ
        self._who = f"rank-{os.environ.get('RANK', 0)}" if started_by_launcher() else f"node-{self._node}"
        self._deaths = Deaths(self.run, self._who)
        # A launcher's ranks on one node share a log, which they name by their common parent's start.
        began = psutil.Process(os.getppid()).create_time() if started_by_launcher() else time.time()
        self._log = logs.log_path(self.run, self._node, began)
        self._tee: Tee | None = None
        folder = self._log.parent.absolute()
        self._new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]

    def open(self, held: ExitStack, restart: bool, require_same: Callable[[RunStore, StoredRun], None]) -> None:
        """Take the lock, begin the log, fetch the run and count this start. `held` then keeps the lock.

        `require_same` may refuse a store's run before it is fetched.
        """
        if self.is_main:
            self._lock(held)
        with directory.writing(self.run):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._tee = Tee(self._log, f"recipe-trainer {__version__}: {self._who} starts on {node_name()}")
        held.callback(self._deaths.end, errors.FAILED, "")  # for a caller that leaves without `close`
        held.callback(self._tee.close)
        try:
            if self.is_main:
                self._mirrors = [Mirror(store) for store in _stores(self.run, self._recipe)]
            for mirror in self._mirrors:
                mirror.open(restart, require_same)
        finally:  # after the fetch, which brings the count to an empty disk
            with directory.writing(self.run):
                self._deaths.begin(self._log, restart, self._has_peers)
        for mirror in self._mirrors:
            mirror.start()

    def _lock(self, held: ExitStack) -> None:
        """Take the run's lock. Under a scheduler its holder is a lost or dying node, so wait for that to let go."""
        try:
            held.enter_context(directory.locked(self.run))
        except directory.InUseError:
            if not self._is_scheduled:
                raise
            say(f"{self.run} is locked, as by a lost node. Waiting up to {LOCK_SECONDS / 60:g} minutes for it.")
            try:
                held.enter_context(directory.locked(self.run, LOCK_SECONDS))
            except directory.InUseError:
                self._deaths = Deaths(self.run, "lock")  # the holder's own count is not ours to change
                self._log.parent.mkdir(exist_ok=True)
                self._deaths.begin(None)
                raise errors.RetryableError(
                    f"{self.run} is still locked, by a lost node or by another job with this output.dir.\n"
                    "Power that node off, or stop that job; the same command then resumes."
                ) from None

    def set_aside(self) -> None:
        """Move the earlier run out of the way, here and in the stores."""
        for mirror in self._mirrors:
            mirror.store.set_aside()
        directory.set_aside(self.run)

    def begin_uploads(self) -> None:
        for mirror in self._mirrors:
            mirror.begin()

    def close(self, outcome: Outcome) -> int:
        """Record the end once its message is printed, and return the exit code."""
        if self._tee:
            self._tee.close()
        self._deaths.end(outcome.code, outcome.message)
        code = outcome.code
        if self._mirrors and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # all is safe on the disk, so a person need not wait
        for mirror in self._mirrors:
            code = mirror.finish(code)
        if code == errors.UNFIT and self._tee:
            self._leave_no_trace()
        return code

    def _leave_no_trace(self) -> None:
        """Remove what a refused start has made, unless the directory holds a run."""
        with suppress(errors.UnfitError, OSError):
            require_manifest(self.run)
            return
        with suppress(OSError):
            self._log.unlink(missing_ok=True)
            for folder in self._new_folders:
                if [path.name for path in folder.iterdir()] == [".lock"]:
                    (folder / ".lock").unlink()
                folder.rmdir()
