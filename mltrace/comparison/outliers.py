"""Find the one far slower repeat that keeps an arm from a verdict."""

import math
from collections.abc import Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.verdict import difference
from mltrace.record.run import Run

# An outlier needs this many values, Dixon's Q at 95% for as many, and this factor to the nearest.
_OUTLIER_MIN_VALUES, _OUTLIER_MIN_Q, _OUTLIER_MIN_FACTOR = 5, 0.71, 1.5


def outlier(values: Sequence[float], better: str) -> float | None:
    """Return the worst value if it is far from all the others, by Dixon's Q on the logarithms."""
    if len(values) < _OUTLIER_MIN_VALUES:
        return None
    best, *_, nearest, worst = sorted(values, reverse=better == "higher")
    gap, spread = abs(math.log(worst / nearest)), abs(math.log(worst / best))
    return worst if gap > max(_OUTLIER_MIN_Q * spread, math.log(_OUTLIER_MIN_FACTOR)) else None


def blocking(
    baseline: Arm, arm: Arm, metric: str, better: str, min_effect: float, tests: int
) -> dict[Arm, Run]:
    """Return the runs whose slowness alone keeps an arm from a verdict.

    The means must point the same way with them, and a regression is never made to look smaller.
    """
    values = {each: each.values(metric) for each in (baseline, arm)}
    whole = difference(values[baseline], values[arm], better, min_effect, tests)
    is_ahead, found = (whole.ratio > 1) == (better == "higher"), {}
    for each in values if is_ahead else [baseline]:
        if not each.outlier and (value := outlier(values[each], better)):
            values[each].remove(value)
            found[each] = next(run for run in each.good if run.metrics[metric] == value)
    if not found or whole.verdict != "inconclusive":
        return {}
    verdict = difference(values[baseline], values[arm], better, min_effect, tests).verdict
    return found if verdict == ("better" if is_ahead else "worse") else {}
