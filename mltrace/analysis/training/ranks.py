"""Combine the processes that the observer saw training into the figures of one job."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from mltrace.analysis.training import observed
from mltrace.analysis.training.observed import Pace
from mltrace.analysis.training.phases import Phases
from mltrace.formats.observer import Process

# Two step times agree if they differ by no more than this share.
AGREEMENT = 0.05
# A rank holds the others up if it is later than all of them by this share of a step.
_LATE_SHARE = 0.15
_MIN_FORWARD_SAMPLES = 5
_SEVERAL_TRAININGS = (
    "The observer gives no step time: {} separate processes trained, at different paces. "
    "Start each training as a job of its own."
)


@dataclass(frozen=True)
class Observed:
    """A training as the observer saw it. What is not known is None."""

    phases: Phases = field(default_factory=Phases)
    steps: int | None = None
    samples_per_step: float | None = None
    # Further metrics, and findings by their names.
    metrics: dict[str, float] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)
    last_step_time: float = 0.0
    # Whether the job went on for a few steps that do not count, until it was stopped.
    was_cut: bool = False
    # Whether a profiler slowed some steps. The log does not show which.
    was_traced: bool = False


def agree(*step_times: float) -> bool:
    return max(step_times) <= (1 + AGREEMENT) * min(step_times)


def cut(process: Process, last_time: float, last_step: float) -> Process:
    """Return the process without the spans after a time or a step."""
    spans = [span for span in process.spans if span.time <= last_time and span.step <= last_step]
    return replace(process, spans=spans)


def combine(processes: Sequence[Process], started: float) -> Observed:
    """Return the training of a job that started at `started`."""
    trainers = sorted((p for p in processes if p.spans), key=lambda p: p.identity.rank)
    if not trainers:
        return Observed()
    has_one_process_a_rank = len({p.identity.rank for p in trainers}) == len(trainers)
    measure = _one_training if has_one_process_a_rank else _separate_trainings
    last_step_time = max(process.spans[-1].time for process in trainers)
    was_traced = any(observed.TRACE in span.pauses for p in trainers for span in p.spans)
    return replace(measure(trainers, started), last_step_time=last_step_time, was_traced=was_traced)


def _one_training(trainers: Sequence[Process], started: float) -> Observed:
    # One rank's checkpoint pauses all of them.
    own_pauses = [observed.pauses_by_step(process) for process in trainers]
    pauses: dict[int, dict[str, float]] = {}
    for by_step in own_pauses:
        for step, causes in by_step.items():
            pauses[step] = pauses.get(step, {}) | causes
    paces = [observed.measure(process, pauses, started) for process in trainers]
    # The rank that paused most has the spans that are cut closest around the pauses.
    main = paces[own_pauses.index(max(own_pauses, key=len))]
    metrics = _rank_metrics(paces) if len(paces) > 1 else {}
    waits = [pace.input_wait_pct for pace in paces if pace.input_wait_pct is not None]
    if waits:
        metrics["input_wait_pct"] = max(waits)
    return Observed(main.phases, main.steps, _job_samples(paces), metrics, _straggler(paces))


def _separate_trainings(trainers: Sequence[Process], started: float) -> Observed:
    """Time a job that was restarted, or that ran several trainings, if they all had one pace."""
    paces = [observed.measure(p, observed.pauses_by_step(p), started) for p in trainers]
    step_times = [pace.step_time_s for pace in paces if pace.step_time_s]
    if step_times and not agree(*step_times):
        return Observed(Phases(notes=[_SEVERAL_TRAININGS.format(len(trainers))]))
    longest = max(paces, key=lambda pace: pace.phases.metrics.get("steady_s", 0))
    # The start-up and the count of steps are not the job's, so only the pace is kept.
    kept = {k: v for k, v in longest.phases.metrics.items() if k in ("step_time_s", "steady_s")}
    note = f"{len(trainers)} separate processes trained. The figures are those of the longest."
    return Observed(replace(longest.phases, metrics=kept, notes=[*longest.phases.notes, note]))


def _job_samples(paces: Sequence[Pace]) -> float | None:
    """Return the samples of a step over all ranks, counting those that share a batch once."""
    samples = [pace.samples_per_step for pace in paces if pace.samples_per_step]
    if len(samples) < len(paces):
        # Some ranks get their data from another, so nothing says how they divide it.
        return None
    identity = paces[0].process.identity
    return fmean(samples) * min(identity.data_replicas or identity.world_size, identity.world_size)


def _forward_s(pace: Pace) -> float | None:
    """Return the rank's usual time from the end of a step to its next backward pass."""
    samples = list(pace.process.forward_seconds.values())
    later = samples[len(samples) // 2 :]
    return median(later) if len(later) >= _MIN_FORWARD_SAMPLES else None


def _rank_metrics(paces: Sequence[Pace]) -> dict[str, float]:
    metrics = {}
    for pace in paces:
        figures = {
            "step_time_s": pace.step_time_s,
            "forward_s": _forward_s(pace),
            "input_wait_pct": pace.input_wait_pct,
        }
        for name, value in figures.items():
            if pace.step_time_s and value is not None:
                metrics[f"rank/{pace.process.identity.rank}/{name}"] = value
    return metrics


def _straggler(paces: Sequence[Pace]) -> dict[str, str]:
    """Name the rank that the others wait for. Their steps all take equally long."""
    step_times = [pace.step_time_s for pace in paces if pace.step_time_s]
    # The stages of a pipeline have different parameters, and differ in their timing by design.
    are_replicas = len({pace.process.identity.parameters for pace in paces}) == 1
    if len(paces) < 2 or len(step_times) < len(paces) or not are_replicas:
        return {}
    step_s = max(step_times)
    measures: dict[str, list[float | None]] = {
        "waits for its DataLoader": [(p.input_wait_pct or 0) / 100 * step_s for p in paces],
        "takes to reach the backward pass": [_forward_s(pace) for pace in paces],
    }
    for activity, values in measures.items():
        known = sorted((value, index) for index, value in enumerate(values) if value is not None)
        if len(known) < len(paces):
            continue
        (next_s, _), (late_s, index) = known[-2:]
        if late_s - next_s >= _LATE_SHARE * step_s:
            return {
                "straggler": f"Rank {paces[index].process.identity.rank} holds the others up: in a "
                f"step of {1000 * step_s:.3g} ms, the time that it {activity} is "
                f"{1000 * late_s:.3g} ms, and no other rank's is over {1000 * next_s:.3g} ms. "
                "Check that rank's data, its CPU cores and its GPU."
            }
    return {}
