"""Paired confidence intervals for the difference between two models' means over the same rows."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
Totals = dict[Hashable, tuple[float, float]]
"""For each row, a metric's sum and what that is over, such as its tokens or its replies."""


def totals_by_row(observations: Iterable[tuple[Hashable, float, float]]) -> Totals:
    """Add up each row's sums and counts. A row's tokens and turns are not independent, so it is one observation."""
    totals: Totals = defaultdict(lambda: (0.0, 0.0))
    for row, value, count in observations:
        totals[row] = (totals[row][0] + value, totals[row][1] + count)
    return dict(totals)


def mean_of(totals: Totals) -> float:
    return sum(value for value, _ in totals.values()) / sum(count for _, count in totals.values())


def paired_interval(base: Totals, tuned: Totals) -> tuple[float, float] | None:
    """Return the t interval of tuned's mean minus base's, or None for fewer than two rows.

    Each mean is a ratio of sums, so a row's part in its error is taken by the delta method.
    """
    rows = list(base | tuned)
    values = np.array([[side.get(row, (0.0, 0.0)) for row in rows] for side in (base, tuned)]).reshape(2, -1, 2)
    sums, counts = values[..., 0], values[..., 1]  # [sides, rows]
    if len(rows) < 2 or not counts.any(axis=1).all():
        return None
    total = counts.sum(axis=1, keepdims=True)
    means = sums.sum(axis=1, keepdims=True) / total
    errors = (sums - means * counts) / total
    variance = np.square(errors[1] - errors[0]).sum() * len(rows) / (len(rows) - 1)
    are_shares = np.all((sums == np.round(sums)) & (sums >= 0) & (sums <= counts))
    if are_shares:
        # Right or wrong: a few rows that all agree would give no width at all. So allow for half a row that changes
        # in each direction, as Agresti and Min's interval for paired proportions does.
        variance += 1 / len(rows) ** 2
    half_width = float(stdtrit(len(rows) - 1, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)
    difference = float(means[1, 0] - means[0, 0])
    limit = 1.0 if are_shares else math.inf
    return max(difference - half_width, -limit), min(difference + half_width, limit)
