"""Find what held one run's GPUs back.

Each rule returns its finding as {name: text}, with the evidence and a next step. It returns {} if
it finds nothing, or lacks the data to tell.
"""

from collections.abc import Mapping
from statistics import median

from mltrace.analysis.gpu.headroom import headroom
from mltrace.analysis.gpu.resources import steady_means
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.record.findings import FEED_ADVICE, Finding

# A GPU is starved below this utilization. Input is the cause if it takes this share of a step.
_STARVED_BELOW_PCT = 70
_INPUT_BOUND_PCT = 20
_MIN_STEADY_SAMPLES = 8
# Throttling counts if it lasts for this share of the time, and costs this share of the clock.
_THROTTLED_PCT, _CLOCK_LOSS_PCT = 20, 5
# A GPU lags if it is this far below the others: in a share of the clock, or in utilization.
_LAG_CLOCK_SHARE, _LAG_UTIL_POINTS = 0.08, 15
# A new process of the job's own looks foreign until the sampler next reads the process tree.
_MIN_FOREIGN_SAMPLES = 3
# Other work disturbs a job if it takes this share of the job's cores. If hardly any is idle, a
# little is enough: some percent of one core, and a share of all.
_OTHERS_SHARE = 0.5
_MIN_IDLE_SHARE, _LITTLE_PCT, _LITTLE_SHARE = 0.2, 25, 0.03
_MIN_HOST_SAMPLES = 2

Gpus = Mapping[str, DeviceStats]


def _starved(gpus: Gpus, metrics: Mapping[str, float]) -> dict[str, str]:
    """Report GPUs that are all often idle, and what they wait for if that is known."""
    busy = max(steady_means(gpus, "util_pct", _MIN_STEADY_SAMPLES).values(), default=100)
    if busy >= _STARVED_BELOW_PCT:
        return {}
    evidence = f"it is busy for {busy:.0f}% of the steady phase"
    waiting = metrics.get("input_wait_pct")
    if waiting is None:
        text = (
            f"The GPU is often idle: {evidence}. What it waits for is not known, as no DataLoader "
            "was seen. To find out, time the wait for a batch and print "
            "`[profile] step=N data=12ms`."
        )
        return {"starved": Finding(text, util_pct=busy)}
    evidence += f", and waiting for data takes {waiting:.0f}% of a step"
    name, text = "host_bound", f"The GPU waits for the host: {evidence}. Raise bs, or compile."
    if waiting >= _INPUT_BOUND_PCT:
        name, text = "starved", f"The GPU is starved by input: {evidence}. {FEED_ADVICE}"
    return {name: Finding(text, util_pct=busy, input_wait_pct=waiting)}


def _starved_without_gpu(metrics: Mapping[str, float]) -> dict[str, str]:
    waiting = metrics.get("input_wait_pct", 0)
    if waiting < _INPUT_BOUND_PCT:
        return {}
    text = f"The job is starved by input: waiting for data takes {waiting:.0f}% of a step."
    return {"starved": Finding(f"{text} {FEED_ADVICE}", input_wait_pct=waiting)}


def _throttled(gpus: Gpus) -> dict[str, str]:
    """Report the GPU that lost most to throttling.

    A card at its power limit often reports throttling while it loses almost nothing, so the clock
    must have fallen too.
    """
    cases = []
    for name, gpu in gpus.items():
        if "throttled_clock_mhz" not in gpu.fields:
            continue
        throttled, clock = gpu.fields["throttled_pct"], gpu.fields["throttled_clock_mhz"]
        share, when, slow_mhz = throttled.mean, "run", clock.mean
        if throttled.steady_count >= _MIN_STEADY_SAMPLES:
            share, when = throttled.steady_mean, "steady phase"
            slow_mhz = clock.steady_mean if clock.steady_count else slow_mhz
        top_mhz = gpu.fields["sm_clock_mhz"].peak
        loss = 100 * (1 - slow_mhz / top_mhz) if top_mhz else 0
        if share >= _THROTTLED_PCT and loss >= _CLOCK_LOSS_PCT:
            clocks = f"at {slow_mhz:,.0f} MHz against {top_mhz:,.0f}"
            figures = {"throttled_pct": share, "clock_mhz": slow_mhz, "top_clock_mhz": top_mhz}
            cases.append((share * loss, name, f"for {share:.0f}% of the {when}, {clocks}", figures))
    if not cases:
        return {}
    _, name, evidence, figures = max(cases)
    hot = gpus[name].fields.get("thermal_pct")
    if hot and hot.total >= gpus[name].fields["throttled_pct"].total / 2:
        return {
            "throttled": Finding(f"Heat slowed {name} {evidence}. Check its cooling.", **figures)
        }
    advice = "See whether its limit can be raised, and compare only runs with the same limit."
    return {"throttled": Finding(f"The power limit slowed {name} {evidence}. {advice}", **figures)}


