"""Split a training into start-up, warm-up and a steady phase, and give its step time.

    job starts      first step begins      pace settles                              last step
        |-- startup_s --|---- warmup_s ----|-- steady_s --|- paused_s -|-- steady_s --|

The later half of the run is taken to show the true pace. Warm-up ends where the pace first stays
that fast. A stall that happens once or twice, such as saving a checkpoint, is a pause. A stall that
keeps coming back is part of the pace, and so is any wait for data. `step_time_s` is the mean pace
of the steady phase. If that phase is too short or its times cannot be trusted, there is no
`step_time_s`, and a note says why.

The step times may come from any source. `split` takes a `Timing`: either build one from intervals
that are known to hold only training, or let `select_intervals` make one from reports of steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from statistics import median

from mltrace.analysis.part import Interval, Part
from mltrace.features.training.intervals import EARLY_STEPS, Timing, total
from mltrace.features.training.work import Work
from mltrace.record.notes import Note, NoteKind, doubt, why_no

# Arrival times are accurate to about 5 ms, which is 1% of this.
_MIN_STEADY_S = 0.5
# Many intervals at an even pace need less time, as no report was held back. The error is then 2.5%.
_MIN_EVEN_INTERVALS, _MIN_EVEN_S = 15, 0.2
# The pace is even if its median is within this share of its mean.
_EVEN_TOLERANCE = 0.2
_MIN_STEADY_STEPS = 5
_MIN_INTERVALS = 3
# A stall that comes this often is part of the job's pace.
_RECURRING_STALLS = 3
# A stall loses at least this long, this share of the usual pace, and this many standard deviations.
_MIN_STALL_S, _MIN_STALL_SHARE, _STALL_SIGMAS = 0.25, 0.25, 8
# A stall is a wait for data if that took this share of its time. Such a stall always counts.
_DATA_WAIT_SHARE = 0.5
# Stalls are regular if no time between two is more than this many times another.
_REGULAR_CYCLES = 1.5
# A stall has not recurred once this many times its longest gap has passed without one.
QUIET_GAPS = 2
_BLOCKS = 10
# Stalls are a lasting slowdown if more than this many directly follow another.
_MAX_STALLS_IN_A_ROW = 2
# In a short run, only this share of the steps is early enough for a stall to be warm-up.
_EARLY_SHARE = 0.25
# An interval is past warm-up if it is within this share, or this many standard deviations, of the
# usual pace. The mean of many must be within the smaller share, apart from its noise.
_SETTLED_SHARE, _SETTLED_SIGMAS, _SETTLED_MEAN_SHARE = 0.03, 3, 0.005
# A mean may be off by this many standard errors, which is about a 95% interval.
_NOISE_ERRORS = 2
# For normal noise, the standard deviation is about this many median absolute deviations.
_SIGMA_PER_MAD = 1.5
# A change of pace by less than this share is not reported.
_MIN_DRIFT = 0.1
# This many steps and intervals at the usual pace end the warm-up, whatever comes later.
_SUSTAINED_STEPS = 20
_SUSTAINED_INTERVALS = 5
# A steady phase that covers less of the run than this is only the run's fastest part, unless
# the run has too few intervals to tell.
_MIN_STEADY_SHARE, _TOO_FEW_INTERVALS = 1 / 3, 10
# The time from the end of one burst to the end of another is accurate to one report. With this many
# bursts and reports, that is close enough.
_MIN_BURSTS = 12
_MIN_REPORTS_IN_BURSTS = 60
# Bursts that hold at most this share of the steps do no harm.
_HARMLESS_BURST_SHARE = 0.25
# An interval that is faster than this share of the mean pace holds a report that was held back.
_HELD_BACK_SHARE = 0.25
# Such delays may add up to this share of the steady steps.
_MAX_DELAY_SHARE = 0.03
_WHOLE_PASS = doubt(
    "The pace never settled, so the step time and the throughput are those of the whole pass."
)


@dataclass(frozen=True)
class Speed(Part):
    """A training's figures by one clock. `steady` is empty if there is no step time."""

    # By what share step_time_s may differ from that of a much longer run.
    uncertainty: float = math.inf
    is_startup_estimated: bool = False
    # Whether it is too early to say if a stall or a long pause recurs.
    may_stall: bool = False
    work: Work = field(default_factory=Work)

    def adding(self, metrics: dict[str, float], *notes: str) -> "Speed":
        return replace(self, metrics=self.metrics | metrics, notes=[*self.notes, *notes])


