"""Split a training into start-up, warm-up and steady state, from when its steps were reported."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from mltrace.analysis.training.intervals import (
    EARLY_STEPS,
    Interval,
    Reports,
    Timed,
    timed,
    usual_delay,
)

# Arrival times are good to about 5 ms, which is 1% of this.
MIN_STEADY_S = 0.5
MIN_STEADY_STEPS = 5
MIN_INTERVALS = 3
TOO_SHORT = "Too short for step_time_s"
# A stall that comes this often is part of the job's pace.
_RECURRING = 3
_MIN_STALL_S = 0.25
_DRIFT = 0.1
# This many steps and reports at the usual pace end the warm-up, whatever comes later.
_SUSTAINED_STEPS, _SUSTAINED_INTERVALS = 20, 5
# A steady phase with less of the run than this is only its fastest part.
_MIN_STEADY_SHARE = 1 / 3
# From the end of one burst to the end of another, time is good to one report. With this many
# bursts and reports that is close enough.
_MIN_BURSTS, _MIN_REPORTS_IN_BURSTS = 12, 60
_MAX_DELAY_SHARE = 0.03
# Bars that are not known to belong together must agree in their pace to within this share.
_BARS_AGREE = 0.08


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
    early, steps = min(EARLY_STEPS, sum(i.steps for i in intervals) // 4), 0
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


def _began(reports: Reports, found: Timed, started: float) -> float | None:
    """Return when the first step began. A resumed job's earlier steps were not of this run."""
    first = reports.steps[0]
    if not first:
        return reports.times[0]
    if found.first_pace is None or first > 2 * found.stride or found.bursts:
        return None
    began = reports.times[0] - first * found.first_pace
    return began if began > started else None


def _why_no_pace(found: Timed, steady: Sequence[Interval]) -> str | None:
    training = found.intervals
    seconds, count = sum(i.seconds for i in steady), sum(i.steps for i in steady)
    in_bursts = sum(burst.steps for burst in found.bursts)
    too_few = len(found.bursts) < _MIN_BURSTS or count < _MIN_REPORTS_IN_BURSTS * found.stride
    is_bursty = 4 * in_bursts > sum(i.steps for i in training) and (too_few or found.broken)
    # Each unbroken stretch can be wrong by the delay of the report at its end.
    if is_bursty or usual_delay(steady) * len(_joined(steady)) > _MAX_DELAY_SHARE * count:
        return (
            "No step_time_s: the log's steps arrived in bursts, so their times are not the job's. "
            "Either a pipe or a relay buffers its output (try `stdbuf -oL` or `srun -u`), or the "
            "job stalls for most of its time."
        )
    if len(steady) < _MIN_STEADY_SHARE * len(training) and len(training) > EARLY_STEPS // 2:
        late = f"{_pace(steady):.3g} s at the end, but " if steady else ""
        return (
            f"No step_time_s, as the pace never settled: a step took {late}"
            f"{_pace(training):.3g} s on average. Raise steps."
        )
    if len(steady) >= MIN_INTERVALS and count >= MIN_STEADY_STEPS and seconds >= MIN_STEADY_S:
        return None
    if found.evaluating + found.broken > max(len(training), 1):
        between = "an evaluation" if found.evaluating > found.broken else "a new epoch or a jump"
        return (
            f"No step_time_s: {between} lies between most of the log's reports of a step. "
            "Report steps more often."
        )
    advice = "Train for more steps"
    if seconds >= MIN_STEADY_S or not steady:
        advice += ", or report them more often"
    return (
        f"{TOO_SHORT}: after warm-up the log shows {count} steps in "
        f"{len(steady)} reports over {seconds:.2f} s; it takes {MIN_STEADY_STEPS} steps, "
        f"{MIN_INTERVALS} reports and {MIN_STEADY_S} s. {advice}."
    )


def bars_agree(reports: Reports) -> bool:
    """Whether the segments have one pace. Of three or more, the first may be a slow warm-up."""
    starts = [0, *sorted(reports.breaks)]
    ends = [*starts[1:], len(reports.steps)]
    paces = [
        (reports.times[end - 1] - reports.times[start])
        / (reports.steps[end - 1] - reports.steps[start])
        for start, end in zip(starts, ends, strict=True)
        if end - 1 > start
    ]
    if len(paces) > 2 and paces[0] == max(paces):
        del paces[0]
    return not paces or max(paces) <= (1 + _BARS_AGREE) * min(paces)


def split(
    steps: Sequence[int], times: Sequence[float], evaluations: Sequence[float], started: float
) -> Phases:
    """`steps[i]` steps were complete at `times[i]`; both rise. `evaluations` are their ends."""
    return of_reports(Reports(array("q", steps), array("d", times)), evaluations, started)


def of_reports(reports: Reports, evaluations: Sequence[float], started: float) -> Phases:
    found = timed(reports, evaluations)
    steady = _steady(found.intervals)
    began = _began(reports, found, started)
    metrics = {} if began is None else {"startup_s": began - started}
    if not reports.steps[-1]:
        return Phases(metrics, [], ["The log shows no finished step, so there is no step_time_s."])
    notes = []
    if began is not None and reports.steps[0]:
        notes.append(
            f"The log's first step is {reports.steps[0]}: startup_s is extrapolated back from "
            "there, and holds any compilation before it."
        )
    if why := _why_no_pace(found, steady):
        return Phases(metrics, [], [*notes, why])
    if began is not None:
        metrics["warmup_s"] = steady[0].start - began
    stretches = _joined(steady)
    seconds = sum(i.seconds for i in steady)
    metrics |= {"steady_s": seconds, "step_time_s": _pace(steady)}
    if len(stretches) > 1:
        metrics["paused_s"] = steady[-1].end - steady[0].start - seconds
    if drift := _drift(steady):
        change = f"{abs(drift):.0%} {'longer' if drift > 0 else 'less'}"
        notes.append(f"Steps took {change} in the second half; step_time_s is the mean.")
    return Phases(metrics, stretches, notes)
