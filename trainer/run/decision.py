"""Decide what a start does with the run that its directory holds. Nothing here reads or writes a file."""

from dataclasses import dataclass
from enum import Enum, auto

from trainer.run.differences import Change, differences, is_corrected, only_tokens_differ
from trainer.run.manifest import Manifest


class Action(Enum):
    FRESH = auto()
    RESUME = auto()
    FINISHED = auto()
    REFUSE = auto()


@dataclass(frozen=True)
class Decision:
    action: Action
    changes: list[Change]  # from the stored run. One that resumes all the same takes its files' new tokens


def decide(
    stored: Manifest | None, asked: Manifest, *, has_result: bool, is_disposable: bool, accepts_new_tokens: bool
) -> Decision:
    """Compare the stored run with the one that is asked for.

    `has_result` says that the stored run's final/ is whole, and `is_disposable` that it is there to be replaced.
    """
    if stored is None:
        return Decision(Action.FRESH, [])
    changes = differences(stored, asked)
    if is_disposable and (changes or stored.status == "finished"):
        return Decision(Action.FRESH, changes)
    if has_result:
        is_same = not changes or is_corrected(stored, asked)  # its tokens no longer matter
        return Decision(Action.FINISHED if is_same else Action.REFUSE, changes)
    if not changes or (accepts_new_tokens and only_tokens_differ(stored, asked)):
        return Decision(Action.RESUME, changes)
    return Decision(Action.REFUSE, changes)
