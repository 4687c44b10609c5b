"""Findings on one run, each with its evidence and a next step. None without the data for it."""

from collections.abc import Mapping
from statistics import median

from mltrace.analysis.gpu.telemetry import DeviceStats

_STARVED_BELOW_PCT = 70
_INPUT_BOUND_PCT = 20
_MIN_STEADY_SAMPLES = 8
_THROTTLED_PCT, _CLOCK_LOSS_PCT = 20, 5
_LAG_CLOCK_SHARE, _LAG_POINTS = 0.08, 15
# A job's own process is not known as such until the next look at its tree.
_MIN_FOREIGN_SAMPLES = 3
_ROOMY_PCT, _TIGHT_PCT = 50, 95

Gpus = Mapping[str, DeviceStats]


def _steady(gpus: Gpus, field: str) -> dict[str, float]:
    """The steady mean of each GPU; of none unless all have one."""
    stats = {name: gpu.fields.get(field) for name, gpu in gpus.items()}
    means = {
        name: s.steady_total / s.steady_count
        for name, s in stats.items()
        if s and s.steady_count >= _MIN_STEADY_SAMPLES
    }
    return means if len(means) == len(gpus) else {}


def _starved(gpus: Gpus, metrics: Mapping[str, float]) -> dict[str, str]:
    busy = max(_steady(gpus, "util_pct").values(), default=100)
    if busy >= _STARVED_BELOW_PCT:
        return {}
    evidence = f"it is busy for {busy:.0f}% of the steady phase"
    feed = "Add loader workers, or prepare the data ahead."
    waiting = metrics.get("input_wait_pct")
    if waiting is None:
        return {
            "starved": f"The GPU is often idle: {evidence}. The log does not show what it waits "
            "for. To find out, time the wait for a batch and print `[profile] step=N data=12ms`."
        }
    evidence += f", and waiting for data takes {waiting:.0f}% of a step"
    if waiting >= _INPUT_BOUND_PCT:
        return {"starved": f"The GPU is starved by input: {evidence}. {feed}"}
    return {"host_bound": f"The GPU waits for the host: {evidence}. Raise bs, or compile."}


def _throttled(gpus: Gpus) -> dict[str, str]:
    """A card at its power limit often reports throttling while it loses almost nothing."""
    cases = []
    for name, gpu in gpus.items():
        if slowed := gpu.fields.get("throttled_clock_mhz"):
            flagged, top = gpu.fields["throttled_pct"], gpu.fields["sm_clock_mhz"].peak
            share, when = flagged.mean, "run"
            if flagged.steady_count >= _MIN_STEADY_SAMPLES:
                share, when = flagged.steady_total / flagged.steady_count, "steady phase"
            loss = 100 * (1 - slowed.mean / top) if top else 0
            if share >= _THROTTLED_PCT and loss >= _CLOCK_LOSS_PCT:
                clocks = f"at {slowed.mean:,.0f} MHz against {top:,.0f}"
                cases.append((share * loss, name, f"for {share:.0f}% of the {when}, {clocks}"))
    if not cases:
        return {}
    _, name, evidence = max(cases)
    hot = gpus[name].fields.get("thermal_pct")
    if hot and hot.total >= gpus[name].fields["throttled_pct"].total / 2:
        return {"throttled": f"Heat slowed {name} {evidence}. Check its cooling."}
    advice = "See whether its limit can be raised, and compare only runs with the same limit."
    return {"throttled": f"The power limit slowed {name} {evidence}. {advice}"}


def _lagging(gpus: Gpus) -> dict[str, str]:
    """Ranks that wait spin in NCCL and look busy, so the idle GPU is the one that they wait for."""
    clocks, busy = _steady(gpus, "sm_clock_mhz"), _steady(gpus, "util_pct")
    for values, unit, advice in (
        (busy, "% busy", "Check that rank's loader, its share of the data and its CPU cores."),
        (clocks, " MHz", "Check that card's cooling and power limit."),
    ):
        if len(values) > 1:
            name = min(values, key=values.__getitem__)
            others = median(value for other, value in values.items() if other != name)
            gap = _LAG_POINTS if values is busy else _LAG_CLOCK_SHARE * others
            if others - values[name] >= gap:
                evidence = f"{values[name]:,.0f}{unit}, against {others:,.0f}"
                return {"lagging": f"{name} lags the other GPUs: {evidence}. {advice}"}
    return {}


def _shared(gpus: Gpus) -> dict[str, str]:
    for name, gpu in gpus.items():
        present, foreign = gpu.fields.get("processes"), gpu.fields.get("has_foreign")
        at_start = present and present.first > 0
        if at_start or (foreign and foreign.total >= _MIN_FOREIGN_SAMPLES):
            when = "when the job started" if at_start else "while the job ran"
            advice = "Its load and memory count as the job's; run again on a free GPU."
            return {"shared": f"Another process was on {name} {when}. {advice}"}
    return {}


def _headroom(metrics: Mapping[str, float]) -> dict[str, str]:
    share = metrics.get("gpu/peak_memory_pct")
    if share is None or _ROOMY_PCT <= share <= _TIGHT_PCT:
        return {}
    advice = "Sweep two batch sizes for an estimate of the largest."
    if share > _TIGHT_PCT:
        advice = "A longer input may not fit: lower bs, or use gradient checkpointing."
    return {"memory": f"The peak takes {share:.0f}% of the GPU's memory. {advice}"}


def diagnose(gpus: Gpus, metrics: Mapping[str, float], profiled: bool) -> dict[str, str]:
    """By the finding's name. A profiler's replays make any job look starved."""
    findings = _throttled(gpus) | _shared(gpus)
    if gpus and "step_time_s" in metrics and not profiled:
        findings |= _starved(gpus, metrics) | _lagging(gpus) | _headroom(metrics)
    return findings
