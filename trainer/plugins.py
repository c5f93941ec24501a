"""Everything that a plug-in imports. docs/guides/plugins.md shows its use."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from trainer.engine.callbacks import Callback
from trainer.model.scorer import Batch, Scorer
from trainer.objectives.base import Metric, Objective, per_sequence, reference_scores
from trainer.recipe.objectives import OBJECTIVES, ObjectiveSettings
from trainer.recipe.plugins import MARK, RegisteredCallback, RegisteredObjective

__all__ = [
    "Batch",
    "Callback",
    "Metric",
    "Objective",
    "ObjectiveSettings",
    "Scorer",
    "per_sequence",
    "reference_scores",
    "register_callback",
    "register_objective",
]

AnObjective = TypeVar("AnObjective", bound=type[Objective])
ACallback = TypeVar("ACallback", bound=type[Callback])


def register_objective(
    name: str, settings: type[ObjectiveSettings] = ObjectiveSettings, example: Literal["sequence", "pair"] = "sequence"
) -> Callable[[AnObjective], AnObjective]:
    """Offer the decorated class as `objective.type=NAME`, with the fields of `settings` as its keys."""
    if not isinstance(name, str) or not name:
        raise TypeError('give the objective a name, as in @register_objective("mine")')
    if name in OBJECTIVES:
        raise ValueError(f'"{name}" is a built-in objective; choose another name')
    if example not in ("sequence", "pair"):
        raise ValueError(f"example is {example!r}; expected sequence or pair")
    _require_subclass(settings, ObjectiveSettings)
    if "example" in settings.model_fields:
        raise ValueError('the key "example" is taken; give that setting another name')
    caller = inspect.stack(context=0)[1]

    def register(kind: AnObjective) -> AnObjective:
        _require_subclass(kind, Objective)
        if inspect.isabstract(kind):
            raise TypeError(f"{kind.__name__} needs a method sums(self, scorer, batch, device)")
        setattr(kind, MARK, RegisteredObjective(name, kind, settings, example, f"{caller.filename}:{caller.lineno}"))
        return kind

    return register


def register_callback(kind: ACallback) -> ACallback:
    """Have every run that names this file in `plugins` make one of the decorated class, and call it."""
    _require_subclass(kind, Callback)
    inspect.signature(kind).bind()  # it is made without arguments
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in (name for name in dir(kind) if name.startswith("on_")):
        if name not in events:
            raise TypeError(f"{name} would never be called; the events are {', '.join(events)}")
        expected = inspect.signature(getattr(Callback, name)).parameters
        try:
            inspect.signature(getattr(kind, name)).bind(*expected)
        except TypeError:
            raise TypeError(f"{kind.__name__}.{name} must take ({', '.join(expected)})") from None
    setattr(kind, MARK, RegisteredCallback(kind))
    return kind


def _require_subclass(kind: Any, base: type) -> None:
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise TypeError(f"{getattr(kind, '__name__', kind)} must be a subclass of trainer.plugins.{base.__name__}")
