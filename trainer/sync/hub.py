"""A run's copy in a model repository on the Hub: the result on main, and the latest checkpoint on its own branch."""

import fnmatch
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, constants, errors, get_token
from huggingface_hub.utils import validate_repo_id

from trainer.console import warn
from trainer.errors import TrainerError, UnfitError
from trainer.report.card import with_evaluation
from trainer.run import checkpoints, metrics
from trainer.run.best import kept_step
from trainer.run.evaluation import read_evaluation
from trainer.run.manifest import Manifest, require_manifest
from trainer.storage import files, hub

FOLDER = "run"
BRANCH = "recipe-trainer-checkpoint"  # the only one whose history is ever dropped
RECORDS = (metrics.NAME, "recipe.yaml", "manifest.json")
_CHECKPOINT_FILE = re.compile(rf"{FOLDER}/checkpoints/step-(\d+)/\w[\w.-]*")
_RESULT_FILE = re.compile(r"(additional_chat_templates/)?\w[\w.-]*")
# Left by an earlier result, these would be loaded in place of a new one.
_SUPERSEDED = ("*.safetensors", "*.safetensors.index.json", "*config.json", "*.jinja")
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Parcel:
    """One commit's files, by their names in the repository."""

    run_id: str
    step: int
    finished: bool
    contents: dict[str, Path | bytes]

    @classmethod
    def of(cls, run: Path, step: int, checkpoint: Path, model: Path | None = None) -> "Parcel":
        """Pack the run as it is now, with `model` in place of final/. No text of the data goes in."""
        manifest = require_manifest(run)
        finished = manifest.status == "finished" or model is not None
        contents: dict[str, Path | bytes] = {
            f"{FOLDER}/{name}": (run / name).read_bytes() for name in RECORDS if (run / name).is_file()
        }
        if (run / metrics.NAME).is_file():
            contents[f"{FOLDER}/{metrics.NAME}"] = metrics.without_samples(run)
        if step:
            contents |= {f"{FOLDER}/checkpoints/step-{step}/{path.name}": path for path in checkpoint.iterdir()}
        if step and (best := kept_step(run)) and best < step:  # a run that is resumed elsewhere needs it for final/
            paths = checkpoints.folder(run, best).iterdir()
            contents |= {f"{FOLDER}/checkpoints/step-{best}/{path.name}": path for path in paths}
        if finished:
            final = model or run / "final"
            card = (final / "README.md").read_text(encoding="utf-8")
            found = {path.relative_to(final).as_posix(): path for path in final.rglob("*") if path.is_file()}
            contents |= {name: path for name, path in found.items() if not name.startswith(".")}
            contents["README.md"] = with_evaluation(card, None if model else read_evaluation(run, manifest)).encode()
        return cls(manifest.id, step, finished, contents)

    @property
    def size(self) -> int:
        return sum(len(item) if isinstance(item, bytes) else item.stat().st_size for item in self.contents.values())


@dataclass(frozen=True)
class Holding:
    """What one branch holds at one commit. `Remote.look` gives the branch that is further on, with both attached."""

    commit: str | None
    names: list[str]
    manifest: Manifest | None
    main: "Holding | None" = None
    branch: "Holding | None" = None

    def is_of(self, run_id: str) -> bool:
        return self.manifest is not None and self.manifest.id == run_id

    @property
    def with_checkpoint(self) -> "Holding":
        """Return the branch that has this run's checkpoint. Earlier releases kept that on main."""
        beside = self.branch is not None and self.manifest is not None and self.branch.is_of(self.manifest.id)
        return self.branch if self.branch and beside and not any(map(_CHECKPOINT_FILE.fullmatch, self.names)) else self

    @property
    def step(self) -> int:
        found = map(_CHECKPOINT_FILE.fullmatch, self.with_checkpoint.names)
        return max((int(match[1]) for match in found if match), default=0)

    @property
    def finished(self) -> bool:
        return self.manifest is not None and self.manifest.status == "finished"


