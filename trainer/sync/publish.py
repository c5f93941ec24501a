"""When a run goes to the Hub and comes back from it. The Hub's trouble never ends or stalls a run."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars

from trainer.console import say, size, warn
from trainer.errors import RetryableError, TrainerError, UnfitError
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints, directory
from trainer.run.manifest import read_manifest, require_manifest
from trainer.storage import files, hub
from trainer.sync.hub import RECORDS, Holding, Parcel, Remote, fetching_folder, trouble

# The client itself waits for ever on a server that has stopped answering.
CHECK_SECONDS = 30
STOP_SECONDS = 10
FINISH_SECONDS = 300  # and a second for each SLOWEST_BYTES
SLOWEST_BYTES = 2 * 2**20
_UPLOAD_RETRIES = 2
_MAY_REPLACE = ".replace-on-hub"  # left by --restart, until the new run's first upload


def _look(remote: Remote) -> Holding:
    answer: Future[Holding] = Future()

    def ask() -> None:
        try:
            answer.set_result(remote.look())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer.result(CHECK_SECONDS)


def before_start(recipe: Recipe, run: Path, restart: bool) -> None:
    """Check the rights, and fetch the run where this machine has none. The caller holds the run's lock."""
    if recipe.output.hub_repo is None:
        return
    remote = Remote(recipe.output.hub_repo, recipe.output.hub_private)
    local = None if restart else read_manifest(run)
    if restart:
        run.mkdir(parents=True, exist_ok=True)
        (run / _MAY_REPLACE).touch()
    elif local is None and run.is_dir():
        (run / _MAY_REPLACE).unlink(missing_ok=True)
    try:
        holding = hub.retried(partial(_look, remote), retries=None if local is None else 0)
    except UnfitError:
        raise
    except Exception as error:  # whatever the client raises
        if local is None and not restart and hub.passing_trouble(error) and isinstance(error, HfHubHTTPError):
            raise RetryableError(
                f"{remote.name} may hold a run to resume, and cannot be checked: {trouble(error)}.\n"
                "The same command tries again."
            ) from None
        afresh = " Training starts afresh, and will not replace a run that is there." * (local is None and not restart)
        warn(f"{remote.name} cannot be checked: {trouble(error)}. Each checkpoint tries again.{afresh}")
        return
    if local is None and holding.manifest is not None and not restart:
        _fetch(remote, holding, recipe, run)
    elif objection := remote.objection(holding, run, local.id if local else None):
        if not (run / _MAY_REPLACE).exists():
            raise objection
        say(f"This run will replace what {remote.name} holds. The history of main keeps any result.")
    elif local is not None and holding.step > checkpoints.newest_step(run) and local.status != "finished":
        warn(f"{remote.name} holds this run at step {holding.step:,}. To go on from there, set a new output.dir.")
    elif local is not None and local.status == "finished" and not holding.finished:
        warn(f"{remote.name} lacks this run's result. Upload it with: trainer push {run} --repo {remote.name}")


def _fetch(remote: Remote, holding: Holding, recipe: Recipe, run: Path) -> None:
    assert holding.manifest is not None
    theirs = holding.manifest.recipe
    recipe = directory.with_batch_of(holding.manifest.as_begun(recipe), theirs)
    if lines := directory.recipe_differences(theirs, recipe):
        raise UnfitError(
            f"output.hub_repo: {remote.name} holds a run that differs from this one:\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Go back to its values to resume it, name another repository, or add --restart to replace it."
        )
    run.mkdir(parents=True, exist_ok=True)
    taken = any((run / name).exists() for name in ("checkpoints", "final", *RECORDS))
    if (run / "manifest.json").exists() or (taken and not fetching_folder(run).exists()):
        return  # not ours to overwrite, and opening the directory says so
    say(f"Fetching the run in {remote.name}, at step {holding.step:,}")
    try:
        hub.retried(partial(remote.fetch, holding, run))
    except UnfitError:
        raise
    except Exception as error:
        raise (RetryableError if hub.passing_trouble(error) else UnfitError)(
            f"The run in {remote.name} cannot be fetched: {trouble(error)}.\n"
            "The same command tries again; --restart starts afresh."
        ) from None


