"""trained_rows.npy: the fingerprints of the rows that a run, and any run that it started from, trains on.

A later run that starts from this one leaves those rows out of its held-out data.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.storage import files

NAME = "trained_rows.npy"


def read(run: Path) -> NDArray[np.uint64] | None:
    """Return the fingerprints, or None where the run has no whole file of them."""
    try:
        return np.asarray(np.load(run / NAME), dtype=np.uint64)
    except (OSError, ValueError, EOFError):
        return None


def write(run: Path, fingerprints: NDArray[np.uint64]) -> None:
    partial = files.aside(run / NAME)
    with partial.open("wb") as file:
        np.save(file, np.unique(fingerprints))
    files.sync(partial)
    partial.replace(run / NAME)