def split(timing: Timing, started: float) -> Speed:
    """Return the phases of a job that started at `started`."""
    metrics, notes = {}, []
    began = timing.began
    if timing.estimated_from and began is not None and began <= started:
        began = None  # The estimate is too early to be true.
    is_estimated = began is not None and timing.estimated_from > 0
    if began is not None:
        metrics["startup_s"] = began - started
    if is_estimated and timing.may_be_delayed:
        notes.append(
            f"The first reported step is {timing.estimated_from}: startup_s is extrapolated "
            "back from there, and includes any compilation before it."
        )
    steady, stalls = _steady_intervals(timing)
    if timing.is_whole_pass and not _has_settled(timing, steady):
        steady, stalls = _steady_intervals(replace(timing, has_changing_sizes=True))
        notes.append(_WHOLE_PASS)
    cycles = _whole_cycles(steady, stalls) if timing.is_unfinished else []
    if cycles:
        steady = [one for one in steady if cycles[0].start <= one.start < cycles[-1].end]
    reason = _why_no_step_time(timing, steady)
    if reason:
        notes.append(why_no("step_time_s", reason))
        return Speed(metrics, notes=notes, is_startup_estimated=is_estimated)
    if began is not None:
        metrics["warmup_s"] = steady[0].start - began
    metrics |= {"steady_s": total(steady).seconds, "step_time_s": total(steady).pace}
    stretches = _join_adjacent(steady)
    if len(stretches) > 1:
        metrics["paused_s"] = steady[-1].end - steady[0].start - metrics["steady_s"]
    drift = _drift(steady)
    if drift and _WHOLE_PASS not in notes:
        change = f"{abs(drift):.0%} {'longer' if drift > 0 else 'less'}"
        notes.append(doubt(f"Steps took {change} in the second half; the step time is the mean."))
    speed = Speed(metrics, notes=notes, steady=stretches, is_startup_estimated=is_estimated)
    uncertainty = _uncertainty(_blocks(steady, stalls if cycles else ()))
    return replace(speed, uncertainty=uncertainty, may_stall=_may_stall_again(steady, stalls))


def _steady_intervals(timing: Timing) -> tuple[Sequence[Interval], list[Interval]]:
    """Return the intervals without the warm-up and without rare stalls, and all later stalls."""
    intervals = timing.intervals
    if len(intervals) < _MIN_INTERVALS:
        return intervals, []
    stalls, are_rare = _stalls(intervals)
    rare = set(stalls) if are_rare else set()
    early_steps = min(EARLY_STEPS, int(_EARLY_SHARE * total(intervals).steps))
    steps_before = 0
    kept: list[Interval] = []
    for interval in intervals:
        if interval in rare and steps_before < early_steps:
            kept.clear()  # All that came before such an early stall is warm-up too.
            stalls.remove(interval)
        elif interval not in rare or _is_data_wait(interval, timing):
            kept.append(interval)
        steps_before += interval.steps
    if timing.has_changing_sizes:
        return kept, stalls
    steady = _after_warmup(kept) if kept else kept
    # A warm-up that is longer than half the run shows as a steady phase that is still speeding up.
    while len(steady) >= _MIN_INTERVALS and _drift(steady) < 0:
        shorter = _after_warmup(steady)
        if len(shorter) == len(steady):
            break
        steady = shorter
    return steady, stalls


def _is_data_wait(stall: Interval, timing: Timing) -> bool:
    return timing.waits_s.get(stall.start, 0) > _DATA_WAIT_SHARE * stall.seconds


def _whole_cycles(steady: Sequence[Interval], stalls: Sequence[Interval]) -> list[Interval]:
    """Return the times between the ends of stalls, if those recur at regular times."""
    ends = [stall.end for stall in _join_adjacent(stalls) if steady and stall.end > steady[0].start]
    cycles = [Interval(start, end, 0) for start, end in pairwise(ends)]
    lengths = [cycle.seconds for cycle in cycles]
    is_regular = len(ends) >= _RECURRING_STALLS and max(lengths) <= _REGULAR_CYCLES * min(lengths)
    return cycles if is_regular and steady[-1].end - ends[-1] <= max(lengths) else []


