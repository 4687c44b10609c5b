"""Split a series of measurements into levels: stretches that differ only by noise.

PELT (Killick et al., 2012) proposes the boundaries, and Student's t-test confirms each of them.
"""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import fmean, median

# With fewer values than this, there cannot be two levels.
MIN_VALUES = 4
# The accepted chance that a series without any change gets one.
_ALPHA = 0.02
# PELT's price of a boundary, in units of the noise's variance times the logarithm of the length.
_PENALTY = 3
# The noise counts as at least this share of the minimum effect, and never as less than rounding.
_MIN_NOISE_SHARE, _ROUNDING = 0.25, 1e-6
# The median absolute difference of two normal values, in standard deviations.
_MEDIAN_DIFFERENCE = 0.954
# A value that is in no level is an outlier from this many standard deviations.
_OUTLIER_SIGMAS = 5
_MAX_CORRELATION = 0.9
# The median of this many values survives one outlier.
_FEW = 3

_Levels = list[list[int]]


def _proposed(logs: Sequence[float], sigma: float) -> _Levels:
    """Return PELT's segments. A value that it puts in a segment of its own is left out.

    Several such values in a row are a level that is noisier than the rest, and so are the last two.
    """
    # These imports are slow, and only a history needs them.
    import numpy as np
    from ruptures import KernelCPD

    kept = list(range(len(logs)))
    while len(kept) > 1:
        signal = (np.array(logs)[kept] - logs[0]) / sigma
        ends = KernelCPD(min_size=1).fit_predict(signal, pen=_PENALTY * math.log(len(logs)))
        levels: _Levels = []
        for is_single, row in groupby(pairwise([0, *ends]), key=lambda s: s[1] - s[0] == 1):
            segments = [kept[start:end] for start, end in row]
            if not is_single:
                levels += segments
            elif len(segments) + (segments[-1] == [len(logs) - 1]) >= _FEW:
                levels.append([index for (index,) in segments])
        if sum(map(len, levels)) == len(kept):
            return levels
        kept = [index for level in levels for index in level]
    return []


def _weakest(logs: Sequence[float], levels: _Levels, sigma: float, min_effect: float) -> int | None:
    """Return the level whose boundary with the next is least certain, unless all are certain."""
    from scipy.special import stdtr

    groups = [[logs[index] for index in level] for level in levels]
    means, freedom = list(map(fmean, groups)), sum(map(len, groups)) - len(groups)
    errors = [[x - mean for x in group] for group, mean in zip(groups, means, strict=True)]
    squares = sum(error**2 for level in errors for error in level)
    variances = [sum(error**2 for error in level) / (len(level) - 1) for level in errors]
    # A machine drifts, so neighbours are alike, and say less than independent values would. Each
    # fitted mean hides some of that correlation.
    lagged = sum(a * b for level in errors for a, b in pairwise(level))
    rho = min(max(lagged / (squares or 1) + len(levels) / len(logs), 0), _MAX_CORRELATION)
    doubtful = {}
    for n, (before, after) in enumerate(pairwise(groups)):
        # These two levels may be noisier than the others.
        noise = math.sqrt(max(squares / freedom, *variances[n : n + 2], sigma**2))
        counts = (max(len(group) * (1 - rho) / (1 + rho), 1) for group in (before, after))
        t = abs(means[n + 1] - means[n]) / noise / math.sqrt(sum(1 / count for count in counts))
        # Bonferroni: the boundary was chosen as the best of all the places where one could be.
        p = 2 * stdtr(freedom, -t) * (len(logs) - 3)
        if p > _ALPHA or abs(median(after) - median(before)) < math.log1p(min_effect):
            doubtful[n] = t
    return min(doubtful, key=doubtful.__getitem__, default=None)


def _with_strays(logs: Sequence[float], levels: _Levels, tolerance: float) -> _Levels:
    """Put each value that is in no level into the one around it or beside it, if it fits there."""
    middles = [median(logs[index] for index in level) for level in levels]
    placed = {index: n for n, level in enumerate(levels) for index in level}
    filled: _Levels = [[] for _ in levels]
    n = 0
    for index, value in enumerate(logs):
        near = range(n, min(n + 1 + (index > levels[n][-1]), len(levels)))
        nearest = min(near, key=lambda each: abs(value - middles[each]))
        if index in placed or abs(value - middles[nearest]) < tolerance:
            n = placed.get(index, nearest)
            filled[n].append(index)
    return filled


def find(values: Sequence[float], min_effect: float) -> _Levels:
    """Return the indices of each level's values, which must be above 0. An outlier is in none.

    A level has at least two values, and differs from the one before by at least `min_effect`.
    """
    logs, everything = list(map(math.log, values)), list(range(len(values)))
    if len(logs) < MIN_VALUES:
        return [everything]
    steps = [abs(after - before) for before, after in pairwise(logs)]
    sigma = max(median(steps) / _MEDIAN_DIFFERENCE, _MIN_NOISE_SHARE * min_effect, _ROUNDING)
    levels = _proposed(logs, sigma) or [everything]
    while (n := _weakest(logs, levels, sigma, min_effect)) is not None:
        levels[n : n + 2] = [levels[n] + levels[n + 1]]
    return _with_strays(logs, levels, _OUTLIER_SIGMAS * sigma)


def ends(values: Sequence[float], min_effect: float) -> tuple[float, float]:
    """Return a level's value at its start and at its end: both its median, unless it drifts.

    It drifts if the Mann-Kendall test finds a trend, and the ends differ by `min_effect`.
    """
    from scipy.stats import kendalltau

    first, last = median(values[:_FEW]), median(values[-_FEW:])
    is_apart = abs(math.log(last / first)) > math.log1p(min_effect)
    if is_apart and kendalltau(range(len(values)), values).pvalue < _ALPHA / 2:
        return first, last
    return median(values), median(values)
