"""Tell whether a step's loss has spiked, against the steps before it."""

from itertools import pairwise
from statistics import median

SPIKE_ROWS = "spike_rows"  # the key under which such a step's line has the file and line of each of its rows
_LEVEL_STEPS = 3  # so few that a falling loss hides no spike
_USUAL_CHANGES = 6  # about five standard deviations of normal noise
_LEAST_SHARE, _LEAST_RISE = 0.2, 0.1  # so that the ripples of a steady or a tiny loss are no spikes


def is_spike(loss: float, earlier: list[float]) -> bool:
    """Compare the rise above the last steps' losses with the usual change from one step to the next."""
    if len(earlier) < _LEVEL_STEPS:
        return False
    level = median(earlier[-_LEVEL_STEPS:])
    usual_change = median(abs(later - first) for first, later in pairwise(earlier))
    return loss - level > max(_USUAL_CHANGES * usual_change, _LEAST_SHARE * abs(level), _LEAST_RISE)
