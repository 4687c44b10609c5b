"""Give a training's speed by the better of two clocks: the observer's, or else the log's."""

from mltrace.analysis.training.intervals import total
from mltrace.analysis.training.progress import Speed, Training
from mltrace.analysis.training.ranks import Observed, agree
from mltrace.record import tag_names

# An optimizer's step that is this many times as long as the log's may hold several batches.
_ACCUMULATION_FACTOR = 1.5
NOT_OBSERVED = (
    "The observer saw no optimizer step. It cannot get into `python -I`, a container, or a process "
    "whose PYTHONPATH was replaced, and it knows only PyTorch's optimizers."
)
_FROM_LOG = f"step_time_s comes from the log. {NOT_OBSERVED} observe=false turns it off."
_OTHER_STEPS = (
    "step_time_s is that of the log's {:.0f} steps, in which the optimizer stepped only {} times. "
    "Train for longer to time the optimizer's steps."
)
_PARTLY_OBSERVED = "step_time_s comes from the log, because the observer saw only the first steps."
_DISAGREEMENT = (
    "The log shows {:.3g} s a step, and the optimizer {:.3g} s, which is step_time_s. A log may "
    "count the batches of an accumulation as steps, or include pauses."
)


def best_speed(training: Training, observed: Observed | None, started: float) -> Speed:
    """Return the job's speed. `observed` is None if the job ran without the observer."""
    logged = training.speed(started)
    if observed and observed.phases.steady and not _ends_early(observed, logged):
        return _observed_speed(training, observed, logged)
    if logged.phases.steady and not (observed and observed.was_traced):
        logged.tags[tag_names.STEP_TIME_FROM] = "log"
        logged.notes.extend(_why_not_observed(observed, logged) if observed else [])
    elif observed and (observed.steps or observed.phases.notes):
        # Neither clock gives a step time, and the observer knows better why.
        metrics = observed.phases.metrics | _steps(observed, logged) | _startup(observed, logged)
        speed = Speed(observed.phases, metrics, notes=list(observed.phases.notes))
        training.add_samples(speed, observed.samples_per_step)
        return speed
    return logged


def _ends_early(observed: Observed, logged: Speed) -> bool:
    """Return whether the log's training mostly came after the last step that the observer saw."""
    steady = logged.phases.steady
    return bool(steady) and observed.last_step_time < (steady[0].start + steady[-1].end) / 2


def _why_not_observed(observed: Observed, logged: Speed) -> list[str]:
    if observed.phases.steady:
        return [_PARTLY_OBSERVED]
    if not observed.steps:
        return observed.phases.notes or [_FROM_LOG]
    logged_steps = total(logged.phases.steady).steps
    if logged_steps > _ACCUMULATION_FACTOR * observed.steps:
        return [_OTHER_STEPS.format(logged.metrics.get("steps", logged_steps), observed.steps)]
    return []


def _steps(observed: Observed, logged: Speed) -> dict[str, float]:
    """Return the count of steps. The log's is higher if the job resumed from a checkpoint."""
    counts = [observed.steps]
    step_times = [clock.phases.metrics.get("step_time_s") for clock in (observed, logged)]
    known = [seconds for seconds in step_times if seconds]
    if not observed.was_cut and (not known or (len(known) == 2 and agree(*known))):
        counts.append(int(logged.metrics.get("steps", 0)))
    steps = max(count or 0 for count in counts)
    return {"steps": steps} if steps else {}


def _startup(observed: Observed, logged: Speed) -> dict[str, float]:
    """Return the log's start-up time if it is the earlier: the observer's may be an estimate."""
    own, by_log = observed.phases.metrics.get("startup_s"), logged.metrics.get("startup_s")
    if by_log is None or own is None or not observed.phases.is_startup_estimated or by_log >= own:
        return {}
    metrics = {"startup_s": by_log}
    if "warmup_s" in observed.phases.metrics:
        metrics["warmup_s"] = observed.phases.metrics["warmup_s"] + own - by_log
    return metrics


def _observed_speed(training: Training, observed: Observed, logged: Speed) -> Speed:
    # A script's own profile of its data counts where the observer saw no DataLoader.
    metrics = {key: value for key, value in logged.metrics.items() if key == "input_wait_pct"}
    metrics |= observed.phases.metrics | observed.metrics
    metrics |= _steps(observed, logged) | _startup(observed, logged)
    tags = {tag_names.FINDING_PREFIX + name: text for name, text in observed.findings.items()}
    tags[tag_names.STEP_TIME_FROM] = "optimizer"
    speed = Speed(observed.phases, metrics, tags, list(observed.phases.notes))
    step_s = metrics["step_time_s"]
    logged_step_s = logged.metrics.get("step_time_s", step_s)
    if not (agree(logged_step_s, step_s) or observed.was_traced):
        speed.notes.append(_DISAGREEMENT.format(logged_step_s, step_s))
    may_accumulate = step_s > _ACCUMULATION_FACTOR * logged_step_s
    training.add_samples(speed, observed.samples_per_step, may_accumulate)
    return speed
