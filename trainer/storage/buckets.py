"""Read and write `s3://` and `gs://` addresses, through fsspec over the clients that pyarrow ships."""

import glob
import io
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from filelock import FileLock

from trainer.console import Activity, size
from trainer.errors import RetryableError, UnfitError
from trainer.storage import files

SECONDS = 60  # for which a store may be silent
ATTEMPTS = 4  # of each request to S3
LARGEST_COPY_BYTES = 5 * 2**30  # of S3's CopyObject, which is all that pyarrow sends
_BLOCK_BYTES = 2**24
_URL = re.compile(r"(s3|gs)://([\w.-]+)(?:/(.*))?", re.DOTALL)
# pyarrow raises a plain OSError for every answer of a store, so only its text tells a refusal from an outage.
_REFUSED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_BUCKET|Token|HTTP status (301|40[013])"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|not found|does not exist|credentials"
)
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or the machine's role), AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS (or the machine's service account)",
}


def is_url(name: str) -> bool:
    return name.startswith(("s3://", "gs://"))


@dataclass(frozen=True)
class Stamp:
    """The size and time of an object, by which a local copy is known to be current."""

    size: int
    seconds: int

    def fits(self, copy: Path) -> bool:
        return copy.is_file() and self == Stamp(copy.stat().st_size, int(copy.stat().st_mtime))


def _connect(scheme: str, bucket: str) -> Any:
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow import fs

    if scheme == "s3":
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        client = fs.S3FileSystem(
            endpoint_override=endpoint or None,
            region=(region or "us-east-1") if endpoint else fs.resolve_s3_region(bucket),
            connect_timeout=SECONDS,
            request_timeout=SECONDS,
            retry_strategy=fs.AwsStandardS3RetryStrategy(ATTEMPTS),
        )
    else:
        options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=SECONDS)}
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):  # which must not be sent real credentials
            address = urlsplit(emulator if "://" in emulator else f"http://{emulator}")
            options |= {"scheme": address.scheme, "endpoint_override": address.netloc, "access_token": "emulator"}
            options["credential_token_expiration"] = datetime.now(UTC) + timedelta(days=365)
        client = fs.GcsFileSystem(**options)
    return ArrowFSWrapper(client, skip_instance_cache=True)