def _lagging(gpus: Gpus) -> dict[str, str]:
    """Report a GPU that is less busy, or has a lower clock, than the others.

    Ranks that wait spin in NCCL and look busy, so the idle GPU is the one that they wait for.
    """
    for field, unit, advice in (
        ("util_pct", "% busy", "Check that rank's loader, its share of data and its CPU cores."),
        ("sm_clock_mhz", " MHz", "Check that card's cooling and power limit."),
    ):
        values = steady_means(gpus, field, _MIN_STEADY_SAMPLES)
        if len(values) > 1:
            name = min(values, key=values.__getitem__)
            others = median(value for other, value in values.items() if other != name)
            gap = _LAG_UTIL_POINTS if field == "util_pct" else _LAG_CLOCK_SHARE * others
            if others - values[name] >= gap:
                evidence = f"{values[name]:,.0f}{unit}, against {others:,.0f}"
                text = f"{name} lags the other GPUs: {evidence}. {advice}"
                figures = {field: values[name], f"others_{field}": others}
                return {"lagging": Finding(text, **figures)}
    return {}


def _shared(gpus: Gpus) -> dict[str, str]:
    """Report a GPU on which a process ran that was not the job's."""
    for name, gpu in gpus.items():
        present, foreign = gpu.fields.get("processes"), gpu.fields.get("has_foreign")
        at_start = present and present.first > 0
        if at_start or (foreign and foreign.total >= _MIN_FOREIGN_SAMPLES):
            when = "when the job started" if at_start else "while the job ran"
            advice = "Its load and memory count as the job's; run again on a free GPU."
            return {"shared": f"Another process was on {name} {when}. {advice}"}
    return {}


def busy_host(host: DeviceStats | None) -> dict[str, str]:
    """Report other work on the cores that the job may use, in its steady phase if it has one."""
    names = ("cpu_pct", "other_cpu_pct", "idle_cpu_pct")
    stats = [host.fields[name] for name in names if host and name in host.fields]
    if len(stats) < len(names) or stats[1].count < _MIN_HOST_SAMPLES:
        return {}
    is_steady = stats[1].steady_count >= _MIN_HOST_SAMPLES
    job, others, idle = (each.steady_mean if is_steady else each.mean for each in stats)
    whole = job + others + idle
    is_crowded = idle < _MIN_IDLE_SHARE * whole and others >= _LITTLE_SHARE * whole
    if others < _LITTLE_PCT or not (is_crowded or others >= _OTHERS_SHARE * whole):
        return {}
    text = (
        f"Other work kept {others / 100:.1f} of the job's CPU cores busy, and left "
        f"{idle / 100:.1f} idle. That can slow the job, so run it again on a quiet host."
    )
    return {"busy_host": Finding(text, cpu_pct=job, other_cpu_pct=others, idle_cpu_pct=idle)}


def _headroom(metrics: Mapping[str, float]) -> dict[str, str]:
    """Report a peak of memory that leaves much room, or very little."""
    share = metrics.get("gpu/peak_memory_pct")
    text = "" if share is None else headroom(share)
    return {"memory": Finding(text, peak_memory_pct=share)} if text else {}


def diagnose(gpus: Gpus, metrics: Mapping[str, float], distorted: bool) -> dict[str, str]:
    """Return the text of each finding, by its name.

    If a profiler has `distorted` the timings, findings on the steps are left out: ncu's replays,
    for example, make any job look starved.
    """
    findings = _throttled(gpus) | _shared(gpus)
    if distorted or "step_time_s" not in metrics:
        return findings
    if not gpus:
        return _starved_without_gpu(metrics)
    return findings | _starved(gpus, metrics) | _lagging(gpus) | _headroom(metrics)