def push(run: Path, repo: str | None, private: bool | None, replace: bool, model: Path | None = None) -> str:
    """Upload the run, or with `model` that folder as its result, and return the repository's address."""
    manifest = require_manifest(run)
    output, step = manifest.recipe.output, checkpoints.newest_step(run)
    name = repo or output.hub_repo
    if manifest.smoke:
        raise UnfitError(f"{run} is a smoke run on random weights, and those are never uploaded.")
    if name is None:
        raise UnfitError(f"{run} has no output.hub_repo. Name a repository with --repo NAME.")
    if manifest.status != "finished" and not step:
        raise UnfitError(f"{run} has neither a result nor a checkpoint yet, so there is nothing to upload.")
    remote = Remote(name, output.hub_private if private is None else private, "--repo")
    try:
        parcel = Parcel.of(run, 0 if model else step, checkpoints.folder(run, step), model)
        _look(remote)
        what = "the result" if parcel.finished else f"the checkpoint of step {step:,}, as the run is not finished"
        say(f"Uploading {what} ({size(parcel.size)})")
        hub.retried(partial(remote.upload, parcel, run, replace or (run / _MAY_REPLACE).exists()), _UPLOAD_RETRIES)
    except UnfitError:
        raise
    except Exception as error:
        raise TrainerError(
            f"The upload failed: {trouble(error)}.\nNothing is lost; the same command tries again."
        ) from None
    with suppress(OSError):
        (run / _MAY_REPLACE).unlink()
    return remote.url


class Publisher:
    """Uploads from a thread of the first rank. Of the checkpoints that wait for it, only the latest goes up."""

    def __init__(self, run: Path, recipe: Recipe) -> None:
        self._run, self._output = run, recipe.output
        self._remote: Remote | None = None
        self._lock = threading.Lock()
        self._waiting: tuple[Parcel, Path | None] | None = None  # with the folder of links that keeps its files
        self._thread: threading.Thread | None = None  # while there is work
        if self._output.hub_repo is not None:
            disable_progress_bars()  # they would be drawn across the run's own

    def checkpoint(self, step: int) -> None:
        if self._output.hub_repo is not None:
            self._send(step, self._linked(step))

    def _linked(self, step: int) -> Path | None:
        """Hard links keep a checkpoint's files through pruning. Without them its upload may fail, and the next goes."""
        links = files.aside(self._run / f"upload-{step}")
        try:
            return Path(shutil.copytree(checkpoints.folder(self._run, step), links, copy_function=os.link))
        except OSError:
            shutil.rmtree(links, ignore_errors=True)
            return None

    def _send(self, step: int, links: Path | None) -> int:
        """Returns the bytes to upload."""
        try:
            parcel = Parcel.of(self._run, step, links or checkpoints.folder(self._run, step))
            count = parcel.size
        except (OSError, UnfitError) as error:
            self._failed(error, f"step {step:,}")
            return 0
        with self._lock:
            passed_over, self._waiting = self._waiting, (parcel, links)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="hub", daemon=True)
                self._thread.start()
        if passed_over and passed_over[1]:
            shutil.rmtree(passed_over[1], ignore_errors=True)
        return count

    def _work(self) -> None:
        while True:
            with self._lock:
                taken, self._waiting = self._waiting, None
                if taken is None:
                    self._thread = None
                    return
            parcel, links = taken
            try:
                assert self._output.hub_repo is not None
                self._remote = self._remote or Remote(self._output.hub_repo, self._output.hub_private)
                upload = partial(self._remote.upload, parcel, self._run, (self._run / _MAY_REPLACE).exists())
                hub.retried(upload, _UPLOAD_RETRIES)
                (self._run / _MAY_REPLACE).unlink(missing_ok=True)
                say(f"{'The result' if parcel.finished else f'Step {parcel.step:,}'} is on the Hub: {self._remote.url}")
            except Exception as error:  # whatever the client raises
                self._failed(error, "the result" if parcel.finished else f"step {parcel.step:,}")
            if links:
                shutil.rmtree(links, ignore_errors=True)

    def _failed(self, error: BaseException, what: str) -> None:
        warn(f"{what} is not on the Hub: {trouble(error)}.\nNothing is lost; to upload it: trainer push {self._run}")

    def finish(self, finished: bool) -> None:
        """After the manifest's status is written. A signal ends the wait, since all is safe on the disk by now."""
        if self._output.hub_repo is None:
            return
        seconds: float = STOP_SECONDS
        if finished:
            say(f"Uploading the result to {self._output.hub_repo}")
            seconds = FINISH_SECONDS + self._send(checkpoints.newest_step(self._run), None) / SLOWEST_BYTES
        deadline, signalled = time.monotonic() + seconds, threading.Event()
        numbers = (signal.SIGTERM, signal.SIGINT) if finished else ()
        handlers = [signal.signal(number, lambda *_: signalled.set()) for number in numbers]
        while self._thread is not None and time.monotonic() < deadline and not signalled.is_set():
            time.sleep(0.02)
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
        if self._thread is not None:
            what = "the result" if finished else "the latest checkpoint"
            self._failed(UnfitError("its upload did not end in time"), what)
            for links in self._run.glob(files.aside(Path("upload-*")).name):
                shutil.rmtree(links, ignore_errors=True)
