"""Whether two arms differ. The run is the unit: steps of one run share its luck."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

_ALPHA = 0.05


class Difference(NamedTuple):
    # The arm's mean over the baseline's.
    ratio: float
    interval: tuple[float, float] | None = None
    # better, worse, same or inconclusive; None unless both arms have repeats that differ.
    verdict: str | None = None


def are_identical(values: Sequence[float]) -> bool:
    """Whether there are repeats, and all gave one value, as a loss does under one seed.

    Such repeats say nothing about the noise, so they are one sample. The tolerance allows for
    sums that were taken in another order.
    """
    return len(values) > 1 and math.isclose(min(values), max(values), rel_tol=1e-9)


def _interval(baseline: Sequence[float], arm: Sequence[float], level: float) -> tuple[float, float]:
    """Welch's, on the logarithms."""
    from scipy.stats import t

    logs = [list(map(math.log, values)) for values in (arm, baseline)]
    middle = fmean(logs[0]) - fmean(logs[1])
    errors = [(variance(side) / len(side), len(side) - 1) for side in logs]
    total = sum(error for error, _ in errors)
    freedom = total**2 / sum(error**2 / count for error, count in errors)
    half = min(float(t.ppf((1 + level) / 2, freedom)) * math.sqrt(total), 50)
    return math.exp(middle - half), math.exp(middle + half)


def difference(
    baseline: Sequence[float],
    arm: Sequence[float],
    better: str,
    min_effect: float,
    comparisons: int = 1,
) -> Difference:
    """Values are above 0. The intervals of all `comparisons` hold together 95% of the time."""
    ratio = fmean(arm) / fmean(baseline)
    if any(len(values) < 2 or are_identical(values) for values in (baseline, arm)):
        return Difference(ratio)
    low, high = _interval(baseline, arm, 1 - _ALPHA / comparisons)
    least, most = 1 / (1 + min_effect), 1 + min_effect
    if least < low and high < most:
        verdict = "same"
    elif (low > 1 and ratio >= most) or (high < 1 and ratio <= least):
        verdict = "better" if (ratio > 1) == (better == "higher") else "worse"
    else:
        verdict = "inconclusive"
    return Difference(ratio, (low, high), verdict)