def _may_stall_again(steady: Sequence[Interval], stalls: Sequence[Interval]) -> bool:
    """Return whether a stall has come too seldom to count, and too recently to be over."""
    episodes = _join_adjacent(stalls)
    if not 0 < len(episodes) < _RECURRING_STALLS:
        return False
    gaps = pairwise([min(steady[0].start, episodes[0].start), *(one.end for one in episodes)])
    return steady[-1].end - episodes[-1].end < QUIET_GAPS * max(end - start for start, end in gaps)


def _stalls(intervals: Sequence[Interval]) -> tuple[list[Interval], bool]:
    """Return the far too slow intervals, and whether they are neither frequent nor lasting."""
    usual, scatter = _usual_pace_and_scatter(intervals)
    least_excess = max(_MIN_STALL_SHARE * usual, _STALL_SIGMAS * scatter)
    stalls: list[Interval] = []
    episodes = 0
    # Slow intervals at the very start are warm-up. `_after_warmup` removes those.
    at_start = True
    previous_stall_end = None
    for index, interval in enumerate(intervals):
        excess = interval.pace - usual
        if excess * interval.steps > _MIN_STALL_S and excess > least_excess:
            if index > 0 and interval.start != previous_stall_end:
                episodes += 1
            previous_stall_end = interval.end
            if not at_start:
                stalls.append(interval)
        else:
            at_start = False
    is_lasting_slowdown = len(stalls) > episodes + _MAX_STALLS_IN_A_ROW
    return stalls, episodes < _RECURRING_STALLS and not is_lasting_slowdown


