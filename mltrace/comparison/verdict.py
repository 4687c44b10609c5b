"""Decide whether two arms differ. An arm is a group of runs with the same configuration.

Each run counts as one sample. The steps of a run do not count separately, because whatever
disturbs a run, such as a warm GPU or a busy host, disturbs all of its steps alike.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

# The accepted chance of a false verdict, for all the arms of a comparison together.
_ALPHA = 0.05
# With repeats=auto, the verdicts are looked at after each of these numbers of repeats. Every look
# is another chance of a false verdict, so each gets an equal part of _ALPHA.
AUTO = "auto"
LOOKS = (3, 5, 10)
# The limit on half the width of an interval, in log space. With few runs and much noise, the
# interval can be so wide that exp() would overflow.
_MAX_LOG_HALF_WIDTH = 50


class Difference(NamedTuple):
    # The arm's mean divided by the baseline's mean.
    ratio: float
    # The confidence interval of the ratio. The interval and the verdict are None if either arm has
    # only one run, or if all of its runs gave the same value.
    interval: tuple[float, float] | None = None
    # "better", "worse", "same" or "inconclusive".
    verdict: str | None = None


def are_identical(values: Sequence[float]) -> bool:
    """Return whether there are several values and all are equal, such as losses with a fixed seed.

    Such repeats say nothing about the noise, so they count as one sample. The tolerance allows for
    floating-point rounding, which depends on the order of additions.
    """
    return len(values) > 1 and math.isclose(min(values), max(values), rel_tol=1e-9)


def _interval(baseline: Sequence[float], arm: Sequence[float], level: float) -> tuple[float, float]:
    """Return the confidence interval of the ratio, by Welch's t-test on the logarithms."""
    # Only runs with repeats need SciPy. Its `stats` would take three times as long to import.
    from scipy.special import stdtrit

    logs = [list(map(math.log, values)) for values in (arm, baseline)]
    parts = [(variance(each) / len(each), len(each) - 1) for each in logs]
    total = sum(part for part, _ in parts)
    freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)
    half = min(stdtrit(freedom, (1 + level) / 2) * math.sqrt(total), _MAX_LOG_HALF_WIDTH)
    middle = fmean(logs[0]) - fmean(logs[1])
    return math.exp(middle - half), math.exp(middle + half)


def difference(
    baseline: Sequence[float],
    arm: Sequence[float],
    better: str,
    min_effect: float,
    comparisons: int = 1,
) -> Difference:
    """Compare an arm's values with the baseline's. All values must be above 0.

    `better` is "higher" or "lower". `min_effect` is the smallest relative change that matters, such
    as 0.02 for 2%. `comparisons` is how many tests are being made. Each interval is widened by the
    Bonferroni correction, so that with 95% confidence all of them contain their true ratios.
    """
    ratio = fmean(arm) / fmean(baseline)
    if any(len(values) < 2 or are_identical(values) for values in (baseline, arm)):
        return Difference(ratio)
    low, high = _interval(baseline, arm, 1 - _ALPHA / comparisons)
    limit = 1 + min_effect
    # "same" means that the whole interval is within min_effect of 1. "better" and "worse" mean that
    # the interval excludes 1, and that the measured change is at least min_effect.
    if 1 / limit < low and high < limit:
        verdict = "same"
    elif low > 1 and ratio >= limit:
        verdict = "better" if better == "higher" else "worse"
    elif high < 1 and ratio <= 1 / limit:
        verdict = "worse" if better == "higher" else "better"
    else:
        verdict = "inconclusive"
    return Difference(ratio, (low, high), verdict)
