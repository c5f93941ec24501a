"""Reach the Hugging Face Hub, and say plainly why when that fails."""

import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, constants, errors, get_token
from huggingface_hub.utils import parse_ratelimit_headers
from tenacity import RetryCallState, Retrying, retry_if_exception

from trainer.console import warn
from trainer.errors import RetryableError, UnfitError
from trainer.storage.files import is_unwritable

T = TypeVar("T")

SECRET_VARIABLE = "TRAINER_SECRET_NAME"  # in a pod: the Kubernetes secret from which HF_TOKEN comes
_TIMEOUT_SECONDS = 20
UNREACHABLE = (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, ConnectionError)
WAITS = (2, 4, 8, 16, 32)  # seconds before each new attempt, where the Hub names none
_UNREACHABLE_RETRIES = 2
_LONGEST_WAIT = 301  # its rate limits are counted over five minutes
_unanswered: dict[str, Exception] = {}  # why `resolve` last fell back on the cached copy of a repository


def looks_like_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def _access_advice() -> str:
    secret = os.environ.get(SECRET_VARIABLE)
    if not secret:
        return "Check that your token may read it." if get_token() else "If it is private or gated, set HF_TOKEN."
    if get_token():
        return f'Check that HF_TOKEN in the Kubernetes secret "{secret}" may read it.'
    return (
        f'If it is private or gated, it needs HF_TOKEN, which this pod takes from the Kubernetes secret "{secret}". '
        f"Create that in the job's namespace, then delete the job and start it again:\n"
        f"  kubectl create secret generic {secret} --from-literal=HF_TOKEN=..."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def passing_trouble(error: BaseException) -> str | None:
    """Describe a failure that a later attempt may not meet, or return None. The clients wrap those in other errors."""
    if is_unwritable(error) or isinstance(error, RetryableError):
        return None
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            return f"the Hub answered with HTTP {status}" if status in (408, 429) or status >= 500 else None
        if isinstance(cause, httpx2.ReadTimeout | httpx2.ReadError):
            return "the Hub stopped answering"
        # hf_xet raises built-in errors, which only their origin tells from others.
        if any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(cause.__traceback__)):
            return f"a Xet transfer failed ({without_signatures(str(cause))})"
    return None


def without_signatures(message: str) -> str:
    """Return a client's message on one line, without the token or the query of a signed address."""
    line = re.sub(r"\?\S+", "", " ".join(message.split()))
    return line.replace(get_token() or "\0", "[redacted]")[:300].rstrip(": .")


def _wait_asked_for(error: BaseException) -> int | None:
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            headers = cause.response.headers
            limit = parse_ratelimit_headers(headers) if cause.response.status_code == 429 else None
            if limit:
                return min(limit.reset_in_seconds + 1, _LONGEST_WAIT)
            if headers.get("Retry-After", "").isdigit():
                return min(int(headers["Retry-After"]), _LONGEST_WAIT)
    return None


def _is_unreachable(error: BaseException) -> bool:
    """Tell whether a connection was refused or its name not resolved, though the user has not gone offline."""
    return isinstance(error, UNREACHABLE) and not constants.HF_HUB_OFFLINE


def retried(action: Callable[[], T], retries: int | None = None) -> T:
    """Call `action` until the Hub's passing trouble is over, waiting as long as its headers ask."""
    waits = WAITS[:retries]

    def error_of(state: RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        return error

    def is_last(state: RetryCallState) -> bool:
        # A machine with no network is more common than an outage, and its user should not wait a minute.
        allowed = waits if passing_trouble(error_of(state)) else waits[:_UNREACHABLE_RETRIES]
        return state.attempt_number > len(allowed)

    def wait(state: RetryCallState) -> float:
        asked = _wait_asked_for(error_of(state))
        return WAITS[min(state.attempt_number, len(WAITS)) - 1] if asked is None else asked

    def announce(state: RetryCallState) -> None:
        trouble = passing_trouble(error_of(state)) or f"{constants.ENDPOINT} cannot be reached"
        warn(f"{trouble}; trying again in {state.upcoming_sleep:g} s.")

    is_worth_it = retry_if_exception(lambda error: passing_trouble(error) is not None or _is_unreachable(error))
    return Retrying(retry=is_worth_it, stop=is_last, wait=wait, before_sleep=announce, reraise=True)(action)


def patiently(what: str, action: Callable[[], T]) -> T:
    """Call `action` with retries, and explain its last error."""
    with explained(what):
        return retried(action)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn the client's errors into one that says what to do. `what` is like 'model.name: "org/model"'."""
    with _refusals_explained(what):
        try:
            yield
        except Exception as error:
            trouble = passing_trouble(error)
            if trouble is None:
                raise
            raise RetryableError(f"{what}: {trouble}.\nNothing is lost; the same command tries again.") from None


@contextmanager
def _refusals_explained(what: str) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise UnfitError(f"{what} has no such revision on the Hub. Correct the revision, or remove it.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise UnfitError(f"{what}: the Hub answered with HTTP {status}. Try again later.") from error
        cause = "is gated: accept its terms on the Hub" if isinstance(error, errors.GatedRepoError) else None
        cause = cause or f"is not on this disk, and the Hub does not serve it (HTTP {status}). Check the name"
        raise UnfitError(f"{what} {cause}.\n{_access_advice()}") from error
    except UNREACHABLE as error:
        cause = f"{constants.ENDPOINT} cannot be reached" if _is_unreachable(error) else "HF_HUB_OFFLINE is set"
        kind = RetryableError if _is_unreachable(error) else UnfitError
        raise kind(f"{what} is not on this disk, and {cause}.\nConnect, or name a local path.") from error


def snapshot_folder(repo: str, kind: str, commit: str) -> Path:
    return _cache(repo, kind) / "snapshots" / commit


def _cache(repo: str, kind: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"{kind}s--{repo.replace('/', '--')}"


def resolve(repo: str, kind: str, revision: str | None) -> tuple[str, list[str] | None]:
    """Return the commit that `revision` names, and its files. With the Hub down: the cached commit, and None."""
    reference = _cache(repo, kind) / "refs" / (revision or "main")
    try:
        info = HfApi().repo_info(repo, repo_type=kind, revision=revision, timeout=_TIMEOUT_SECONDS)
    except (*UNREACHABLE, errors.HfHubHTTPError) as error:
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        commit = reference.read_text().strip() if reference.is_file() else revision
        if refused or not commit or not snapshot_folder(repo, kind, commit).is_dir():
            raise
        if not constants.HF_HUB_OFFLINE:
            warn(f"the Hub does not answer; using the copy of {repo} on this disk (commit {commit[:12]}).")
        _unanswered[repo] = error
        return commit, None
    assert info.sha is not None
    # Downloads go by commit, which would leave no record of the branch for a later start without a network.
    if revision != info.sha and not (reference.is_file() and reference.read_text() == info.sha):
        with suppress(OSError):  # a read-only cache
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(info.sha)
    return info.sha, [file.rfilename for file in getattr(info, "siblings", None) or []]


def why_unanswered(repo: str) -> Exception:
    """Return the error that `resolve` passed over, to be raised where the cached copy proves incomplete."""
    return _unanswered.get(repo) or ConnectionError(repo)
