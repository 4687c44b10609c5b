"""Combine the processes that the observer saw training into the figures of one job."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from mltrace.features.training import observed, work
from mltrace.features.training.phases import Speed
from mltrace.formats.observer import Process
from mltrace.record import tag_names
from mltrace.record.findings import Finding
from mltrace.record.notes import doubt

_Metrics = dict[str, float]
# Two step times agree if they differ by no more than this share.
_AGREEMENT = 0.05
# A rank holds the others up if it is later than all of them by this share of a step.
_LATE_SHARE = 0.15
_MIN_FORWARD_SAMPLES = 5
_SEVERAL_TRAININGS = (
    "The observer gives no step time: {} separate processes ran a loop, at different paces. "
    "Start each as a job of its own."
)


def agree(*step_times: float) -> bool:
    return max(step_times) <= (1 + _AGREEMENT) * min(step_times)


def combine(processes: Sequence[Process], started: float) -> Speed:
    """Return the speed, by the observer's clock, of a job that started at `started`."""
    trainers = sorted((p for p in processes if p.spans), key=lambda p: p.identity.rank)
    if not trainers:
        return Speed()
    if len({p.identity.rank for p in trainers}) < len(trainers):
        return _separate_trainings(trainers, started)
    # One rank's checkpoint pauses all of them.
    own_pauses = [observed.pauses_by_step(process) for process in trainers]
    pauses: dict[int, dict[str, float]] = {}
    for by_step in own_pauses:
        for step, causes in by_step.items():
            pauses[step] = pauses.get(step, {}) | causes
    speeds = [observed.measure(process, pauses, started) for process in trainers]
    # The rank that paused most has the spans that are cut closest around the pauses.
    main = speeds[own_pauses.index(max(own_pauses, key=len))]
    if not main.steady:
        return main
    ranks = [speed.metrics | _forward_s(p) for p, speed in zip(trainers, speeds, strict=True)]
    metrics = main.metrics | _job_metrics(trainers, ranks)
    counted = work.of_job([speed.work for speed in speeds], trainers)
    return replace(main, metrics=metrics, tags=_straggler(trainers, ranks), work=counted)


def _separate_trainings(trainers: Sequence[Process], started: float) -> Speed:
    """Time a job that was restarted, or that ran several trainings, if they all had one pace."""
    speeds = [observed.measure(p, observed.pauses_by_step(p), started) for p in trainers]
    step_times = [speed.metrics["step_time_s"] for speed in speeds if speed.steady]
    if step_times and not agree(*step_times):
        return Speed(notes=[_SEVERAL_TRAININGS.format(len(trainers))])
    longest = max(speeds, key=lambda speed: speed.metrics.get("steady_s", 0))
    # The start-up and the count of steps are not the job's, so only the pace is kept.
    kept = {k: v for k, v in longest.metrics.items() if k.startswith(("step_time", "steady_s"))}
    note = f"{len(trainers)} separate processes ran a loop. The figures are those of the longest."
    return replace(longest, metrics=kept, work=work.Work(), notes=[*longest.notes, doubt(note)])


def _forward_s(process: Process) -> _Metrics:
    """Return the rank's usual time from the end of a step to its next backward pass."""
    samples = list(process.forward_seconds.values())
    later = samples[len(samples) // 2 :]
    return {"forward_s": median(later)} if len(later) >= _MIN_FORWARD_SAMPLES else {}


def _known(ranks: Sequence[_Metrics], name: str) -> list[float]:
    return [figures[name] for figures in ranks if name in figures]


def _job_metrics(trainers: Sequence[Process], ranks: Sequence[_Metrics]) -> _Metrics:
    """Return each rank's own figures, and the largest shares of a step that any rank loses."""
    metrics = {}
    for process, figures in zip(trainers, ranks, strict=True):
        for name in ("step_time_s", "forward_s", "input_wait_pct"):
            if len(ranks) > 1 and "step_time_s" in figures and name in figures:
                metrics[f"rank/{process.identity.rank}/{name}"] = figures[name]
    for name in ("input_wait_pct", "garbage_collection_pct"):
        if shares := _known(ranks, name):
            metrics[name] = max(shares)
    return metrics


def _straggler(trainers: Sequence[Process], ranks: Sequence[_Metrics]) -> dict[str, str]:
    """Name the rank that the others wait for. Their steps all take equally long."""
    step_times = _known(ranks, "step_time_s")
    # The stages of a pipeline have different parameters, and differ in their timing by design.
    are_replicas = len({process.identity.parameters for process in trainers}) == 1
    if len(ranks) < 2 or len(step_times) < len(ranks) or not are_replicas:
        return {}
    step_s = max(step_times)
    measures = {
        "waits for its DataLoader": [r.get("input_wait_pct", 0) / 100 * step_s for r in ranks],
        "takes to reach the backward pass": _known(ranks, "forward_s"),
    }
    for activity, values in measures.items():
        if len(values) < len(ranks):
            continue
        next_s, late_s = sorted(values)[-2:]
        if late_s - next_s >= _LATE_SHARE * step_s:
            rank = trainers[values.index(late_s)].identity.rank
            text = (
                f"Rank {rank} holds the others up: in a "
                f"step of {1000 * step_s:.3g} ms, the time that it {activity} is "
                f"{1000 * late_s:.3g} ms, and no other rank's is over {1000 * next_s:.3g} ms. "
                "Check that rank's data, its CPU cores and its GPU."
            )
            finding = Finding(text, rank=rank, step_s=step_s, late_s=late_s, others_s=next_s)
            return {f"{tag_names.FINDING_PREFIX}straggler": finding}
    return {}
