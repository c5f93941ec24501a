"""Write the files that a user names, and never replace one that the command did not write.

`option` is the flag or key that named the path, for messages.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from trainer.errors import UnfitError
from trainer.storage import files


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.written")


def has_receipt(path: Path) -> bool:
    """Tell whether `replace` wrote this file, and nobody has changed it since."""
    receipt = _receipt(path)
    return receipt.is_file() and files.file_digest(path).encode() in receipt.read_bytes().split()


def require_replaceable(
    path: Path, option: str, inputs: Iterable[Path] = (), is_ours: Callable[[Path], bool] = has_receipt
) -> None:
    """Refuse a path that exists, unless `is_ours` recognizes it as an earlier output and it is none of `inputs`."""
    with _explained(path, option):
        if not os.path.lexists(path):
            return
        if path.is_file() and any(source.exists() and path.samefile(source) for source in inputs):
            raise UnfitError(f"{option}: {path} is this command's own input. Name another file.")
        if path.is_symlink() or not path.is_file() or not is_ours(path):
            raise UnfitError(
                f"{option}: {path} exists already, and is not as this command wrote it. Remove it, or name another."
            )


def replace(path: Path, text: str, option: str) -> None:
    """Write a file whole, with a hidden receipt beside it by which the same command may replace it."""
    with exclusive(path, option), _explained(path, option):
        require_replaceable(path, option)
        # The receipt comes first and covers the old content too, so that a kill between the two blocks no retry.
        digests = [xxhash.xxh3_128_hexdigest(text.encode())]
        if path.exists():
            digests.append(files.file_digest(path))
        files.write_whole(_receipt(path), "\n".join(digests) + "\n")
        files.write_whole(path, text)


def create(path: Path, text: str, option: str) -> None:
    """Write a file that must be new. If that fails, as on a full disk, no part of it is left."""
    with _explained(path, option):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = path.open("x", encoding="utf-8")
        except FileExistsError as error:
            raise UnfitError(f"{option}: {path} exists already. Name another file; none is overwritten.") from error
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()
            raise


@contextmanager
def exclusive(path: Path, option: str) -> Iterator[None]:
    """Be the only command that writes `path`. The kernel releases the lock when its holder dies."""
    lock = path.with_name(f".{path.name}.lock")
    with _explained(path, option):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock).acquire(timeout=0)
        except Timeout as error:
            raise UnfitError(f"{option}: another command is writing {path}. Wait for it, or name another.") from error
    with held:
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def _explained(path: Path, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Make room on that disk" if files.is_full(error) else "Name another"
        raise UnfitError(f"{option}: {path} cannot be written ({error.strerror}). {advice}.") from error