class Folder:
    """A prefix in a bucket. Its methods raise UnfitError for a refusal, and RetryableError for other trouble."""

    def __init__(self, url: str, key: str) -> None:
        """Parse the address. `key` is the recipe key, for messages."""
        found = _URL.fullmatch(url)
        if found is None or {"..", "."} & set(url.split("/")):
            raise UnfitError(f'{key}: "{url}" is not an address like s3://bucket/folder or gs://bucket/folder.')
        self._scheme, self._key, self._bucket = found[1], key, found[2]
        self._root = posixpath.normpath(f"{found[2]}/{found[3] or ''}")
        self.url = f"{self._scheme}://{self._root}"
        self.cache = files.cache_folder() / "buckets" / self._scheme / self._root
        self._client: Any = None

    @contextmanager
    def _store(self) -> Iterator[Any]:
        try:
            self._client = self._client or _connect(self._scheme, self._bucket)
            yield self._client
        except ValueError as error:  # pyarrow's, for an endpoint or a name that it cannot take
            raise UnfitError(f"{self._key}: {self.url} cannot be used: {error}.") from error
        except OSError as error:
            if error.filename or files.is_unwritable(error):  # of this machine's disk
                raise
            cause = str(error.__cause__ or error).splitlines()[0].rstrip(". ")[:400]
            if _REFUSED.search(cause):
                advice = f"Check the address, and {_CREDENTIALS[self._scheme]}."
                raise UnfitError(f"{self._key}: {self.url} is refused: {cause}.\n{advice}") from error
            raise RetryableError(
                f"{self._key}: {self.url} cannot be reached: {cause}.\nThe same command tries again."
            ) from error

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def list(self, under: str = "", pattern: str | None = None) -> dict[str, Stamp]:
        """Return the objects by their names within this folder. If the address is itself an object, its name is ""."""
        from fsspec.utils import glob_translate
        from pyarrow.fs import FileSelector

        with self._store() as store:
            matches = re.compile(glob_translate(pattern) if pattern else "").match
            found = store.fs.get_file_info([self._path(under)])
            if not found[0].is_file:  # one flat listing, where fsspec would ask for each folder in turn
                found = store.fs.get_file_info(FileSelector(self._path(under), allow_not_found=True, recursive=True))
        stamps = {
            entry.path.removeprefix(self._root).lstrip("/"): Stamp(entry.size, int(entry.mtime.timestamp()))
            for entry in found
            if entry.is_file
        }
        return {name: stamps[name] for name in sorted(stamps) if matches(name) and ".." not in name.split("/")}

    def read(self, name: str) -> bytes:
        with self._store() as store:
            return bytes(store.cat_file(self._path(name)))

    def write(self, name: str, content: bytes | BinaryIO) -> None:
        with self._store() as store, store.open(self._path(name), "wb") as target:
            shutil.copyfileobj(io.BytesIO(content) if isinstance(content, bytes) else content, target, _BLOCK_BYTES)

    def download(self, name: str, stamp: Stamp, path: Path) -> None:
        """Make `path` a whole copy of the object, unless it is one already."""
        if stamp.fits(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = files.aside(path)
        try:
            with self._store() as store, store.open(self._path(name)) as source, partial.open("wb") as target:
                shutil.copyfileobj(source, target, 4 * _BLOCK_BYTES)
            if partial.stat().st_size != stamp.size:
                raise RetryableError(f"{self._key}: {self.url}/{name} changed while it was read. Try again.")
            os.utime(partial, (stamp.seconds, stamp.seconds))
            files.sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def copy(self, name: str, new_name: str, size: int) -> None:
        """Copy an object of `size` bytes. One that is too large for a single request passes through this machine."""
        with self._store() as store:
            if size <= LARGEST_COPY_BYTES:
                store.fs.copy_file(self._path(name), self._path(new_name))
            else:
                with store.open(self._path(name)) as source:
                    self.write(new_name, source)

    def remove(self, name: str) -> None:
        """Remove an object, or a folder with all that it holds."""
        with self._store() as store, suppress(FileNotFoundError):
            store.rm(self._path(name), recursive=True)


def fetch(url: str, key: str, is_needed: Callable[[str], bool] = lambda name: True) -> tuple[Path, list[str]]:
    """Bring the cache's copy of an object, a folder or a glob up to date. Return its path, and the objects' names.

    Only the objects that are needed are downloaded, but no outdated copy is left, so the cache can be trusted.
    """
    parts = url.split("/")
    fixed = parts[:3] + list(takewhile(lambda part: not re.search(r"[*?[]", part), parts[3:]))
    folder, pattern = Folder("/".join(fixed), key), "/".join(parts[len(fixed) :])
    listed = folder.list(pattern=pattern or None)
    if not listed:
        raise UnfitError(f'{key}: there is nothing at "{url}". Check the address.')
    folder.cache.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(files.cache_folder() / "buckets" / ".lock"), Activity(f"Fetching {url}") as activity:
        for name in glob.glob(pattern or "**", root_dir=folder.cache, recursive=True):  # noqa: PTH207
            path = folder.cache / name
            if path.is_file() and not (name in listed and listed[name].fits(path)):
                path.unlink()
        chosen = [name for name in listed if not name or is_needed(name)]
        missing = {name: listed[name] for name in chosen if not listed[name].fits(folder.cache / name)}
        needed, free = sum(stamp.size for stamp in missing.values()), files.free_bytes(folder.cache.parent)
        if needed > free:
            raise UnfitError(
                f"{key}: {url} needs {size(needed)} in {files.cache_folder()}, which has {size(free)} free.\n"
                "Make room, or set TRAINER_CACHE to a larger disk."
            )
        for number, (name, stamp) in enumerate(missing.items(), 1):
            activity.show(f"file {number} of {len(missing)}")
            folder.download(name, stamp, folder.cache / name)
    return folder.cache / pattern, list(listed)


def is_cached(url: str) -> bool:
    """Tell whether anything of an address has been fetched, without asking the store."""
    copy = glob.escape(str(files.cache_folder())) + "/buckets/" + url.replace("://", "/", 1)
    return next(glob.iglob(copy, recursive=True), None) is not None  # noqa: PTH207


def named(text: str) -> str:
    """Return `text` with each path of a copy in the cache written as its address."""
    return re.sub(rf"{re.escape(str(files.cache_folder()))}/buckets/(s3|gs)/", r"\1://", text)
