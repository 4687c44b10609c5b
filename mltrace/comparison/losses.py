"""Compare the losses of two arms after the same amount of data."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

from mltrace.comparison.arms import Arm
from mltrace.formats.logs.observations import LOSS
from mltrace.record.run import NAMES

# Another seed, or harmless rounding, moves an early loss by up to a fifth.
_WORSE_SHARE = 0.25
_STANDARD_ERRORS = 3
# The losses are compared over this last share of the data that both arms saw.
_LAST_SHARE = 0.25
# A loss's own steps are the job's if their range is within this factor of the job's.
_SAME_STEPS = 1.5
# Each point is an amount of data, and the loss there.
_Curve = list[tuple[float, float]]


class WorseLoss(NamedTuple):
    loss: float
    baseline_loss: float
    # What both had the same number of: "tokens", "samples" or "steps".
    unit: str


def data_per_step(arms: Sequence[Arm]) -> tuple[str, list[float]]:
    """Return the finest unit in which all the arms' data are counted, and a step of each."""
    for unit in ("tokens", "samples"):
        amounts = [arm.metrics.get(f"{unit}_per_step", 0) for arm in arms]
        if all(amounts):
            return unit, amounts
    return "steps", [1] * len(arms)


def in_job_steps(logged: Sequence[float], steps: float | None) -> list[float]:
    """Return the job's step for each of a loss's, which may count epochs or micro-batches."""
    gap = (logged[-1] - logged[0]) / max(len(logged) - 1, 1)
    # A job that resumes may be counted from its checkpoint, or from the start.
    factors = [steps / span for span in (len(logged) * gap, logged[-1]) if steps and span > 0]
    if not factors or any(1 / _SAME_STEPS < factor < _SAME_STEPS for factor in factors):
        return list(logged)
    return [(step - logged[0] + gap) * factors[0] for step in logged]


def _curves(arm: Arm, per_step: float) -> list[_Curve]:
    curves = []
    for run in arm.good:
        if series := run.read_json(NAMES.timeline).get("series", {}).get(LOSS):
            steps = in_job_steps(series[0], run.metrics.get("steps"))
            curves.append([(n * per_step, loss) for n, loss in zip(steps, series[1], strict=True)])
    return curves


def _at(curve: _Curve, amount: float) -> float:
    pairs = pairwise(curve)
    (x0, y0), (x1, y1) = next(pair for pair in pairs if pair[1][0] >= amount)
    return y0 + (y1 - y0) * (amount - x0) / ((x1 - x0) or 1)


def _window(curve: _Curve, start: float, end: float) -> list[float]:
    """Return the losses within a range, or the curve's value in its middle if it has none there."""
    inside = [loss for amount, loss in curve if start <= amount <= end]
    return inside or [_at(curve, (start + end) / 2)]


def clearly_worse(baseline: Arm, arm: Arm) -> WorseLoss | None:
    """Return the losses if each of an arm's runs is worse than the baseline's, beyond the noise."""
    unit, amounts = data_per_step([baseline, arm])
    sides = [_curves(each, amount) for each, amount in zip((baseline, arm), amounts, strict=True)]
    if not all(sides):
        return None
    end = min(curve[-1][0] for side in sides for curve in side)
    start = max((1 - _LAST_SHARE) * end, *(curve[0][0] for side in sides for curve in side))
    if start > end:
        return None
    windows = [[_window(curve, start, end) for curve in side] for side in sides]
    theirs, own = ([fmean(window) for window in side] for side in windows)
    errors = [stdev(w) / len(w) ** 0.5 for side in windows for w in side if len(w) > 1]
    least = max(_WORSE_SHARE * abs(fmean(theirs)), _STANDARD_ERRORS * max(errors, default=0))
    if fmean(own) - fmean(theirs) > least and min(own) > max(theirs):
        return WorseLoss(fmean(own), fmean(theirs), unit)
    return None
