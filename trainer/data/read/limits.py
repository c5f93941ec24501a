"""Refuse a small file that unpacks to far more than real data does, since reading it would take hours."""

from functools import partial
from pathlib import Path

from trainer.errors import UnfitError
from trainer.storage import text

FREE_ROWS = 2_000_000  # a spreadsheet may save all of its 1,048,576 rows, though they are empty
FREE_BYTES = 32 * 2**20
MAX_RATIO = 1000
_LARGEST_SCANNED = 64 * 2**20  # a larger file is not unpacked twice


def require_few_rows(rows: int, path: Path, name: str) -> None:
    """Allow a file one row or line for each of its bytes, beyond the free ones."""
    limit = FREE_ROWS + path.stat().st_size
    if rows > limit:
        raise UnfitError(
            f"{name}: the file unpacks to more than {limit:,} rows or lines, the limit for its size.\n"
            "Remove its empty or repeated rows, or save it without compression."
        )


def require_few_bytes(size: int, path: Path, name: str) -> None:
    """Allow a file to unpack to `MAX_RATIO` times its size, beyond the free bytes."""
    limit = FREE_BYTES + MAX_RATIO * path.stat().st_size
    if size > limit:
        raise UnfitError(
            f"{name}: the file unpacks to more than {limit:,} bytes, the limit for its size.\n"
            "Remove its empty or repeated rows, or save it without compression."
        )


def require_modest_text(path: Path, name: str) -> None:
    """Hold a text file to both limits before a row of it is read. One that is not compressed always meets them."""
    if path.stat().st_size > _LARGEST_SCANNED:
        return
    size = lines = 0
    with text.open_bytes(path) as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            size += len(block)
            lines += block.count(b"\n")
            if b"\r" in block:
                lines += block.count(b"\r") - block.count(b"\r\n")
            require_few_rows(lines, path, name)
            require_few_bytes(size, path, name)
