"""Turn the times at which steps were reported into intervals that hold only training.

The time between two reports, divided by the steps between them, is a step's time: the pace. That is
wrong in these cases, so such intervals are left out:

- An evaluation ran in the interval.
- The counter started again or went back, or it jumped ahead, as when a job loads a checkpoint.
- It holds the first step, which allocates memory, loads kernels and compiles.

Output can also be buffered on its way, and arrive in bursts. Only the last report of a burst
arrives at about the time at which it was written. So a whole burst becomes a single interval.

Nothing here depends on the text of a log. Throughout, interval `n` is the one that ends at report
`n`, and `gaps[n]` is its number of steps.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, median_low

from mltrace.analysis.part import Interval
from mltrace.analysis.training import Reports

# A stall within this many steps of the start is late warm-up, such as a recompilation.
EARLY_STEPS = 20
# The bytes of one write can arrive this far apart.
SAME_TIME_S = 0.02
# Arrival times are accurate to about this.
_RESOLUTION_S = 0.005
# Reports that follow each other this closely may have been buffered and passed on together.
_BURST_SPACING_S = 0.025
# A burst arrives in less than this share of the time that its steps seem to have taken.
_BURST_SHARE = 0.25
# Where the gaps vary, one that is this many times the usual one is a jump.
_JUMP_FACTOR = 20
# A script that reports every N steps has the usual gap in at least this share of its intervals.
_REGULAR_SHARE = 2 / 3
# A long gap whose pace is within this share of the usual one took as long as its steps need.
_USUAL_PACE_TOLERANCE = 0.05
# Reports in bursts have no usual pace: their median pace is below this share of their mean.
_BURSTY_MEDIAN_SHARE = 0.5
# A job whose first report is after more than this many usual gaps was resumed from a checkpoint.
_RESUMED_AFTER_GAPS = 2


@dataclass
class Timing:
    """The intervals that hold only training, in order, and what was noticed in selecting them.

    A source that measures its own intervals exactly gives only `intervals` and `began`.
    """

    intervals: list[Interval] = field(default_factory=list)
    # When the first step began, if that is known. If it is only an estimate, `estimated_from` is
    # the step from which it was extrapolated.
    began: float | None = None
    estimated_from: int = 0
    # How many intervals were left out for an evaluation, and for a new segment or a jump.
    evaluation_count: int = 0
    break_count: int = 0
    # The times are those at which reports arrived, which buffering may have delayed.
    may_be_delayed: bool = False
    bursts: list[Interval] = field(default_factory=list)
    # The usual number of steps between two reports.
    usual_gap: int = 1
    # The seconds that each interval spent waiting for data, by its start.
    waits_s: dict[float, float] = field(default_factory=dict)
    # The intervals show a whole pass over data, whose batches may take very different times.
    is_whole_pass: bool = False
    # The inputs have different sizes at the start and at the end, which explains a change of pace.
    has_changing_sizes: bool = False
    # The job is still running or was stopped, so its last cycle of a periodic stall is incomplete.
    is_unfinished: bool = False
    # Each step is a long call, such as of `generate`, and so a few are enough.
    has_long_steps: bool = False


def total(intervals: Sequence[Interval]) -> Interval:
    """Return the intervals laid end to end from time 0. Its pace is their mean pace."""
    seconds = sum(interval.seconds for interval in intervals)
    return Interval(0, seconds, sum(interval.steps for interval in intervals))


def _gaps(reports: Reports) -> MutableSequence[int]:
    steps, gaps = reports.steps, array("q", [0])
    gaps.extend(0 if n in reports.breaks else steps[n] - steps[n - 1] for n in range(1, len(steps)))
    return gaps


def steps_trained(reports: Reports) -> int:
    """Return how many steps the job has taken, without those that it skipped by resuming."""
    gaps = _gaps(reports)
    if not any(gaps):
        return 0
    usual_gap = median_low(filter(None, gaps))
    # The steps before a segment's first report, or in a jump, are taken to be the usual number.
    unknown = reports.breaks | _find_jumps(reports, gaps, usual_gap)
    known_steps = sum(gap for n, gap in enumerate(gaps) if n not in unknown)
    return min(reports.steps[-1], known_steps + usual_gap * (len(unknown) + 1))


def select_intervals(reports: Reports, evaluations: Sequence[float]) -> Timing:
    """Select the intervals of training. `evaluations` are times within or at the end of one."""
    steps, times = reports.steps, reports.times
    gaps = _gaps(reports)
    timing = Timing(began=times[0] if steps[0] == 0 else None, may_be_delayed=True)
    if not any(gaps):
        timing.break_count = len(reports.breaks)
        return timing
    timing.usual_gap = usual_gap = median_low(filter(None, gaps))
    broken = reports.breaks | _find_jumps(reports, gaps, usual_gap)
    for n in broken:
        gaps[n] = 0
    with_evaluation = _find_evaluations(times, evaluations)
    bursts = _find_bursts(times, gaps)

    def merged(first: int, last: int) -> Interval:
        """Return the intervals from `first` to `last` as one."""
        return Interval(times[first - 1], times[last], sum(gaps[first : last + 1]))

    for first, last in _group_by_arrival(times, bursts):
        interval = merged(first, last)
        group = range(first, last + 1)
        # A bar's last frame arrives together with the next bar's first. That break does no harm.
        ends_bar = reports.from_bar and last in reports.breaks and first not in bursts
        if not interval.steps or not broken.isdisjoint(group[:-1] if ends_bar else group):
            timing.break_count += 1
            continue
        # Estimate the beginning from the first interval's pace, unless the job was resumed.
        if timing.began is None and steps[0] <= _RESUMED_AFTER_GAPS * usual_gap and not bursts:
            timing.began = times[0] - steps[0] * interval.pace
            timing.estimated_from = steps[0]
        holds_first_step = first == 1 and steps[0] == 0
        if not with_evaluation.isdisjoint(group):
            timing.evaluation_count += 1
        elif not holds_first_step:
            timing.intervals.append(interval)
    timing.bursts = [merged(first, last) for first, last in bursts.items()]
    # The last burst is passed on when the job exits, which can be long after its last step.
    ends_in_burst = bursts and timing.bursts[-1].end == times[-1]
    if ends_in_burst and timing.intervals and timing.intervals[-1].end == times[-1]:
        timing.intervals.pop()
    return timing


def _find_jumps(reports: Reports, gaps: Sequence[int], usual_gap: int) -> set[int]:
    """Return the intervals in which the counter rose by more than the job can have trained."""
    long_ones = [n for n, gap in enumerate(gaps) if gap > usual_gap]
    if not long_ones:
        return set()
    times = reports.times
    paces = [(times[n] - times[n - 1]) / gap for n, gap in enumerate(gaps) if gap > 0]
    is_regular = not reports.from_bar and gaps.count(usual_gap) / len(paces) >= _REGULAR_SHARE
    usual_pace = median(paces) if median(paces) > _BURSTY_MEDIAN_SHARE * fmean(paces) else math.nan
    jumps = set()
    for n in long_ones:
        neighbours = [gaps[k] for k in (n - 1, n + 1) if k < len(gaps) and gaps[k] > 0]
        pace = (times[n] - times[n - 1]) / gaps[n]
        # A long gap is no jump if it repeats, or if it took as long as its steps need.
        if gaps[n] in neighbours or abs(pace - usual_pace) <= _USUAL_PACE_TOLERANCE * usual_pace:
            continue
        factor = gaps[n] / max(usual_gap, min(neighbours, default=usual_gap))
        if is_regular or factor > _JUMP_FACTOR:
            jumps.add(n)
    return jumps


def _find_evaluations(times: Sequence[float], evaluations: Sequence[float]) -> set[int]:
    """Return the intervals that hold an evaluation."""
    found = set()
    for time in evaluations:
        n = bisect_left(times, time - SAME_TIME_S)
        found.add(n)
        # An evaluation's result and the redrawn bar arrive together, so look on both sides.
        if n < len(times) and times[n] <= time + SAME_TIME_S:
            found.add(n + 1)
    return found


def _find_bursts(times: Sequence[float], gaps: Sequence[int]) -> dict[int, int]:
    """Return the index of the last report of each burst, by the index of its first."""
    bursts = {}
    has_late_burst = False
    first = steps_before = 0
    after_pauses = [n for n in range(1, len(times)) if times[n] - times[n - 1] > _BURST_SPACING_S]
    for end in (*after_pauses, len(times)):
        # The reports from `first` to `end - 1` followed each other closely.
        steps = sum(gaps[first + 1 : end])
        if first and steps:
            pace_with_pause = (times[end - 1] - times[first - 1]) / (steps + gaps[first])
            duration = times[end - 1] - times[first] + _RESOLUTION_S
            if duration < _BURST_SHARE * steps * pace_with_pause:
                bursts[first] = end - 1
                has_late_burst |= steps_before > EARLY_STEPS
        steps_before += sum(gaps[first:end])
        first = end
    # A fast job's first steps, after a long compilation, look like a burst too.
    return bursts if has_late_burst else {}


def _group_by_arrival(times: Sequence[float], bursts: dict[int, int]) -> Iterator[tuple[int, int]]:
    """Yield the first and last index of each group of reports that arrived together."""
    # The reports that arrived with the very first one are skipped: their interval has no start.
    spacing = _BURST_SPACING_S if bursts else 0
    first = 1
    while first < len(times) and times[first] - times[first - 1] <= spacing:
        first += 1
    while first < len(times):
        last = bursts.get(first, first)
        while last + 1 < len(times) and times[last + 1] == times[last]:
            last += 1
        yield first, last
        first = last + 1
