"""A model repository on the Hub as a run's store: the result on main, and the latest checkpoint on its own branch."""

import fnmatch
import os
import re
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, constants, errors, get_token
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from trainer.console import say, warn
from trainer.errors import RetryableError, TrainerError, UnfitError
from trainer.run import checkpoints, directory
from trainer.run.manifest import require_manifest
from trainer.storage import files, hub
from trainer.sync.hub_files import FOLDER, Upload, checkpoint_steps, is_checkpoint_file
from trainer.sync.store import RunStore, StoredRun

BRANCH = "recipe-trainer-checkpoint"  # the only one whose history is ever dropped
# The client itself waits for ever on a server that has stopped answering.
CHECK_SECONDS = 30
STOP_SECONDS = 10
FINISH_SECONDS = 300  # and a second for each SLOWEST_BYTES
SLOWEST_BYTES = 2 * 2**20
_REQUEST_SECONDS = 20
_UPLOAD_RETRIES = 2
_MAY_REPLACE = ".replace-on-hub"  # left by --restart, until the new run's first upload
_RESULT_FILE = re.compile(r"(additional_chat_templates/)?\w[\w.-]*")
# Left by an earlier result, these would be loaded in place of a new one.
_SUPERSEDED = ("*.safetensors", "*.safetensors.index.json", "*config.json", "*.jinja")


@dataclass(frozen=True)
class Head(StoredRun):
    """What one branch holds at its latest commit."""

    commit: str | None
    names: list[str]


@dataclass(frozen=True)
class Repository(StoredRun):
    """What both branches hold. The manifest is that of the one that is further on."""

    main: Head
    branch: Head | None
    latest: Head
    with_checkpoint: Head

    @classmethod
    def of(cls, main: Head, branch: Head | None) -> "Repository":
        latest = with_checkpoint = main
        if branch is not None and branch.manifest is not None:
            is_same_run = main.is_of(branch.manifest.id)
            if not (is_same_run and (main.is_finished or main.steps[-1:] > branch.steps[-1:])):
                latest = with_checkpoint = branch
            elif not main.steps:  # the first release kept its checkpoint on main
                with_checkpoint = branch
        return cls(latest.manifest, with_checkpoint.steps, main, branch, latest, with_checkpoint)

    @property
    def step(self) -> int:
        return max(self.steps, default=0)