def _after_warmup(intervals: Sequence[Interval]) -> Sequence[Interval]:
    """Drop the start, up to where the next stretch or all the rest is as fast as the later half."""
    usual, scatter = _usual_pace_and_scatter(intervals)
    later = _later_half(intervals)
    mean = total(later).pace
    limit_for_one = max(usual, mean) + max(_SETTLED_SHARE * usual, _SETTLED_SIGMAS * scatter)
    limit_for_mean = mean * (1 + _SETTLED_MEAN_SHARE) + _noise(later)
    seconds_left, steps_left = total(intervals).seconds, total(intervals).steps
    for index, interval in enumerate(intervals[: -len(later)]):
        if interval.pace <= limit_for_one:
            length = max(_SUSTAINED_INTERVALS, _SUSTAINED_STEPS // interval.steps)
            next_stretch = intervals[index : index + length]
            if min(seconds_left / steps_left, total(next_stretch).pace) <= limit_for_mean:
                return intervals[index:]
        seconds_left -= interval.seconds
        steps_left -= interval.steps
    return later


def _has_settled(timing: Timing, steady: Sequence[Interval]) -> bool:
    count = len(timing.intervals)
    return len(steady) >= _MIN_STEADY_SHARE * count or count <= _TOO_FEW_INTERVALS


def _why_no_step_time(timing: Timing, steady: Sequence[Interval]) -> str | None:
    """Return a note on why the steady intervals give no step time, or None if they give one."""
    training = timing.intervals
    seconds, steps = total(steady).seconds, total(steady).steps
    if timing.may_be_delayed and _is_distorted_by_bursts(timing, steady):
        return (
            "No step_time_s: the log's steps arrived in bursts, so their times are not the job's. "
            "Either a pipe or a relay buffers its output (try `stdbuf -oL` or `srun -u`), or the "
            "job stalls for most of its time."
        )
    if not _has_settled(timing, steady):
        at_end = f"{total(steady).pace:.3g} s at the end, but " if steady else ""
        return (
            f"No step_time_s, as the pace never settled: a step took {at_end}"
            f"{total(training).pace:.3g} s on average. Raise steps."
        )
    min_seconds = _MIN_EVEN_S if _is_even(steady) or timing.has_long_steps else _MIN_STEADY_S
    min_steps = _MIN_INTERVALS if timing.has_long_steps else _MIN_STEADY_STEPS
    if len(steady) >= _MIN_INTERVALS and steps >= min_steps and seconds >= min_seconds:
        return None
    if timing.evaluation_count + timing.break_count > max(len(training), 1):
        mostly_evaluations = timing.evaluation_count > timing.break_count
        obstacle = "an evaluation" if mostly_evaluations else "a new epoch or a jump"
        return (
            f"No step_time_s: {obstacle} lies between most of the job's reports of a step. "
            "Report steps more often."
        )
    advice = "Train for more steps"
    if seconds >= _MIN_STEADY_S or not steady:
        advice += ", or report them more often"
    return Note(
        f"Too short for step_time_s: after warm-up the job reported {steps} steps in "
        f"{len(steady)} reports over {seconds:.2f} s; it takes {min_steps} steps, "
        f"{_MIN_INTERVALS} reports and {min_seconds} s. {advice}.",
        NoteKind.TOO_SHORT,
    )


def _is_even(steady: Sequence[Interval]) -> bool:
    if len(steady) < _MIN_EVEN_INTERVALS:
        return False
    usual = median(interval.pace for interval in steady)
    return math.isclose(usual, total(steady).pace, rel_tol=_EVEN_TOLERANCE)


def _is_distorted_by_bursts(timing: Timing, steady: Sequence[Interval]) -> bool:
    steps = total(steady).steps
    harmless_steps = _HARMLESS_BURST_SHARE * total(timing.intervals).steps
    too_few = len(timing.bursts) < _MIN_BURSTS or steps < _MIN_REPORTS_IN_BURSTS * timing.usual_gap
    if total(timing.bursts).steps > harmless_steps and (too_few or timing.break_count):
        return True
    # Reports that were held back show as runs of intervals that are far faster than the mean.
    too_fast = _HELD_BACK_SHARE * total(steady).pace if steady else 0
    runs = groupby(steady, key=lambda interval: interval.pace < too_fast)
    delays = [total(list(run)).steps for was_held, run in runs if was_held]
    # Each unbroken stretch can be wrong by the delay of the report at its end.
    stretches = len(_join_adjacent(steady))
    return len(delays) > 1 and median(delays) * stretches > _MAX_DELAY_SHARE * steps


def _noise(intervals: Sequence[Interval]) -> float:
    """Return by how much the mean pace may be off by chance."""
    pace = total(intervals).pace
    squares = sum((interval.seconds - pace * interval.steps) ** 2 for interval in intervals)
    return _NOISE_ERRORS * math.sqrt(squares) / total(intervals).steps


def _blocks(steady: Sequence[Interval], stalls: Sequence[Interval]) -> list[Interval]:
    """Merge the intervals into a few blocks, or into the cycles of recurring stalls.

    Neighbouring steps are not independent: workers deliver their batches in turns, and a busy host
    slows many steps at once. The means of blocks nearly are.
    """
    ends = {stall.end for stall in _join_adjacent(stalls)}
    lasts = [n + 1 for n, one in enumerate(steady) if one.end in ends]
    lasts = lasts or sorted({len(steady) * n // _BLOCKS for n in range(1, _BLOCKS + 1)} - {0})
    return [total(steady[first:last]) for first, last in pairwise([0, *lasts])]


def _uncertainty(intervals: Sequence[Interval]) -> float:
    """Return the error of the mean pace as a share of it, from noise or from a slow change."""
    pace = total(intervals).pace
    change = abs(total(_later_half(intervals)).pace - pace)
    # The scatter round the blocks' own mean is too small by this factor.
    correction = math.sqrt(len(intervals) / max(len(intervals) - 1, 1))
    return max(correction * _noise(intervals), change) / pace


def _later_half(intervals: Sequence[Interval]) -> Sequence[Interval]:
    return intervals[len(intervals) // 2 :]


def _usual_pace_and_scatter(intervals: Sequence[Interval]) -> tuple[float, float]:
    """Return the later half's median pace, and a standard deviation that ignores outliers."""
    paces = [interval.pace for interval in _later_half(intervals)]
    usual = median(paces)
    return usual, _SIGMA_PER_MAD * median(abs(pace - usual) for pace in paces)


def _drift(intervals: Sequence[Interval]) -> float:
    """Return by what share the second half is slower than the first; 0 if small or only noise."""
    first, second = intervals[: len(intervals) // 2], _later_half(intervals)
    first_pace = total(first).pace
    change = total(second).pace - first_pace
    noise = math.hypot(_noise(first), _noise(second))
    return change / first_pace if abs(change) > max(_MIN_DRIFT * first_pace, noise) else 0.0


def _join_adjacent(intervals: Sequence[Interval]) -> list[Interval]:
    stretches: list[Interval] = []
    for interval in intervals:
        if stretches and stretches[-1].end == interval.start:
            previous = stretches.pop()
            interval = Interval(previous.start, interval.end, previous.steps + interval.steps)
        stretches.append(interval)
    return stretches
