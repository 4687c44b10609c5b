"""Time one process's steps from the spans that the observer recorded in it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from mltrace.analysis.part import Interval
from mltrace.features.training import phases, work
from mltrace.features.training.intervals import EARLY_STEPS, Timing
from mltrace.features.training.phases import Speed
from mltrace.formats.observer import ObserverPart, Process, Span, StepKind

# The observer marks the last span so. It may hold the batches of a final evaluation.
_EXIT = "exit"
_COMPILATION = "compilation"
# A profiler ran in the step, or had only just stopped.
TRACE = "trace"
# These signs of an evaluation are recorded apart, as a job may show one of them in every step.
_CAUSES = {"eval_mode": "evaluation", "no_grad": "evaluation"}
# What happens in nearly every step is part of the step.
_ROUTINE_SHARE = 0.9
# If a pause of this share of the time before it recurs, it can change a comparison.
_LONG_PAUSE_SHARE = 0.25
# A loop that waits for data for this share of its time is faster while its workers are ahead.
_LOADER_BOUND_SHARE = 0.1
# With this many waits, the workers' head start is known well enough to be within this many queues.
_MIN_WAITS, _QUEUE_MARGIN = 3, 1.5
# Fewer or shorter rounds might be too short to time, so then no step after the first wait is cut.
_MIN_ROUNDS_S, _MIN_ROUNDS_SPANS = 1.0, 10
# The inputs' sizes change if one half of the run has this many times the other's.
_CHANGING_SIZES = 1.2
# The GPU may never report the last few spans. Its clock failed if it reported under this share.
_MIN_GPU_SHARE = 0.5
_COMPILED_AT_START = (
    "startup_s includes the first compilation, as no DataLoader shows when the first step began."
)
_THREADS = (
    "The observer gives no step time: several threads call the model at once. Name the function "
    "that runs one round of them with step_on."
)
_UNCLEAR = (
    "The observer gives no step time: the job's optimizers step at different rates, so it is "
    "not clear where a training step ends."
)


class _TimedSpan(NamedTuple):
    span: Span
    # By the GPU's clock if the process has one.
    interval: Interval
    host_seconds: float
    pauses: dict[str, float]


def pauses_by_step(process: Process) -> dict[int, dict[str, float]]:
    """Return the causes of each paused step."""
    counts = Counter(cause for span in process.spans for cause in span.pauses)
    rare = {cause for cause, count in counts.items() if count <= _ROUTINE_SHARE * process.steps}
    rare = (rare | {TRACE}) - {_EXIT}
    return {
        span.step: {_CAUSES.get(c, c): seconds for c, seconds in span.pauses.items() if c in rare}
        for span in process.spans
        if not rare.isdisjoint(span.pauses)
    }


def _timed_spans(process: Process, pauses: dict[int, dict[str, float]]) -> Iterator[_TimedSpan]:
    """Yield the spans after the first step, each with the pauses of any rank that fell in it."""
    uses_gpu = len(process.gpu_seconds) >= _MIN_GPU_SHARE * len(process.spans)
    paused_steps = sorted(pauses, reverse=True)
    time = process.spans[0].time
    for before, span in pairwise(process.spans):
        host_seconds = span.time - before.time
        seconds = process.gpu_seconds.get(span.step) if uses_gpu else host_seconds
        start, time = time, time + (host_seconds if seconds is None else seconds)
        causes: dict[str, float] = {}
        while paused_steps and paused_steps[-1] <= span.step:
            step = paused_steps.pop()
            if step > before.step:
                causes |= pauses[step]
        if seconds is not None and _EXIT not in span.pauses:
            interval = Interval(start, time, span.step - before.step)
            yield _TimedSpan(span, interval, host_seconds, causes)


def _pause_metrics(spans: Sequence[_TimedSpan], found: Speed) -> dict[str, float]:
    """Return the time lost to pauses, in all and by cause: their spans' time beyond the pace."""
    lost: dict[str, float] = {}
    warmup_s = found.metrics.get("warmup_s")
    steady_start, steady_end = found.steady[0].start, found.steady[-1].end
    other_stalls_s = found.metrics.get("paused_s", 0.0)
    for span, interval, _, pauses in spans:
        if not pauses:
            continue
        if steady_start <= interval.start < steady_end:
            other_stalls_s -= interval.seconds
        elif pauses.keys() == {_COMPILATION} and span.step <= EARLY_STEPS:
            continue  # This is warm-up.
        left_s = max(0.0, interval.seconds - interval.steps * found.metrics["step_time_s"])
        if warmup_s and TRACE in pauses and interval.end <= steady_start:
            warmup_s = max(warmup_s - left_s, 0.0)
        # A checkpoint's own time is known. The rest goes to an evaluation, if there was one.
        causes = sorted(pauses)
        for cause in causes:
            seconds = left_s if cause == causes[-1] else min(left_s, pauses[cause])
            lost[cause] = lost.get(cause, 0.0) + seconds
            left_s -= seconds
    if not lost:
        return {}
    metrics = {f"paused/{cause}_s": seconds for cause, seconds in lost.items()}
    if warmup_s is not None:
        metrics["warmup_s"] = warmup_s
    return metrics | {"paused_s": sum(lost.values()) + max(0.0, other_stalls_s)}


