"""From the times at which steps were reported to the intervals that can be timed.

An interval cannot be timed if it holds an evaluation, or if the counter starts again, goes back or
jumps within it. Reports that arrive in a burst tell only when the last of them was written.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, median, median_low
from typing import NamedTuple

# Arrival times are good to about this.
_RESOLUTION_S = 0.005
# Reports that follow each other this closely may have been held back and passed on together.
_BURST_SPACING_S = 0.025
# A burst passes in less than this share of the time that its steps seem to have taken.
_BURST_SHARE = 0.25
# A one-off stall this early is late warm-up, such as a recompilation.
EARLY_STEPS = 20
_JUMP_FACTOR, _CERTAIN_JUMP_FACTOR = 3, 20
_MAX_DOUBTFUL_JUMPS = 3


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


@dataclass
class Reports:
    """`steps[i]` steps were complete at `times[i]`. Times never fall."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[float]" = field(default_factory=lambda: array("d"))
    # The reports that begin a segment, by their index. Within a segment the steps rise.
    breaks: set[int] = field(default_factory=set)
    # A progress bar is drawn by the clock, and so after any number of steps.
    from_bar: bool = False


@dataclass
class Timed:
    intervals: list[Interval] = field(default_factory=list)
    # How many intervals were left out for an evaluation, and for a new segment.
    evaluating: int = 0
    broken: int = 0
    # The bursts among the intervals, and the usual number of steps between two reports.
    bursts: list[Interval] = field(default_factory=list)
    stride: int = 1
    # The first interval's pace, if it is known.
    first_pace: float | None = None


def _jumps(reports: Reports, gaps: Sequence[int], stride: int) -> set[int]:
    """Return the reports whose step is further ahead than the job can have trained."""
    times = reports.times
    longer = [n for n, gap in enumerate(gaps) if gap > stride]
    is_regular = not reports.from_bar and 3 * gaps.count(stride) >= 2 * sum(g > 0 for g in gaps)
    if not longer:
        return set()
    paces = [(times[n] - times[n - 1]) / gap for n, gap in enumerate(gaps) if gap > 0]
    # A long stride at the usual pace is no jump. Reports in bursts have no usual pace.
    usual_pace = median(paces) if 2 * median(paces) > fmean(paces) else math.nan
    certain, doubtful = set(), set()
    for n in longer:
        beside = [gaps[k] for k in (n - 1, n + 1) if k < len(gaps) and gaps[k] > 0]
        pace = (times[n] - times[n - 1]) / gaps[n]
        if gaps[n] in beside or abs(pace - usual_pace) <= 0.05 * usual_pace:
            continue
        factor = gaps[n] / max(stride, min(beside, default=stride))
        if is_regular or factor > _CERTAIN_JUMP_FACTOR:
            certain.add(n)
        elif factor > _JUMP_FACTOR:
            doubtful.add(n)
    # Where reports come by the clock, many long strides are a job whose pace is uneven.
    return certain | (doubtful if len(doubtful) <= _MAX_DOUBTFUL_JUMPS else set())


def _evaluating(times: Sequence[float], evaluations: Sequence[float]) -> set[int]:
    """Return the reports that end an interval with an evaluation in it."""
    found = set()
    for time in evaluations:
        n = bisect_left(times, time - 0.02)
        found.add(n)
        # An evaluation's result and the redrawn bar arrive together, so look on both sides.
        if n < len(times) and times[n] <= time + 0.02:
            found.add(n + 1)
    return found


def _bursts(times: Sequence[float], gaps: Sequence[int]) -> dict[int, int]:
    """Return the last report of each burst, by its first."""
    found, first, steps_before = {}, 0, 0
    ends = [n for n in range(1, len(times)) if times[n] - times[n - 1] > _BURST_SPACING_S]
    is_late = False
    for end in (*ends, len(times)):
        steps = sum(gaps[first + 1 : end])
        if first and steps:
            pace = (times[end - 1] - times[first - 1]) / (steps + gaps[first])
            if times[end - 1] - times[first] + _RESOLUTION_S < _BURST_SHARE * steps * pace:
                found[first] = end - 1
                is_late |= steps_before > EARLY_STEPS
        first, steps_before = end, steps_before + sum(gaps[first:end])
    # A fast job's first steps, after a compilation, look like a burst too.
    return found if is_late else {}


def _spans(times: Sequence[float], bursts: dict[int, int]) -> Iterator[range]:
    """Yield the reports that make up each interval. The first burst has no start, so it is none."""
    first = 1
    while first < len(times) and (
        times[first] - times[first - 1] <= (_BURST_SPACING_S if bursts else 0)
    ):
        first += 1
    while first < len(times):
        last = bursts.get(first, first)
        # Of the reports that arrived together, only the last was written at that time.
        while last + 1 < len(times) and times[last + 1] == times[last]:
            last += 1
        yield range(first, last + 1)
        first = last + 1


def usual_delay(intervals: Sequence[Interval]) -> float:
    """Return how many steps reports are held back for, if that keeps happening; otherwise 0."""
    fast = _BURST_SHARE * sum(i.seconds for i in intervals) / (sum(i.steps for i in intervals) or 1)
    runs = groupby(intervals, key=lambda interval: interval.pace < fast)
    delays = [sum(i.steps for i in run) for is_held, run in runs if is_held]
    return median(delays) if len(delays) > 1 else 0


def timed(reports: Reports, evaluations: Sequence[float]) -> Timed:
    """`evaluations` are times within or at the end of evaluations."""
    steps, times = reports.steps, reports.times
    gaps = array("q", [0])
    gaps.extend(0 if n in reports.breaks else steps[n] - steps[n - 1] for n in range(1, len(steps)))
    if not any(gaps):
        return Timed(broken=len(reports.breaks))
    result = Timed(stride=median_low(filter(None, gaps)))
    broken = reports.breaks | _jumps(reports, gaps, result.stride)
    for n in broken:
        gaps[n] = 0
    evaluating, bursts = _evaluating(times, evaluations), _bursts(times, gaps)
    for span in _spans(times, bursts):
        # A bar that ends is followed at once by the next one's first frame.
        ends_bar = reports.from_bar and span[-1] in reports.breaks and span[0] not in bursts
        interval = Interval(times[span[0] - 1], times[span[-1]], sum(gaps[span.start : span.stop]))
        if not broken.isdisjoint(span[:-1] if ends_bar else span) or not interval.steps:
            result.broken += 1
            continue
        if result.first_pace is None:
            result.first_pace = interval.pace
        if not evaluating.isdisjoint(span):
            result.evaluating += 1
        # The first step is never steady: it allocates, loads kernels and compiles.
        elif steps[span[0] - 1] or span[0] > 1:
            result.intervals.append(interval)
    result.bursts = [
        Interval(times[first - 1], times[last], sum(gaps[first : last + 1]))
        for first, last in bursts.items()
    ]
    if (
        bursts
        and result.intervals
        and result.intervals[-1].end == result.bursts[-1].end == times[-1]
    ):
        # The last burst is passed on when the job exits, which can be long after its last step.
        result.intervals.pop()
    return result
