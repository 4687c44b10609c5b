"""Give a loop's speed by the better of two clocks: the observer's, or else the log's.

`until` and finalizing both call `measure`, so the figure that stops a job is the one it reports.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from mltrace.analysis.part import without
from mltrace.analysis.training import Training
from mltrace.features.training import accumulation, log_clock, ranks, throughput
from mltrace.features.training.intervals import total
from mltrace.features.training.observed import TRACE
from mltrace.features.training.phases import Speed
from mltrace.formats.observer import Identity, Process
from mltrace.record import tag_names
from mltrace.record.notes import Note, NoteKind

# What runs store as the name of the log's clock. The observer's are those of StepKind.
LOG = "log"
_OTHER_STEPS = (
    "step_time_s is that of the log's {:.0f} steps, in which the optimizer stepped only {} times. "
    "Train for longer to time the optimizer's steps."
)
_PARTLY_OBSERVED = "step_time_s comes from the log, because the observer saw only the first steps."
_DISAGREEMENT = (
    "The log shows {:.3g} s a step, and the observer {:.3g} s, which is step_time_s. A log may "
    "count the batches of an accumulation as steps, or include pauses."
)


def measure(training: Training, processes: Sequence[Process] | None, started: float) -> Speed:
    """Return the speed of a job. `processes` is None if the job ran without the observer."""
    by_log, trainers = log_clock.measure(training, started), [p for p in processes or () if p.spans]
    observed = ranks.combine(trainers, started)
    # A profiler slows some steps, and the log does not show which.
    was_traced = any(TRACE in span.pauses for process in trainers for span in process.spans)
    is_observed = observed.steady and (not by_log.steady or _saw_most(trainers, by_log))
    identity = max(trainers, key=lambda p: p.steps).identity if trainers else Identity()
    if identity.is_chosen and not was_traced:
        if by_log.steady and is_observed and (parts := _parts_of_logged_step(observed, by_log)):
            # The script knows better than the observer what it calls a step.
            own = replace(
                by_log, tags={tag_names.STEP_TIME_FROM: LOG}, work=observed.work.times(parts)
            )
            return throughput.added_to(own, training, may_accumulate=True)
        if not is_observed:
            # A few calls of a model are no loop, and such a job is compared by its wall time.
            observed = Speed(notes=[] if by_log.steady else observed.notes)
    if by_log.steady and not (is_observed or was_traced):
        speed = throughput.added_to(replace(by_log, tags={tag_names.STEP_TIME_FROM: LOG}), training)
        return speed if processes is None else speed.adding({}, *_why_from_log(observed, by_log))
    if not (observed.metrics or observed.notes):
        return throughput.added_to(by_log, training) if log_clock.step_sources(training) else by_log
    was_cut = any(process.was_cut for process in trainers)
    speed = observed.adding(_steps(observed, by_log, was_cut) | _startup(observed, by_log))
    if not is_observed:
        # Neither clock has timed the whole training, and the observer knows better why.
        metrics = without(speed.metrics, "rank/", "input_wait_pct")
        return throughput.added_to(replace(speed, metrics=metrics, tags={}), training)
    # A script's own profile of its data counts where the observer saw no DataLoader.
    metrics = {key: value for key, value in by_log.metrics.items() if key == "input_wait_pct"}
    tags = speed.tags | {tag_names.STEP_TIME_FROM: identity.step_kind}
    if identity.step_name:
        tags[tag_names.STEP_NAME] = identity.step_name
    speed = replace(speed, metrics=metrics | speed.metrics, tags=tags)
    step_s = speed.metrics["step_time_s"]
    logged_step_s = by_log.metrics.get("step_time_s", step_s)
    if not (ranks.agree(logged_step_s, step_s) or was_traced):
        text = _DISAGREEMENT.format(logged_step_s, step_s)
        speed = speed.adding({}, Note(text, NoteKind.CLOCKS_DISAGREE))
    return throughput.added_to(speed, training, accumulation.is_likely(step_s / logged_step_s))


def _parts_of_logged_step(observed: Speed, by_log: Speed) -> float:
    """Return how many of the observer's steps make one of the log's, or 0 if it is about one."""
    ratio = by_log.metrics["step_time_s"] / observed.metrics["step_time_s"]
    if not accumulation.is_likely(ratio):
        return 0
    return round(ratio) if ranks.agree(ratio, round(ratio)) else ratio


def _saw_most(trainers: Sequence[Process], by_log: Speed) -> bool:
    """Return whether the observer saw a step in the later half of the log's steady phase."""
    middle = (by_log.steady[0].start + by_log.steady[-1].end) / 2
    return any(process.spans[-1].time >= middle for process in trainers)


def _why_from_log(observed: Speed, by_log: Speed) -> list[str]:
    if observed.steady:
        return [_PARTLY_OBSERVED]
    steps, logged_steps = observed.metrics.get("steps"), total(by_log.steady).steps
    if not steps:
        return observed.notes
    if accumulation.is_likely(logged_steps / steps):
        return [_OTHER_STEPS.format(by_log.metrics.get("steps", logged_steps), steps)]
    return []


def _steps(observed: Speed, by_log: Speed, was_cut: bool) -> dict[str, float]:
    """Return the log's count of steps if it is the higher: the job resumed from a checkpoint."""
    known = [speed.metrics["step_time_s"] for speed in (observed, by_log) if speed.steady]
    count_alike = not known or (len(known) == 2 and ranks.agree(*known))
    is_higher = by_log.metrics.get("steps", 0) > observed.metrics.get("steps", 0)
    return {"steps": by_log.metrics["steps"]} if count_alike and is_higher and not was_cut else {}


def _startup(observed: Speed, by_log: Speed) -> dict[str, float]:
    """Return the log's start-up time if it is the earlier: the observer's may be an estimate."""
    own, startup_s = observed.metrics.get("startup_s", 0), by_log.metrics.get("startup_s", math.inf)
    if not observed.is_startup_estimated or startup_s >= own:
        return {}
    metrics = {"startup_s": startup_s}
    if "warmup_s" in observed.metrics:
        metrics["warmup_s"] = observed.metrics["warmup_s"] + own - startup_s
    return metrics
