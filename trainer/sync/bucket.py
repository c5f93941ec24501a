"""Keep a copy of the run directory at `output.remote`, and fetch it where the disk has none.

A checkpoint's state.json goes up after its tensors and is removed before them, so one without it counts as absent.
Likewise the manifest says "finished" only once final/ is there.
"""

import itertools
import re
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from trainer import errors
from trainer.console import say, warn
from trainer.errors import RetryableError, TrainerError, UnfitError
from trainer.recipe.schema import Recipe
from trainer.run import checkpoints, directory, logs, metrics
from trainer.run.best import kept_step
from trainer.run.manifest import Manifest, read_manifest, require_manifest
from trainer.storage.buckets import Folder, Stamp
from trainer.sync.hub import RECORDS, fetching_folder

POLL_SECONDS = 1
LOG_SECONDS = 60  # between uploads of the logs and metrics alone
RETRY_SECONDS = 20
LAST_ATTEMPTS = 3
_CHECKPOINT_FILE = re.compile(r"checkpoints/step-(\d+)/(\w[\w.-]*)")
_COUNT = re.compile(rf"{logs.FOLDER}/deaths-.*\.json")
_OURS = re.compile(rf"({'|'.join(map(re.escape, (*RECORDS, directory.START)))}|(checkpoints|final)/.*)")


def _whole_steps(listed: dict[str, Stamp]) -> list[int]:
    found = map(_CHECKPOINT_FILE.fullmatch, listed)
    return sorted(int(match[1]) for match in found if match and match[2] == checkpoints.STATE)


