"""Profile the steps that the observer traced in one process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from mltrace.features.traces import measure, ranges
from mltrace.features.traces.profile import Profile
from mltrace.features.traces.trace import Trace
from mltrace.features.training import observed
from mltrace.formats.observer import Process

# Traced steps whose inputs are this many times as large or as small as usual do not fit the others.
_MAX_SIZE_FACTOR = 1.5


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


def size_ratio(process: Process) -> float:
    """Return the size of the models' inputs in a traced step, over that in an untraced one."""
    pauses, window = observed.pauses_by_step(process), process.window
    # The elements and the steps, by whether they were traced.
    totals = {False: [0.0, 0.0], True: [0.0, 0.0]}
    for before, span in pairwise(process.spans[:-1]):
        if span.is_counted and not pauses.get(span.step, {}).keys() - {observed.TRACE}:
            total = totals[window.first_step <= span.step <= window.last_step]
            total[0] += sum(model.get("elements", 0) for model in span.models.values())
            total[1] += span.step - before.step
    usual, traced = (elements / (steps or 1) for elements, steps in totals.values())
    return traced / usual if traced and usual else 1.0


def fitted(profile: Profile, metrics: Mapping[str, float], process: Process) -> Profile | None:
    """Fit a process's profile to the job's untraced steps. Return None if that is not possible."""
    step_s, ratio = metrics.get("step_time_s"), size_ratio(process)
    if not step_s or max(ratio, 1 / ratio) > _MAX_SIZE_FACTOR:
        return None
    rank = process.identity.rank
    wait_pct = metrics.get(f"rank/{rank}/input_wait_pct", metrics.get("input_wait_pct", 0))
    flops = profile.flops._replace(error=max(profile.flops.error, abs(ratio - 1)))
    return replace(profile, flops=flops).fitted(step_s, step_s * wait_pct / 100)