def _recurring_s(spans: Sequence[_TimedSpan], found: Speed) -> tuple[float, bool]:
    """Return what recurring pauses add to a mean step, and whether a long one may yet recur."""
    step_s, last_step = found.metrics["step_time_s"], spans[-1].span.step
    # The step of each pause, and the time that it lost, by its cause.
    lost: dict[str, dict[int, float]] = {}
    for span, interval, _, pauses in spans:
        # An evaluation often ends with a checkpoint, and the two then have one rhythm.
        cause = max(pauses, default=TRACE, key=lambda one: (one in (TRACE, _COMPILATION), one))
        if cause not in (TRACE, _COMPILATION):
            losses = lost.setdefault(cause, {})
            # Where the batches are the steps, the step before an evaluation holds its start.
            earlier_s = losses.pop(span.step - 1, 0.0) if interval.steps == 1 else 0.0
            losses[span.step] = earlier_s + max(0.0, interval.seconds - interval.steps * step_s)
    added_s, may_recur = 0.0, False
    for losses in lost.values():
        steps, mean_s = list(losses), fmean(losses.values())
        if len(steps) > 1:
            period = max((steps[-1] - steps[0]) / (len(steps) - 1), last_step / (len(steps) + 1))
            added_s += mean_s / period
        elif mean_s > _LONG_PAUSE_SHARE * steps[0] * step_s:
            may_recur |= last_step - steps[0] < phases.QUIET_GAPS * steps[0]
    return added_s, may_recur


