"""What sampling needs of the model that is being trained, whichever strategy holds its weights."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor


class Policy(Protocol):
    """The model with its weights as they are now."""

    @property
    def model(self) -> Any: ...

    @property
    def tokenizer(self) -> Any: ...

    @property
    def stop_ids(self) -> list[int]: ...

    @property
    def lockstep(self) -> bool:
        """Whether the ranks meet in every forward pass, so that all must run the same number of them."""

    def generating(self) -> AbstractContextManager[None]:
        """Make `model` ready to be called outside a training pass. Every rank must enter it."""

    def rows_that_fit(self, length: int) -> int:
        """Return how many sequences of this length a rank samples at once."""

    def adapter_weights(self) -> dict[str, Tensor]:
        """Return a copy of the trained weights on the first rank, and none elsewhere. Every rank must call it."""

    def write_adapter(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Write those weights in PEFT's format."""
