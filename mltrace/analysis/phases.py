"""Split a training into start-up, warm-up and steady state, from when its steps were reported."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

# Arrival times are good to about 5 ms, which is 1% of this.
MIN_STEADY_S = 0.5
MIN_STEADY_STEPS = 5
MIN_INTERVALS = 3
# A stall that comes this often is part of the job's pace.
_RECURRING = 3
_MIN_STALL_S = 0.25
# A one-off stall this early is late warm-up, such as a recompilation.
_EARLY_STEPS = 20
_DRIFT = 0.1
# This many steps and reports at the usual pace end the warm-up, whatever comes later.
_SUSTAINED_STEPS, _SUSTAINED_INTERVALS = 20, 5
# A steady phase with less of the run than this is only its fastest part.
_MIN_STEADY_SHARE = 1 / 3


class Interval(NamedTuple):
    """From one report of progress to the next."""

    start: float
    end: float
    steps: int

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def pace(self) -> float:
        return self.seconds / self.steps


@dataclass(frozen=True)
class Phases:
    metrics: dict[str, float] = field(default_factory=dict)
    # The steady phase, as unbroken stretches of training.
    steady: list[Interval] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _pace(intervals: Sequence[Interval]) -> float:
    return sum(i.seconds for i in intervals) / sum(i.steps for i in intervals)


def _error(intervals: Sequence[Interval]) -> float:
    """The standard error of the pace."""
    pace = _pace(intervals)
    spread = math.sqrt(sum((i.seconds - pace * i.steps) ** 2 for i in intervals))
    return spread / sum(i.steps for i in intervals)


def _later_half(intervals: Sequence[Interval]) -> Sequence[Interval]:
    return intervals[len(intervals) // 2 :]


def _typical(intervals: Sequence[Interval]) -> tuple[float, float]:
    """The usual pace late in the run, and how far an interval usually strays from it."""
    paces = [i.pace for i in _later_half(intervals)]
    usual = median(paces)
    return usual, 1.5 * median(abs(pace - usual) for pace in paces)


def _one_off_stalls(intervals: Sequence[Interval]) -> list[Interval]:
    usual, scatter = _typical(intervals)
    stalls: list[Interval] = []
    occasions = 0
    for i in intervals:
        excess = i.pace - usual
        if excess * i.steps > _MIN_STALL_S and excess > max(usual / 4, 8 * scatter):
            # Slow intervals at the very start are warm-up, not an occasion.
            occasions += i is not intervals[0] and not (stalls and stalls[-1].end == i.start)
            stalls.append(i)
    later = [i for n, i in enumerate(stalls) if n >= len(intervals) or intervals[n] is not i]
    lasting = len(later) > occasions + 2
    return [] if occasions >= _RECURRING or lasting else later


def _after_warmup(intervals: Sequence[Interval]) -> Sequence[Interval]:
    """Drop the start, up to where a stretch, or all the rest, is as fast as the later half."""
    usual, scatter = _typical(intervals)
    later = _later_half(intervals)
    slow = max(usual, _pace(later)) + max(0.03 * usual, 3 * scatter)
    limit = _pace(later) * 1.005 + 2 * _error(later)
    seconds, steps = sum(i.seconds for i in intervals), sum(i.steps for i in intervals)
    for n, interval in enumerate(intervals[: -len(later)]):
        length = max(_SUSTAINED_INTERVALS, _SUSTAINED_STEPS // interval.steps)
        if (
            interval.pace <= slow
            and min(seconds / steps, _pace(intervals[n : n + length])) <= limit
        ):
            return intervals[n:]
        seconds, steps = seconds - interval.seconds, steps - interval.steps
    return later


def _drift(intervals: Sequence[Interval]) -> float:
    """By what share the second half is slower than the first; 0 if that is small, or noise."""
    first, second = intervals[: len(intervals) // 2], _later_half(intervals)
    if not first:
        return 0.0
    change = _pace(second) - _pace(first)
    real = abs(change) > max(_DRIFT * _pace(first), 2 * math.hypot(_error(first), _error(second)))
    return change / _pace(first) if real else 0.0


def _steady(intervals: Sequence[Interval]) -> Sequence[Interval]:
    if len(intervals) < MIN_INTERVALS:
        return intervals
    stalls = _one_off_stalls(intervals)
    early, steps = min(_EARLY_STEPS, sum(i.steps for i in intervals) // 4), 0
    kept: list[Interval] = []
    for interval in intervals:
        if interval not in stalls:
            kept.append(interval)
        elif steps < early:
            kept.clear()
        steps += interval.steps
    steady = _after_warmup(kept) if kept else kept
    # A warm-up longer than half the run shows as a steady phase that is still speeding up.
    while len(steady) >= MIN_INTERVALS and _drift(steady) < 0:
        steady, longer = _after_warmup(steady), steady
        if len(steady) == len(longer):
            break
    return steady


def _joined(intervals: Sequence[Interval]) -> list[Interval]:
    stretches: list[Interval] = []
    for i in intervals:
        if stretches and stretches[-1].end == i.start:
            stretches[-1] = Interval(stretches[-1].start, i.end, stretches[-1].steps + i.steps)
        else:
            stretches.append(i)
    return stretches


def split(
    steps: Sequence[int], times: Sequence[float], evaluations: Sequence[float], started: float
) -> Phases:
    """`steps[i]` steps were complete at `times[i]`; both rise. `evaluations` are their ends."""
    notes = []
    intervals = [
        Interval(times[n - 1], times[n], steps[n] - steps[n - 1]) for n in range(1, len(steps))
    ]
    # An evaluation's result and the redrawn bar arrive together, so look on both sides.
    evaluating = set()
    for time in evaluations:
        n = bisect_left(times, time - 0.02)
        evaluating |= {n - 1, n} if n < len(times) and times[n] <= time + 0.02 else {n - 1}
    # The first step is never steady: it allocates, loads kernels and compiles.
    skip = 1 if steps[0] == 0 else 0
    training = [i for n, i in enumerate(intervals) if n >= skip and n not in evaluating]
    steady = _steady(training)
    seconds, count = sum(i.seconds for i in steady), sum(i.steps for i in steady)

    metrics: dict[str, float] = {}
    enough = len(steady) >= MIN_INTERVALS and count >= MIN_STEADY_STEPS and seconds >= MIN_STEADY_S
    began: float | None = times[0]
    if steps[0]:
        began = times[0] - steps[0] * intervals[0].pace if intervals else None
        if began is not None and began > started:
            notes.append(
                f"The log's first step is {steps[0]}: startup_s is extrapolated back from there, "
                "and holds any compilation before it."
            )
        else:
            began = None
    if began is not None:
        metrics["startup_s"] = began - started
    if not steps[-1]:
        return Phases(metrics, [], ["The log shows no finished step, so there is no step_time_s."])
    if len(steady) < _MIN_STEADY_SHARE * len(training) and len(training) > _EARLY_STEPS // 2:
        late = f"{_pace(steady):.3g} s at the end, but " if steady else ""
        notes.append(
            f"No step_time_s, as the pace never settled: a step took {late}"
            f"{_pace(training):.3g} s on average. Raise steps."
        )
        return Phases(metrics, [], notes)
    if not enough:
        notes.append(
            f"Too short for step_time_s: after warm-up the log shows {count} steps in "
            f"{len(steady)} reports over {seconds:.2f} s; it takes {MIN_STEADY_STEPS} steps, "
            f"{MIN_INTERVALS} reports and {MIN_STEADY_S} s. Raise steps, or lower log_steps."
        )
        return Phases(metrics, [], notes)
    if began is not None:
        metrics["warmup_s"] = steady[0].start - began
    stretches = _joined(steady)
    metrics |= {"steady_s": seconds, "step_time_s": seconds / count}
    if len(stretches) > 1:
        metrics["paused_s"] = steady[-1].end - steady[0].start - seconds
    if drift := _drift(steady):
        change = f"{abs(drift):.0%} {'longer' if drift > 0 else 'less'}"
        notes.append(f"Steps took {change} in the second half; step_time_s is the mean.")
    return Phases(metrics, stretches, notes)