def _has_changing_sizes(spans: Sequence[_TimedSpan]) -> bool:
    """Return whether the models get much more or much less in the later half of the steps."""
    spans = [timed for timed in spans if timed.span.is_counted]
    sizes = [
        sum(model.get("elements", 0) for timed in half for model in timed.span.models.values())
        / max(sum(timed.interval.steps for timed in half), 1)
        for half in (spans[: len(spans) // 2], spans[len(spans) // 2 :])
    ]
    return max(sizes) > _CHANGING_SIZES * min(sizes) > 0


def _are_rounds_of_workers(spans: list[_TimedSpan], waits: list[int], prefetched: int) -> bool:
    """Return whether a queue of this many batches explains all the steps that do not wait."""
    if not _MIN_WAITS <= len(waits) < len(spans):
        return False

    def batches_and_seconds(start: int, end: int) -> tuple[int, float]:
        some = spans[start:end]
        return sum(t.span.batches for t in some), sum(t.host_seconds for t in some)

    stretches = pairwise([*waits, len(spans)])
    longest = max(batches_and_seconds(first + 1, last)[0] for first, last in stretches)
    early, early_s = batches_and_seconds(0, waits[0] + 1)
    later, later_s = batches_and_seconds(waits[0] + 1, waits[-1] + 1)
    if later_s < _MIN_ROUNDS_S or waits[-1] - waits[0] < _MIN_ROUNDS_SPANS:
        return False
    head_start = early - early_s * later / later_s
    return longest < prefetched and abs(head_start) < _QUEUE_MARGIN * prefetched


def _without_prefetched(spans: list[_TimedSpan], prefetched: int) -> list[_TimedSpan]:
    """Drop the steps of a loop that waits for data, if their batches were ready before."""
    share = sum(t.span.wait_s for t in spans) / (sum(t.host_seconds for t in spans) or 1)
    if share <= _LOADER_BOUND_SHARE:
        return spans
    waits = [n for n, t in enumerate(spans) if t.span.wait_s > share * t.host_seconds / 2]
    usual_s = median(spans[n].span.wait_s for n in waits)
    full_waits = [n for n in waits if spans[n].span.wait_s > usual_s / 2]
    if _are_rounds_of_workers(spans, full_waits, prefetched):
        # The queue is as empty after the first wait as after the last.
        return spans[full_waits[0] + 1 : full_waits[-1] + 1]
    # If only a few spans wait, the others are usual ones.
    is_head_start = len(waits) > len(spans) / 5 and waits[0] < len(spans) // 3
    return spans[waits[0] :] if is_head_start else spans


def _timing(process: Process, spans: Sequence[_TimedSpan]) -> Timing:
    unpaused = [timed for timed in spans if not timed.pauses]
    working = _without_prefetched(unpaused, process.identity.prefetched)
    intervals, began = [timed.interval for timed in working], process.identity.first_batch_time
    has_changing_sizes = _has_changing_sizes(working)
    has_data = has_changing_sizes or any(timed.span.batches for timed in working)
    timing = Timing(
        intervals,
        began,
        waits_s={timed.interval.start: timed.span.wait_s for timed in working},
        is_whole_pass=has_data and not process.was_cut,
        has_changing_sizes=has_changing_sizes,
        is_unfinished=process.was_cut,
        has_long_steps=process.identity.step_kind == StepKind.FUNCTION,
    )
    if began is None and intervals:
        # Without a DataLoader, nothing shows when the first step began.
        first = process.spans[0]
        timing.began, timing.estimated_from = first.time - first.step * intervals[-1].pace, 1
    return timing


def _within(spans: Sequence[_TimedSpan], stretches: Sequence[Interval]) -> Iterator[_TimedSpan]:
    remaining = list(reversed(stretches))
    for timed in spans:
        while remaining and remaining[-1].end <= timed.interval.start:
            remaining.pop()
        if remaining and remaining[-1].start <= timed.interval.start:
            yield timed


def measure(process: Process, pauses: dict[int, dict[str, float]], started: float) -> Speed:
    """Return the speed of a process that has steps. `pauses` are those of all its job's ranks."""
    if not process.is_countable:
        return Speed(notes=[] if ObserverPart.STEPS in process.faults else [_UNCLEAR])
    spans = list(_timed_spans(process, pauses))
    speed = phases.split(_timing(process, spans), started).adding({"steps": process.steps})
    if speed.is_startup_estimated and process.totals.get("compile_s"):
        speed = speed.adding({}, _COMPILED_AT_START)
    if not speed.steady:
        return speed
    steady = list(_within(spans, speed.steady))
    if process.identity.is_chosen and any(t.span.work.get("handovers") for t in steady[1:]):
        return Speed(notes=[_THREADS])
    metrics, host_s = _pause_metrics(spans, speed), sum(t.host_seconds for t in steady)
    recurring_s, may_recur = _recurring_s(spans, speed)
    metrics["step_time_with_pauses_s"] = speed.metrics["step_time_s"] + recurring_s
    if ObserverPart.DATA_LOADERS not in process.faults and any(t.span.batches for t in steady):
        metrics["input_wait_pct"] = 100 * sum(t.span.wait_s for t in steady) / host_s
    if collections_s := [t.span.work["gc_s"] for t in steady if "gc_s" in t.span.work]:
        metrics["garbage_collection_pct"] = 100 * sum(collections_s) / host_s
    counted = work.count(process, [(timed.span, timed.interval.steps) for timed in steady])
    return replace(speed.adding(metrics), work=counted, may_stall=speed.may_stall or may_recur)
