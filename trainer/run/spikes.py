"""Tell whether a step's loss has spiked, against the steps before it."""

from statistics import median

SPIKE_ROWS = "spike_rows"  # the key under which such a step's line has the file and line of each of its rows
_LEAST_STEPS = 3
_DEVIATIONS = 7.5  # median absolute deviations, which is five standard deviations of a normal distribution
_LEAST_SHARE, _LEAST_RISE = 0.2, 0.1  # so that the ripples of a steady or a tiny loss are no spikes


def is_spike(loss: float, earlier: list[float]) -> bool:
    if len(earlier) < _LEAST_STEPS:
        return False
    usual = median(earlier)
    deviation = median(abs(value - usual) for value in earlier)
    return loss - usual > max(_DEVIATIONS * deviation, _LEAST_SHARE * abs(usual), _LEAST_RISE)
