"""A folder in a bucket as a run's store, for `output.remote`.

A checkpoint's state.json goes up after its tensors and is removed before them, so one without it counts as absent.
Likewise the manifest says "finished" only once final/ is there.
"""

import itertools
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from trainer.console import say, warn
from trainer.errors import UnfitError
from trainer.report import is_report
from trainer.run import checkpoints, directory, examples, logs, metrics
from trainer.run.manifest import Manifest, require_manifest
from trainer.storage.buckets import Folder, Stamp
from trainer.sync.store import RECORDS, RunStore, StoredRun

_CHECKPOINT_FILE = re.compile(r"checkpoints/step-(\d+)/(\w[\w.-]*)")
_FILES = (*RECORDS, *directory.KEPT_INPUTS, "report.html", examples.NAME)


def whole_steps(names: Iterable[str]) -> list[int]:
    """List the steps whose checkpoint is whole, from the names in a run's folder."""
    found = map(_CHECKPOINT_FILE.fullmatch, names)
    return sorted(int(match[1]) for match in found if match and match[2] == checkpoints.STATE)


def _run_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name in _FILES or name.startswith(("checkpoints/", "final/"))]


def _signature(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


class BucketStore(RunStore):
    key = "output.remote"
    is_required = True

    def __init__(self, run: Path, url: str, keep: int | None) -> None:
        super().__init__(run)
        self._folder, self._keep = Folder(url, self.key), keep
        self.name = self._folder.url
        self._listed: dict[str, Stamp] = {}
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each small file when it last went up
        self._settled: set[int] = set()  # the steps that this start has sent, or need not send
        self._is_ours = self._has_result = False

    def look(self, patient: bool = False) -> StoredRun:
        self._folder.write(".write-check", b"")
        self._folder.remove(".write-check")
        self._listed = self._folder.list()
        for name in filter(logs.is_count, self._listed):  # so that one which is cleared here is removed there
            self._sent.setdefault(name, (0, 0))
        manifest = None
        if "manifest.json" in self._listed:
            with tempfile.TemporaryDirectory() as folder:
                self.download("manifest.json", Path(folder))
                manifest = require_manifest(Path(folder))
        return StoredRun(manifest, whole_steps(self._listed))

    def overwrite_error(self, stored: StoredRun, run_id: str | None, restart: bool) -> UnfitError | None:
        taken = _run_files(self._listed)
        if stored.manifest is None and taken:
            what = f"{taken[0]} but is not a run"
        elif stored.manifest is not None and run_id not in (None, stored.manifest.id):
            what = f'another run ("{stored.manifest.recipe.name}")'
        else:
            return None
        return UnfitError(f"{self.key}: {self.name} holds {what}, and nothing is overwritten. Name another.")

    def download(self, name: str, folder: Path) -> None:
        for listed, stamp in self._listed.items():
            if listed == name or listed.startswith(f"{name}/"):
                self._folder.download(listed, stamp, folder / listed)

    def download_logs(self) -> None:
        for name in filter(logs.is_ours, self._listed):
            if not (self.run / name).exists():
                self.download(name, self.run)
                self._sent[name] = _signature(self.run / name)

    def pass_over(self, step: int, cause: str) -> None:
        warn(f"step {step:,} in {self.name} is damaged ({cause}), and is passed over.")
        state = f"{checkpoints.name(step)}/{checkpoints.STATE}"
        self._folder.copy(state, f"{checkpoints.name(step)}/damaged.json", self._listed[state].size)
        self._folder.remove(state)

    def set_aside(self) -> None:
        """Move the run into a folder old-N. All is copied before anything is removed, so a failure loses nothing."""
        listed = self._folder.list()
        if "manifest.json" not in listed:
            return
        old = next(f"old-{n}" for n in itertools.count(2) if f"old-{n}/manifest.json" not in listed)
        names = sorted(_run_files(listed), key=lambda name: (name == "manifest.json", Path(name).name != "state.json"))
        for name in names:
            self._folder.copy(name, f"{old}/{name}", listed[name].size)
        for name in names:
            self._folder.remove(name)
        say(f"The earlier run in {self.name} is now in its folder {old}.")

    def is_behind(self) -> bool:
        return not self._has_result and bool(self._unsent_steps())

    def _unsent_steps(self) -> list[int]:
        return [step for step in checkpoints.steps(self.run) if step not in self._settled]

    def upload(self, last: bool) -> None:
        manifest = require_manifest(self.run)
        is_finished = manifest.status == "finished"
        if not self._is_ours:
            stored = self.look()
            error = self.overwrite_error(stored, manifest.id, restart=False)
            if error:
                raise error
            self._is_ours, self._has_result = True, stored.is_finished
        self._has_result = self._has_result and is_finished
        if self._has_result:
            return
        self._send_records(manifest.model_copy(update={"status": "running"}) if is_finished else manifest)
        for step in reversed(self._unsent_steps()):  # the newest first, since that is the one to resume from
            self._send_checkpoint(step)
            if not last:  # a newer one may have come meanwhile
                break
        if last:
            self._prune()
        if last and is_finished:
            self._send_result(manifest)

    def failure_message(self, cause: str, last: bool) -> str:
        if last:
            return f"{self.name} lacks the end of this start; the same command uploads it.\n{cause}"
        return f"an upload failed, and is tried again. {cause}"

    def _send_result(self, manifest: Manifest) -> None:
        say(f"Uploading the result to {self.name}")
        self._folder.remove("final")
        for path in sorted(path for path in (self.run / "final").rglob("*") if path.is_file()):
            with path.open("rb") as file:
                self._folder.write(path.relative_to(self.run).as_posix(), file)
        report = self.run / "report.html"
        if report.is_file() and is_report(report):
            self._send_changed([report])
        self._send_changed([self.run / examples.NAME])
        self._send_records(manifest)
        self._has_result = True

    def _send_records(self, manifest: Manifest) -> None:
        self._folder.write("manifest.json", manifest.text().encode())
        self._send_changed([self.run / name for name in ("recipe.yaml", metrics.NAME, *directory.KEPT_INPUTS)])

    def upload_logs(self) -> None:
        paths = sorted((self.run / logs.FOLDER).glob("*"))
        self._send_changed([path for path in paths if logs.is_ours(f"{logs.FOLDER}/{path.name}")])
        for name in [name for name in self._sent if logs.is_count(name) and not (self.run / name).exists()]:
            self._folder.remove(name)
            del self._sent[name]

    def _send_changed(self, paths: list[Path]) -> None:
        for path in filter(Path.is_file, paths):
            name, signature = path.relative_to(self.run).as_posix(), _signature(path)
            if self._sent.get(name) != signature:
                self._folder.write(name, path.read_bytes())
                self._sent[name] = signature

    def _send_checkpoint(self, step: int) -> None:
        name = checkpoints.name(step)
        if step not in whole_steps(self._folder.list("checkpoints")):
            with ExitStack() as held:  # an open file can still be read once it is pruned
                try:
                    paths = sorted((self.run / name).iterdir(), key=lambda path: path.name == checkpoints.STATE)
                    opened = {path.name: held.enter_context(path.open("rb")) for path in paths}
                except FileNotFoundError:
                    return
                self._send_changed([self.run / metrics.NAME])  # a checkpoint must never be ahead of its metrics
                self._folder.remove(name)
                for file_name, file in opened.items():
                    self._folder.write(f"{name}/{file_name}", file)
            say(f"Step {step:,} is in {self.name}")
        self._prune()
        self._settled.add(step)

    def _prune(self) -> None:
        """Remove what interrupted uploads have left, and the checkpoints beyond `output.keep` that the disk has not."""
        listed = self._folder.list("checkpoints")
        kept = whole_steps(listed)[-self._keep :] if self._keep else whole_steps(listed)
        for step in {int(match[1]) for match in map(_CHECKPOINT_FILE.fullmatch, listed) if match} - set(kept):
            if step < max(kept, default=0) and not checkpoints.folder(self.run, step).exists():
                self._folder.remove(f"{checkpoints.name(step)}/{checkpoints.STATE}")
                self._folder.remove(checkpoints.name(step))