class Mirror:
    """Works from a thread of the leading process, which holds the run's lock, and so never holds up a step."""

    def __init__(self, run: Path, recipe: Recipe) -> None:
        assert recipe.output.remote is not None
        self._run, self._recipe, self._remote = run, recipe, Folder(recipe.output.remote, "output.remote")
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each small file when it last went up
        self._settled: set[int] = set()  # the steps that this start has sent, or need not send
        self._is_open = self._is_ours = self._has_begun = self._has_result = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)

    def open(self, restart: bool) -> None:
        """Check the rights, and fetch what the remote has and this disk lacks."""
        local = None if restart else read_manifest(self._run)
        try:
            self._remote.write(".write-check", b"")
            self._remote.remove(".write-check")
            listed = self._remote.list()
            self._sent = dict.fromkeys(filter(_COUNT.fullmatch, listed), (0, 0))
            if restart:
                self._theirs(listed, None)
            else:
                self._fetch(listed, local)
        except RetryableError as error:
            if local is None:  # starting afresh would repeat the work of a run that may be there
                raise
            warn(f"{str(error).splitlines()[0]} The run goes on from this disk, and its uploads try again.")
        self._is_open = True

    def _theirs(self, listed: dict[str, Stamp], run_id: str | None) -> Manifest | None:
        """Return the remote's manifest, or refuse what is not the run `run_id`."""
        theirs = None
        if "manifest.json" in listed:
            self._remote.download(
                "manifest.json", listed["manifest.json"], fetching_folder(self._run) / "manifest.json"
            )
            theirs = require_manifest(fetching_folder(self._run))
            (fetching_folder(self._run) / "manifest.json").unlink()
            with suppress(OSError):
                fetching_folder(self._run).rmdir()
        if theirs is None and (taken := next(filter(_OURS.fullmatch, listed), None)):
            what = f"{taken} but is not a run"
        elif theirs is not None and run_id not in (None, theirs.id):
            what = f'another run ("{theirs.recipe.name}")'
        else:
            return theirs
        raise UnfitError(f"output.remote: {self._remote.url} holds {what}, and nothing is overwritten. Name another.")

    def _fetch(self, listed: dict[str, Stamp], local: Manifest | None) -> None:
        theirs = self._theirs(listed, local.id if local else None)
        for name in (name for name in listed if name.startswith(f"{logs.FOLDER}/")):
            if local is None and not (self._run / name).exists():
                self._remote.download(name, listed[name], self._run / name)
                self._sent[name] = _signature(self._run / name)
        if theirs is None:
            return
        steps = [step for step in _whole_steps(listed) if step > checkpoints.newest_step(self._run)]
        finished = theirs.status == "finished"
        if local is not None and (local.status == "finished" or not (steps or finished)):
            return
        recipe = directory.with_batch_of(theirs.as_begun(self._recipe), theirs.recipe)
        if lines := directory.recipe_differences(theirs.recipe, recipe):
            raise UnfitError(
                f"output.remote: {self._remote.url} holds a run that differs from this one:\n"
                + "".join(f"  {line}\n" for line in lines)
                + "Go back to its values to resume it, name another address, or add --restart to move it aside."
            )
        staging = fetching_folder(self._run)
        if local is None and not staging.exists() and any((self._run / n).exists() for n in ("checkpoints", "final")):
            return  # not ours to overwrite, and opening the directory says so
        say(f"Fetching the run in {self._remote.url}, at step {max(steps, default=0):,}")

        def download(prefix: str) -> None:
            for name in (name for name in listed if name == prefix or name.startswith(f"{prefix}/")):
                self._remote.download(name, listed[name], staging / name)

        # The manifest comes last, so that the folder is a run only once it is whole.
        wanted = ["final"] * finished + [directory.START, *RECORDS]
        for step in reversed(steps):
            download(f"checkpoints/step-{step}")
            if (cause := checkpoints.damage(staging, step)) is None:
                wanted.insert(0, f"checkpoints/step-{step}")
                break
            warn(f"step {step:,} in {self._remote.url} is damaged ({cause}), and is passed over.")
            self._remote.move(f"checkpoints/step-{step}/{checkpoints.STATE}", f"checkpoints/step-{step}/damaged.json")
        for name in wanted:
            download(name)
        best = kept_step(staging, _whole_steps(listed))
        if best and not any(checkpoints.folder(run, best).exists() for run in (self._run, staging)):
            download(f"checkpoints/step-{best}")
            wanted.insert(0, f"checkpoints/step-{best}")
        for name in (name for name in wanted if (staging / name).exists()):
            shutil.rmtree(self._run / name, ignore_errors=True)  # from a fetch that was interrupted
            (self._run / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(self._run / name)
        shutil.rmtree(staging)

    def set_aside(self) -> None:
        """Move the remote's run into a folder old-N within it, for --restart."""
        listed = self._remote.list()
        old = next(f"old-{n}" for n in itertools.count(2) if f"old-{n}/manifest.json" not in listed)
        if "manifest.json" in listed:
            for name in sorted(filter(_OURS.fullmatch, listed), key=lambda name: name == "manifest.json"):
                self._remote.move(name, f"{old}/{name}")
            say(f"The earlier run in {self._remote.url} is now in its folder {old}.")

    def start(self) -> None:
        """Begin with the logs. The count of starts goes up at once, before anything can kill this one."""
        with suppress(RetryableError, OSError):
            self._send_logs()
        self._thread.start()

    def begin(self) -> None:
        """Upload the run too from now on, since the directory holds the run that was asked for."""
        self._has_begun = True

    def _work(self) -> None:
        logs_at, wait = time.monotonic(), POLL_SECONDS
        while not self._stopping.wait(wait):
            wait = POLL_SECONDS
            try:
                if self._unsent_steps() or time.monotonic() - logs_at > LOG_SECONDS:
                    logs_at = time.monotonic()
                    self._send()
            except (TrainerError, OSError) as error:
                warn(f"an upload failed, and is tried again in {RETRY_SECONDS} s. {str(error).splitlines()[0]}")
                wait = RETRY_SECONDS

    def _unsent_steps(self) -> list[int]:
        return [step for step in checkpoints.steps(self._run) if self._has_begun and step not in self._settled]

    def _send(self, last: bool = False) -> None:
        if self._has_begun:
            manifest = require_manifest(self._run)
            if not self._is_ours:
                listed = self._remote.list()
                theirs = self._theirs(listed, manifest.id)
                self._is_ours, self._has_result = True, theirs is not None and theirs.status == "finished"
            self._send_run(manifest, last)
        self._send_logs()

    def _send_run(self, manifest: Manifest, last: bool) -> None:
        self._has_result &= manifest.status == "finished"
        if self._has_result:
            return
        self._send_records(manifest.model_copy(update={"status": manifest.status.replace("finished", "running")}))
        while (steps := self._unsent_steps()) and (last or not self._stopping.is_set()):
            self._send_checkpoint(steps[-1])  # the newest first, since that is the one to resume from
        if last:
            self._prune()
        if last and manifest.status == "finished":
            say(f"Uploading the result to {self._remote.url}")
            self._remote.remove("final")
            for path in sorted(path for path in (self._run / "final").rglob("*") if path.is_file()):
                with path.open("rb") as file:
                    self._remote.write(path.relative_to(self._run).as_posix(), file)
            self._send_changed([self._run / "report.html", self._run / "examples.json"])
            self._send_records(manifest)
            self._has_result = True

    def _send_records(self, manifest: Manifest) -> None:
        self._remote.write("manifest.json", manifest.text().encode())
        self._send_changed([self._run / name for name in ("recipe.yaml", metrics.NAME, directory.START)])

    def _send_logs(self) -> None:
        self._send_changed(sorted((self._run / logs.FOLDER).glob("[!.]*")))
        for name in [name for name in self._sent if _COUNT.fullmatch(name) and not (self._run / name).exists()]:
            self._remote.remove(name)  # a count of deaths that has been cleared
            del self._sent[name]

    def _send_changed(self, paths: list[Path]) -> None:
        for path in filter(Path.is_file, paths):
            name, signature = path.relative_to(self._run).as_posix(), _signature(path)
            if self._sent.get(name) != signature:
                self._remote.write(name, path.read_bytes())
                self._sent[name] = signature

    def _send_checkpoint(self, step: int) -> None:
        name = f"checkpoints/step-{step}"
        if step not in _whole_steps(self._remote.list("checkpoints")):
            with ExitStack() as held:  # an open file can still be read once it is pruned
                try:
                    paths = sorted((self._run / name).iterdir(), key=lambda path: path.name == checkpoints.STATE)
                    opened = {path.name: held.enter_context(path.open("rb")) for path in paths}
                except FileNotFoundError:
                    return
                self._send_changed([self._run / metrics.NAME])  # a checkpoint must never be ahead of its metrics
                self._remote.remove(name)
                for file_name, file in opened.items():
                    self._remote.write(f"{name}/{file_name}", file)
            say(f"Step {step:,} is in {self._remote.url}")
        self._prune()
        self._settled.add(step)

    def _prune(self) -> None:
        """Remove what interrupted uploads have left, and the checkpoints beyond `output.keep` that the disk has not."""
        listed, keep = self._remote.list("checkpoints"), self._recipe.output.keep
        kept = _whole_steps(listed)[-keep:] if keep else _whole_steps(listed)
        for step in {int(match[1]) for match in map(_CHECKPOINT_FILE.fullmatch, listed) if match} - set(kept):
            if step < max(kept, default=0) and not checkpoints.folder(self._run, step).exists():
                self._remote.remove(f"checkpoints/step-{step}/{checkpoints.STATE}")
                self._remote.remove(f"checkpoints/step-{step}")

    def finish(self, code: int) -> int:
        """Upload what is left. Return the start's exit code, which is 0 only if the result has arrived."""
        self._stopping.set()
        if not self._is_open:
            return code
        if self._thread.is_alive():
            self._thread.join()
        for attempt in range(1, LAST_ATTEMPTS + 1):
            try:
                self._send(last=True)
                return code
            except (TrainerError, OSError) as error:
                if attempt < LAST_ATTEMPTS:
                    time.sleep(RETRY_SECONDS / 4)
                    continue
                warn(f"{self._remote.url} lacks the end of this start; the same command uploads it.\n{error}")
                code = code or (errors.RETRYABLE if isinstance(error, RetryableError) else errors.FAILED)
        return code


def _signature(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