class Remote:
    """Raises UnfitError for what the user must put right, and the client's own errors where the Hub is in trouble."""

    def __init__(self, name: str, private: bool, key: str = "output.hub_repo") -> None:
        try:
            validate_repo_id(name)
        except errors.HFValidationError as error:
            raise UnfitError(f'{key}: "{name}" is not a repository\'s name. Write org/name, or a bare name.') from error
        if get_token() is None:
            raise UnfitError(f"{key}: uploading needs a token with write access. Set HF_TOKEN, or run `hf auth login`.")
        self.name, self._private, self._key, self._api, self._checked = name, private, key, HfApi(), False

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{self.name}"

    def _require_rights(self) -> None:
        """Only making the repository shows whether it can be made."""
        try:
            if "/" not in self.name:
                self.name = f"{self._api.whoami()['name']}/{self.name}"
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._api.auth_check(self.name, write=True)
        except errors.HfHubHTTPError as error:
            if (status := error.response.status_code) not in (400, 401, 402, 403, 404):
                raise
            raise UnfitError(
                f"{self._key}: your token may not write to {self.name} (HTTP {status}){_reason(error)}.\n"
                "Check the name, or set HF_TOKEN to a token with write access to it."
            ) from None

    def look(self) -> Holding:
        if not self._checked:
            self._require_rights()
            self._checked = True
        info = self._api.model_info(self.name, timeout=_TIMEOUT_SECONDS)
        if self._private and not info.private:
            way = "add --public" if self._key == "--repo" else "set output.hub_private=false"
            raise UnfitError(f"{self._key}: {self.name} is public. Name another, or {way} to publish the run there.")
        main, branch = self._holding(info), None
        with suppress(errors.RevisionNotFoundError):
            branch = self._holding(self._api.model_info(self.name, revision=BRANCH, timeout=_TIMEOUT_SECONDS))
        latest = main
        if branch is not None and branch.manifest is not None:
            is_behind = main.is_of(branch.manifest.id) and (main.finished or main.step > branch.step)
            latest = main if is_behind else branch
        return Holding(latest.commit, latest.names, latest.manifest, main, branch)

    def _holding(self, info: ModelInfo) -> Holding:
        names, manifest = [file.rfilename for file in info.siblings or []], None
        if f"{FOLDER}/manifest.json" in names:
            path = self._api.hf_hub_download(self.name, f"{FOLDER}/manifest.json", revision=info.sha)
            manifest = require_manifest(Path(path).parent)
        return Holding(info.sha, names, manifest)

    def objection(self, holding: Holding, run: Path, run_id: str | None) -> UnfitError | None:
        """Against uploading this run over what is there."""
        if holding.manifest is not None and holding.manifest.id != run_id:
            what = f'another run ("{holding.manifest.recipe.name}", at step {holding.step:,})'
        elif holding.manifest is None and any(name.endswith((".safetensors", ".bin")) for name in holding.names):
            what = "a model that is not this run's"
        else:
            return None
        way = f"trainer push {run} --repo {self.name} --replace" if run_id else "add --restart"
        return UnfitError(f"{self._key}: {self.name} holds {what}.\nName another repository; or, to replace it: {way}")

    def upload(self, parcel: Parcel, run: Path, replace: bool) -> None:
        """Upload in one commit for each branch, so that it has all of its part or is as before."""
        holding = self.look()
        objection = self.objection(holding, run, parcel.run_id)
        if objection and not replace:
            raise objection
        if not replace and (holding.finished, holding.step) > (parcel.finished, parcel.step or holding.step):
            raise UnfitError(f"{self.name} holds this run at a later point (step {holding.step:,}), which is kept.")
        if not parcel.finished:
            self._upload_checkpoint(parcel, holding.branch)
            return
        branch = holding.branch
        if branch is not None and not branch.is_of(parcel.run_id):  # it would be taken for the later of the two
            self._api.delete_branch(self.name, branch=BRANCH)
            branch = None
        self._upload_result(parcel, holding.main or holding)
        try:
            if parcel.step:
                self._upload_checkpoint(parcel, branch)
        except Exception as error:  # whatever the client raises
            warn(f"the result is on the Hub, but its last checkpoint is not: {trouble(error)}.")

    def _upload_result(self, parcel: Parcel, main: Holding) -> None:
        contents = {name: item for name, item in parcel.contents.items() if not _CHECKPOINT_FILE.fullmatch(name)}
        superseded = [name for pattern in _SUPERSEDED for name in fnmatch.filter(main.names, pattern)]
        stale = [name for name in main.names if name.startswith(f"{FOLDER}/")]
        stale += filter(_RESULT_FILE.fullmatch, superseded)
        self._commit("main", main, contents, set(stale) - contents.keys(), "Add the finished model")

    def _upload_checkpoint(self, parcel: Parcel, branch: Holding | None) -> None:
        if branch is None:
            self._api.create_branch(self.name, branch=BRANCH, exist_ok=True)
            branch = self._holding(self._api.model_info(self.name, revision=BRANCH, timeout=_TIMEOUT_SECONDS))
        contents = {name: item for name, item in parcel.contents.items() if name.startswith(f"{FOLDER}/")}
        stale = set(branch.names) - contents.keys() - {".gitattributes"}
        if branch.is_of(parcel.run_id) and branch.step == parcel.step:
            contents = {name: item for name, item in contents.items() if not _CHECKPOINT_FILE.fullmatch(name)}
        message = f"Add the checkpoint of step {parcel.step}"
        self._commit(BRANCH, branch, contents, stale, message)
        try:
            self._api.super_squash_history(self.name, branch=BRANCH, commit_message=message)
        except Exception as error:  # whatever the client raises
            warn(f"earlier checkpoints stay in the history of {BRANCH} until the next upload: {trouble(error)}.")

    def _commit(
        self, name: str, head: Holding, contents: dict[str, Path | bytes], stale: set[str], message: str
    ) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(path, is_folder=False) for path in sorted(stale)),
            *(CommitOperationAdd(path, content) for path, content in contents.items()),
        ]
        self._api.create_commit(self.name, operations, revision=name, commit_message=message, parent_commit=head.commit)

    def fetch(self, holding: Holding, run: Path) -> None:
        """Into a folder without a manifest. That comes last, so the folder is a run only once it is whole."""
        staging = fetching_folder(run)
        staging.mkdir(exist_ok=True)
        names = [f"{FOLDER}/{record}" for record in RECORDS if f"{FOLDER}/{record}" in holding.names]
        names += filter(_CHECKPOINT_FILE.fullmatch, holding.with_checkpoint.names)
        result = [name for name in holding.names if holding.finished and _RESULT_FILE.fullmatch(name)]
        for name in names + result:
            folder = staging / FOLDER / "final" if name in result else staging
            commit = holding.with_checkpoint.commit if _CHECKPOINT_FILE.fullmatch(name) else holding.commit
            self._api.hf_hub_download(self.name, name, revision=commit, local_dir=folder)
        shutil.rmtree(staging / FOLDER / "final" / ".cache", ignore_errors=True)
        if holding.step and (cause := checkpoints.damage(staging / FOLDER, holding.step)):
            shutil.rmtree(staging)
            raise UnfitError(f"The checkpoint in {self.name} is damaged ({cause}). To start afresh, add --restart.")
        for name in ("checkpoints", "final", *RECORDS):
            if (fetched := staging / FOLDER / name).exists():
                shutil.rmtree(run / name, ignore_errors=True)  # from a fetch that was interrupted
                fetched.replace(run / name)
        shutil.rmtree(staging)


def fetching_folder(run: Path) -> Path:
    return files.aside(run / "fetched")


def _reason(error: errors.HfHubHTTPError) -> str:
    """Return the server's own words, which tell a full quota from a missing right."""
    return f": {hub.without_signatures(error.server_message)}" if error.server_message else ""


def trouble(error: BaseException) -> str:
    """A few words on why the Hub failed. The client's own messages can hold signed addresses."""
    if isinstance(error, TrainerError):
        return " ".join(str(error).splitlines()).rstrip(".")
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub answered with HTTP {error.response.status_code}{_reason(error)}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, TimeoutError):
        return "the Hub does not answer"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, RuntimeError) and error.__cause__ is not None:
        return trouble(error.__cause__)
    return f"{type(error).__name__}: {hub.without_signatures(str(error))}".rstrip(": ")
