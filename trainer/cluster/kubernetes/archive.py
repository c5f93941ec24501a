"""Send a file or a folder as a tar stream, and receive one so that nothing has its final name until all has come.

Both ends of `trainer k8s cp` run this. It travels to the pod as a script, so it imports the standard library alone.
"""

import io
import json
import os
import select
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_CONTENT = "content"  # the source's name in the stream
_END = "end"  # the last member, without which a stream that was cut between two files would look whole
_TOTAL = "TRAINER.bytes"
_PARTIAL = ".partial"


class CopyError(Exception):
    """The copy cannot be made. The message says why."""


def _walk(path: Path, above: tuple[Path, ...], warn: Callable[[str], None]) -> Iterator[Path]:
    """Yield a path and all below it, through links. What is still being written, and a run's lock, stay behind."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        yield path
        try:
            children = sorted(path.iterdir())
        except FileNotFoundError:  # `send` finds that too
            return
        for child in children:
            if child.name != ".lock" and not (child.name.startswith(".") and child.name.endswith(_PARTIAL)):
                yield from _walk(child, (*above, path.resolve()), warn)
    elif os.path.lexists(path):
        warn(f"{path} is left out: it is a broken or circular link, or no plain file.")


def send(source: Path, stream: IO[bytes], warn: Callable[[str], None], on_total: Callable[[int], None]) -> None:
    """Write `source` to the stream. A run may be going on in it, so files can grow, and checkpoints vanish."""
    if not (source.is_file() or source.is_dir()):
        raise CopyError(f"There is no file or folder {source}.")
    paths = list(_walk(source, (), warn))
    total = sum(_size(path) for path in paths)
    on_total(total)
    headers = {_TOTAL: str(total)}
    with tarfile.open(fileobj=stream, mode="w|", dereference=True, pax_headers=headers) as tar:
        for path in paths:
            _add(tar, path, str(_CONTENT / path.relative_to(source)))
        if not source.exists():
            raise CopyError(f"{source} was deleted while it was being copied.")
        gone = json.dumps([str(path.relative_to(source)) for path in paths if not path.exists()]).encode()
        end = tarfile.TarInfo(_END)
        end.size = len(gone)
        tar.addfile(end, io.BytesIO(gone))
    stream.flush()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size if path.is_file() else 0
    except FileNotFoundError:
        return 0


def _add(tar: tarfile.TarFile, path: Path, name: str) -> None:
    try:
        if path.is_dir():
            tar.add(path, name, recursive=False)
            return
        file = path.open("rb")
    except FileNotFoundError:  # the last member lists it
        return
    with file:  # its size is taken from the open file, since another may take its name at any moment
        tar.addfile(tar.gettarinfo(arcname=name, fileobj=file), file)


def receive(stream: IO[bytes], target: Path, name: str, on_total: Callable[[int], None]) -> Path:
    """Make what the stream holds the `target`, and return its path. A file for a folder goes into it, as `name`."""
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        first, total = tar.next(), int(tar.pax_headers[_TOTAL])
        on_total(total)
        if first is not None and first.isfile() and target.is_dir():
            target /= name
        # In a folder that exists, since that may be a mount, and a rename cannot cross one.
        folder = target if target.is_dir() else target.parent
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
        if total > free:
            raise CopyError(f"The copy takes {total:,} bytes, and {folder} has {free:,} free. Make room there.")
        with tempfile.TemporaryDirectory(prefix=".copy-", suffix=_PARTIAL, dir=folder) as temporary:
            tar.extractall(temporary, filter="data")
            content, end = Path(temporary, _CONTENT), Path(temporary, _END)
            if not end.is_file():
                raise tarfile.ReadError("unexpected end of data")
            gone = {content / path for path in json.loads(end.read_bytes())}
            moves = list(_moves(content, target, gone))
            for path in [content, *content.rglob("*")]:
                _sync(path)
            for path, final in moves:
                path.replace(final)
    return target


def _moves(path: Path, final: Path, gone: set[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the renames that put `path` in its place. A new folder takes one, so it appears whole."""
    if final.exists() and final.is_dir() != path.is_dir():
        there, here = ("folder", "file") if final.is_dir() else ("file", "folder")
        raise CopyError(f"{final} is a {there}, and cannot be replaced by a {here}. Name another target.")
    if final.is_dir():
        for child in sorted(path.iterdir()):
            if child not in gone:
                yield from _moves(child, final / child.name, gone)
        return
    for below in sorted(gone.intersection(path.rglob("*")), reverse=True):  # parts of a deleted checkpoint
        if below.is_dir():
            below.rmdir()
        else:
            below.unlink()
    yield path, final


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fail(message: str) -> None:
    """Say why, and take what is under way until the sender has heard. Unread, it would block the connection."""
    print(message, file=sys.stderr, flush=True)
    while select.select([sys.stdin], [], [], 3)[0] and os.read(sys.stdin.fileno(), 2**20):
        pass
    sys.exit(1)


def main(verb: str, path: str, name: str = "") -> None:
    """Be the pod's end of a copy. Warnings go to standard error, and so does the cause of a failure, last."""
    try:
        if verb == "send":
            send(Path(path), sys.stdout.buffer, lambda text: print(text, file=sys.stderr), lambda total: None)
        else:
            print(receive(sys.stdin.buffer, Path(path), name, lambda total: None))
    except PermissionError as error:
        _fail(f"{error}. If an InfiniBand job has written there, add --as-root.")
    except (CopyError, OSError, tarfile.TarError) as error:
        _fail(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
