"""Profile the steps that the observer traced in one process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from mltrace.features.traces import measure, ranges
from mltrace.features.traces.profile import Profile
from mltrace.features.traces.trace import Trace
from mltrace.features.training import observed
from mltrace.formats.observer import Process, Span

# Traced steps whose inputs are this many times as large or as small as usual do not fit the others.
_MAX_SIZE_FACTOR = 1.5
# Occasional inferences matter if a step without them takes less than this share of a mean one.
_SHORT_STEP_SHARE = 0.9
# The profiler never makes a step faster. On a GPU, only a change of its clock can, and by less.
_MIN_TRACED_SHARE = 0.8


class _Steps(NamedTuple):
    span: Span
    number: int
    seconds: float

    @property
    def inferences(self) -> float:
        return self.span.work.get("inferences", 0) / self.number


def profile_of(trace: Trace, process: Process) -> Profile | None:
    """Return the mean of the whole steps that held no other pause, or None if there is none."""
    pauses = observed.pauses_by_step(process)
    skipped = [step for step, causes in pauses.items() if causes.keys() - {observed.TRACE}]
    # A job that ends within the window leaves the mark of a step that never ended.
    steps = ranges.marked_steps(trace, [*skipped, process.window.last_step + 1])
    if not steps:
        return None
    return replace(measure.profile(trace, steps), sync_lines=process.window.sync_lines)


def is_timed(traced: Process, processes: Sequence[Process]) -> bool:
    """Return whether the job's step time holds for the traced process.

    It need not if the rank had another process, and this one was too short to show its own pace.
    """
    if sum(bool(p.spans) and p.identity.rank == traced.identity.rank for p in processes) < 2:
        return True
    return bool(observed.measure(traced, observed.pauses_by_step(traced), 0.0).steady)


def _usual_and_traced(process: Process) -> tuple[list[_Steps], list[_Steps]]:
    """Return the spans whose work was counted, apart from those with another pause."""
    pauses, window = observed.pauses_by_step(process), process.window
    usual: list[_Steps] = []
    traced: list[_Steps] = []
    for before, span in pairwise(process.spans[:-1]):
        if span.is_counted and not pauses.get(span.step, {}).keys() - {observed.TRACE}:
            seconds = process.gpu_seconds.get(span.step, span.time - before.time)
            is_traced = window.first_step <= span.step <= window.last_step
            (traced if is_traced else usual).append(_Steps(span, span.step - before.step, seconds))
    return usual, traced


def size_ratio(process: Process) -> float:
    """Return the size of the models' inputs in a traced step, over that in an untraced one."""
    usual, traced = (
        sum(model.get("elements", 0) for steps in some for model in steps.span.models.values())
        / (sum(steps.number for steps in some) or 1)
        for some in _usual_and_traced(process)
    )
    return traced / usual if traced and usual else 1.0


def _data_wait_s(metrics: Mapping[str, float], process: Process) -> float:
    own = f"rank/{process.identity.rank}/input_wait_pct"
    return metrics["step_time_s"] * metrics.get(own, metrics.get("input_wait_pct", 0)) / 100


def misses_long_steps(profile: Profile, metrics: Mapping[str, float], process: Process) -> bool:
    """Return whether some steps do much more, and the trace lacks them or has too many of them.

    Their work would otherwise be taken for idle time, or for that of every step.
    """
    step_s = metrics["step_time_s"] - _data_wait_s(metrics, process)
    if profile.on_gpu and profile.step_s < _MIN_TRACED_SHARE * step_s:
        return True
    usual, traced = _usual_and_traced(process)
    # The first traced step may share its span with earlier ones.
    traced = [steps for steps in traced if steps.number == 1]
    if not (usual and traced):
        return False
    least = min(steps.inferences for steps in (*usual, *traced))
    fewer, more = sorted(
        sum((steps.inferences - least) * steps.number for steps in some)
        / sum(steps.number for steps in some)
        for some in (usual, traced)
    )
    if more <= _MAX_SIZE_FACTOR * fewer:
        return False
    paces = [(s.seconds - s.span.wait_s) / s.number for s in usual if s.inferences == least]
    return min(median(paces or [profile.step_s]), profile.step_s) < _SHORT_STEP_SHARE * step_s


def fitted(profile: Profile, metrics: Mapping[str, float], process: Process) -> Profile | None:
    """Fit a process's profile to the job's untraced steps. Return None if that is not possible."""
    step_s, ratio = metrics.get("step_time_s"), size_ratio(process)
    if not step_s or max(ratio, 1 / ratio) > _MAX_SIZE_FACTOR:
        return None
    if misses_long_steps(profile, metrics, process):
        return None
    flops = profile.flops._replace(error=max(profile.flops.error, abs(ratio - 1)))
    return replace(profile, flops=flops).fitted(step_s, _data_wait_s(metrics, process))


def at_steady_clock(
    profile: Profile, metrics: Mapping[str, float], throttling: Mapping[str, float]
) -> Profile:
    """Lengthen the kernels of a fitted profile to what they take on the throttled card.

    The profiler lets the card rest, which raises its clock. What the kernels gain from that would
    be taken for idle time. Both the clock's loss and NVML's busy time limit the correction.
    """
    if not (profile.on_gpu and profile.compute_s and throttling.get("clock_mhz")):
        return profile
    busy_s = profile.step_s * metrics.get("gpu/steady_util_pct", 0) / 100 - profile.communication_s
    most = throttling["top_clock_mhz"] / throttling["clock_mhz"]
    return profile.slowed(max(1, min(busy_s / (profile.compute_s + profile.copy_s), most)))