class HubStore(RunStore):
    """Its trouble never ends or stalls a run. Of the checkpoints that wait for it, only the latest goes up."""

    is_required = False

    def __init__(self, run: Path, name: str, private: bool, key: str = "output.hub_repo") -> None:
        super().__init__(run)
        try:
            validate_repo_id(name)
        except errors.HFValidationError as error:
            raise UnfitError(f'{key}: "{name}" is not a repository\'s name. Write org/name, or a bare name.') from error
        if get_token() is None:
            raise UnfitError(f"{key}: uploading needs a token with write access. Set HF_TOKEN, or run `hf auth login`.")
        self.name, self.key, self._private, self._api = name, key, private, HfApi()
        self._has_rights = False
        self._seen: Repository | None = None
        self._tried_step = 0
        self._links = files.aside(run / "upload")

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{self.name}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TrainerError:
            raise
        except Exception as error:  # whatever the client raises
            if files.is_unwritable(error):
                raise
            raise RetryableError(f"{_trouble(error)} ({self.key}: {self.name}).") from None

    def look(self, patient: bool = False) -> StoredRun:
        with self._explained():
            self._seen = hub.retried(self._look_in_time, retries=None if patient else 0)
        return self._seen

    def _look_in_time(self) -> Repository:
        answer: Future[Repository] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._look())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        return answer.result(CHECK_SECONDS)

    def _look(self) -> Repository:
        if not self._has_rights:
            self._require_rights()
            self._has_rights = True
        info = self._api.model_info(self.name, timeout=_REQUEST_SECONDS)
        if self._private and not info.private:
            way = "add --public" if self.key == "--repo" else "set output.hub_private=false"
            raise UnfitError(f"{self.key}: {self.name} is public. Name another, or {way} to publish the run there.")
        branch = None
        with suppress(errors.RevisionNotFoundError):
            branch = self._branch()
        return Repository.of(self._head(info), branch)

    def _require_rights(self) -> None:
        """Make the repository, since nothing else shows whether it can be made."""
        try:
            if "/" not in self.name:
                self.name = f"{self._api.whoami()['name']}/{self.name}"
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._api.auth_check(self.name, write=True)
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (400, 401, 402, 403, 404):
                raise
            raise UnfitError(
                f"{self.key}: your token may not write to {self.name} (HTTP {status}){_reason(error)}.\n"
                "Check the name, or set HF_TOKEN to a token with write access to it."
            ) from None

    def _branch(self) -> Head:
        return self._head(self._api.model_info(self.name, revision=BRANCH, timeout=_REQUEST_SECONDS))

    def _head(self, info: ModelInfo) -> Head:
        names, manifest = [file.rfilename for file in info.siblings or []], None
        if f"{FOLDER}/manifest.json" in names:
            path = self._api.hf_hub_download(self.name, f"{FOLDER}/manifest.json", revision=info.sha)
            manifest = require_manifest(Path(path).parent)
        return Head(manifest, checkpoint_steps(names), info.sha, names)

    def overwrite_error(self, stored: StoredRun, run_id: str | None, restart: bool) -> UnfitError | None:
        assert isinstance(stored, Repository)
        if stored.manifest is not None and run_id not in (None, stored.manifest.id):
            what = f'another run ("{stored.manifest.recipe.name}", at step {stored.step:,})'
        elif stored.manifest is None and any(name.endswith((".safetensors", ".bin")) for name in stored.main.names):
            what = "a model that is not this run's"
        else:
            return None
        if restart or (run_id and (self.run / _MAY_REPLACE).exists()):
            return None
        way = f"trainer push {self.run} --repo {self.name} --replace" if run_id else "add --restart"
        return UnfitError(f"{self.key}: {self.name} holds {what}.\nName another repository; or, to replace it: {way}")

    def download(self, name: str, folder: Path) -> None:
        assert self._seen is not None
        path = f"{FOLDER}/{name}"
        head = self._seen.with_checkpoint if is_checkpoint_file(path) else self._seen.latest
        if name == "final":
            places = {file: folder / name / file for file in head.names if _RESULT_FILE.fullmatch(file)}
        else:
            found = [file for file in head.names if file == path or (file.rpartition("/")[0] == path)]
            places = {file: folder / file.removeprefix(f"{FOLDER}/") for file in found}
        download = partial(self._api.hf_hub_download, self.name, revision=head.commit, local_dir=folder / ".hub")
        for file, place in places.items():
            with self._explained():
                fetched = Path(hub.retried(partial(download, file)))
            place.parent.mkdir(parents=True, exist_ok=True)
            fetched.replace(place)

    def pass_over(self, step: int, cause: str) -> None:
        """Refuse, since the repository has no other recent checkpoint."""
        shutil.rmtree(directory.staging_folder(self.run))
        raise UnfitError(f"The checkpoint in {self.name} is damaged ({cause}). To start afresh, add --restart.")

    def set_aside(self) -> None:
        (self.run / _MAY_REPLACE).touch()
        if self._seen is not None and self._seen.manifest is not None:
            say(f"This run will replace what {self.name} holds. The history of main keeps any result.")

    def is_behind(self) -> bool:
        return checkpoints.newest_step(self.run) > self._tried_step

    def upload(self, last: bool) -> None:
        manifest, step = require_manifest(self.run), checkpoints.newest_step(self.run)
        is_finished, is_new = manifest.status == "finished", step > self._tried_step
        self._tried_step = step  # if it fails, the next checkpoint tries again
        seen = self._seen if self._seen is not None and self._seen.is_of(manifest.id) else None
        if seen and (seen.is_finished or (seen.step >= step and not is_finished)):
            return
        if is_finished and last:
            say(f"Uploading the result to {self.name}")
            self.send(Upload.of(self.run, step))
            say(f"The result is on the Hub: {self.url}")
        elif is_new and not is_finished:
            disable_progress_bars()  # they would be drawn across the run's own
            try:
                self.send(self._linked(Upload.of(self.run, step)))
            finally:
                self.close()
            say(f"Step {step:,} is on the Hub: {self.url}")

    def _linked(self, upload: Upload) -> Upload:
        """Keep the files through pruning, by hard links. Without those the upload may fail, and the next one goes."""
        self.close()
        contents = dict(upload.contents)
        for name, item in upload.contents.items():
            if isinstance(item, Path):
                with suppress(OSError):
                    (self._links / name).parent.mkdir(parents=True, exist_ok=True)
                    os.link(item, self._links / name)
                    contents[name] = self._links / name
        return Upload(upload.run_id, upload.step, upload.is_finished, contents)

    def close(self) -> None:
        shutil.rmtree(self._links, ignore_errors=True)

    def _has_finished(self) -> bool:
        with suppress(UnfitError, OSError):
            return require_manifest(self.run).status == "finished"
        return False

    def last_upload_seconds(self) -> float:
        if not self._has_finished():
            return STOP_SECONDS
        folders = [self.run / "final", checkpoints.folder(self.run, checkpoints.newest_step(self.run))]
        count = sum(path.stat().st_size for folder in folders for path in folder.glob("*"))
        return FINISH_SECONDS + count / SLOWEST_BYTES

    def failure_message(self, cause: str, last: bool) -> str:
        what = "the result" if last and self._has_finished() else "the latest checkpoint"
        return f"{what} is not on the Hub: {cause}\nNothing is lost; to upload it: trainer push {self.run}"

    def send(self, upload: Upload, replace: bool = False) -> None:
        """Upload in one commit for each branch, so that it has all of its part or is as before."""
        with self._explained():
            hub.retried(partial(self._send, upload, replace), _UPLOAD_RETRIES)
        with suppress(OSError):
            (self.run / _MAY_REPLACE).unlink()

    def _send(self, upload: Upload, replace: bool) -> None:
        stored = self._look()
        error = self.overwrite_error(stored, upload.run_id, restart=replace)
        if error:
            raise error
        is_ahead = (stored.is_finished, stored.step) > (upload.is_finished, upload.step or stored.step)
        if is_ahead and stored.is_of(upload.run_id) and not replace:
            raise UnfitError(f"{self.name} holds this run at a later point (step {stored.step:,}), which is kept.")
        branch = stored.branch
        if not upload.is_finished:
            self._send_checkpoint(upload, branch)
            return
        if branch is not None and not branch.is_of(upload.run_id):  # it would be taken for the later of the two
            self._api.delete_branch(self.name, branch=BRANCH)
            branch = None
        self._send_result(upload, stored.main)
        try:
            if upload.step:
                self._send_checkpoint(upload, branch)
        except Exception as error:  # whatever the client raises
            warn(f"the result is on the Hub, but its last checkpoint is not: {_trouble(error)}.")

    def _send_result(self, upload: Upload, main: Head) -> None:
        contents = {name: item for name, item in upload.contents.items() if not is_checkpoint_file(name)}
        superseded = [name for pattern in _SUPERSEDED for name in fnmatch.filter(main.names, pattern)]
        stale = [name for name in main.names if name.startswith(f"{FOLDER}/")]
        stale += filter(_RESULT_FILE.fullmatch, superseded)
        self._commit("main", main, contents, set(stale) - contents.keys(), "Add the finished model")

    def _send_checkpoint(self, upload: Upload, branch: Head | None) -> None:
        if branch is None:
            self._api.create_branch(self.name, branch=BRANCH, exist_ok=True)
            branch = self._branch()
        contents = {name: item for name, item in upload.contents.items() if name.startswith(f"{FOLDER}/")}
        stale = set(branch.names) - contents.keys() - {".gitattributes"}
        if branch.is_of(upload.run_id) and branch.steps[-1:] == [upload.step]:
            contents = {n: item for n, item in contents.items() if not (is_checkpoint_file(n) and n in branch.names)}
        message = f"Add the checkpoint of step {upload.step}"
        self._commit(BRANCH, branch, contents, stale, message)
        try:
            self._api.super_squash_history(self.name, branch=BRANCH, commit_message=message)
        except Exception as error:  # whatever the client raises
            warn(f"earlier checkpoints stay in the history of {BRANCH} until the next upload: {_trouble(error)}.")

    def _commit(self, name: str, head: Head, contents: dict[str, Path | bytes], stale: set[str], message: str) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(path, is_folder=False) for path in sorted(stale)),
            *(CommitOperationAdd(path, content) for path, content in contents.items()),
        ]
        self._api.create_commit(self.name, operations, revision=name, commit_message=message, parent_commit=head.commit)


def _reason(error: errors.HfHubHTTPError) -> str:
    """Return the server's own words, which tell a full quota from a missing right."""
    return f": {hub.without_signatures(error.server_message)}" if error.server_message else ""


def _trouble(error: BaseException) -> str:
    """Say in a few words why the Hub failed. The client's own messages can hold signed addresses."""
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub answered with HTTP {error.response.status_code}{_reason(error)}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, TimeoutError):
        return "the Hub does not answer"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, RuntimeError) and error.__cause__ is not None:
        return _trouble(error.__cause__)
    if isinstance(error, hub.UNREACHABLE):
        return f"the Hub cannot be reached: {hub.without_signatures(str(error))}"
    return f"{type(error).__name__}: {hub.without_signatures(str(error))}".rstrip(": ")
