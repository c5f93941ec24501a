"""The reward of smoke runs and benchmarks. No real one can tell apart the replies of a model with random weights."""

import zlib
from collections.abc import Sequence

NOISE = f"{__name__}:noise"


def noise(completion_ids: Sequence[Sequence[int]], **_: object) -> list[float]:
    """Hash each reply to a number below 1, so that every group has a spread and is trained on."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]
