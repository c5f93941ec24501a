"""reference.safetensors: each pair's log-probabilities under the model as it was before training.

Pairs are found by their hash, so the file does not depend on their order or on how ranks shared the work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from trainer.console import warn
from trainer.storage import files

NAME = "reference.safetensors"


@dataclass(frozen=True)
class ReferenceCache:
    run_id: str
    hashes: NDArray[np.uint64]  # [pairs] sorted
    values: NDArray[np.float64]  # [pairs, 2] of the chosen and the rejected answer; NaN until they are computed

    @classmethod
    def read(cls, run_id: str, hashes: NDArray[np.uint64], folders: Sequence[Path]) -> "ReferenceCache":
        """Make room for these pairs, with the values that this run has left in `folders`."""
        unique = np.unique(hashes)
        cache = cls(run_id, unique, np.full((len(unique), 2), np.nan))
        for path in (folder / NAME for folder in folders):
            stored = cls._stored(path) if not cache.is_whole and path.is_file() else None
            if stored and stored.run_id == run_id:
                usable = np.isin(stored.hashes, unique) & ~np.isnan(stored.values[:, 0])
                cache[stored.hashes[usable]] = stored.values[usable]
        return cache

    @classmethod
    def _stored(cls, path: Path) -> "ReferenceCache | None":
        try:
            with safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                stored = cls(
                    about.get("run", ""), *(file.get_tensor(f"reference/{key}") for key in ("hashes", "values"))
                )
            if stored._checksum() == about.get("checksum"):
                return stored
        except (OSError, SafetensorError):
            pass
        warn(f"{path} is damaged, and is passed over.")
        return None

    @property
    def is_whole(self) -> bool:
        return not np.isnan(self.values).any()

    def __getitem__(self, hashes: ArrayLike) -> NDArray[np.float64]:
        return self.values[self._places(hashes)]

    def __setitem__(self, hashes: ArrayLike, values: ArrayLike) -> None:
        self.values[self._places(hashes)] = values

    def _places(self, hashes: ArrayLike) -> NDArray[np.intp]:
        asked = np.asarray(hashes, dtype=np.uint64)
        places = np.searchsorted(self.hashes, asked)
        assert np.array_equal(self.hashes[places], asked), "a pair that the run was not planned to meet"
        return places

    def _checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.hashes.tobytes() + self.values.tobytes())

    def write(self, folder: Path) -> None:
        tensors = {"reference/hashes": self.hashes, "reference/values": self.values}
        partial = files.aside(folder / NAME)
        save_file(tensors, partial, metadata={"run": self.run_id, "checksum": self._checksum()})
        files.sync(partial)
        partial.replace(folder / NAME)
