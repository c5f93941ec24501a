"""Fine-tune language models from short recipes. `train`, `check`, `estimate` and `open_run` are the Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer.errors import RetryableError, StoppedError, TrainerError, UnfitError
from trainer.version import __version__ as __version__

if TYPE_CHECKING:
    from trainer.api import Run, check, estimate, open_run, train

__all__ = [
    "RetryableError",
    "Run",
    "StoppedError",
    "TrainerError",
    "UnfitError",
    "check",
    "estimate",
    "open_run",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("trainer.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
