"""The table of a run or a comparison: its cells, and the remarks under it."""

from collections.abc import Mapping, Sequence
from itertools import compress

from mltrace.analysis.comparison.arms import Arm
from mltrace.analysis.comparison.compare import BY_SHAPE, Comparison, Entry
from mltrace.record import tag_names
from mltrace.report.layout import cell

_STEADY_UTIL, _MEAN_UTIL = "gpu/steady_util_pct", "gpu/mean_util_pct"
# Each column shows the first of its metrics that an arm has.
_TRAINING = {
    "samples/s": ["samples_per_s"],
    "step time s": ["step_time_s"],
    "start-up s": ["startup_s"],
}
_SERVING = {
    "latency ms": [
        "reported/median_e2e_latency_ms",
        "reported/median_e2el_ms",
        "client/median_latency_ms",
    ],
    "first token ms": ["reported/median_ttft_ms", "client/median_ttft_ms"],
    "tokens/s": ["reported/output_throughput"],
    "start-up s": ["startup_s"],
}
_ATTENTION = {
    "shapes": ["attention/shapes"],
    **{f"{kind} us": [f"attention/{kind}/geomean_us"] for kind in ("decode", "prefill", "mixed")},
    "peak GB/s": ["attention/decode/peak_gb_per_s"],
    "peak TFLOP/s": ["attention/prefill/peak_tflop_per_s"],
}
_BY_KIND = {"serve": _SERVING, "attention": _ATTENTION}
_ALWAYS = {
    "wall s": ["wall_s"],
    "peak memory MiB": ["gpu/peak_memory_mib"],
    "util %": [_STEADY_UTIL, _MEAN_UTIL],
    "energy J": ["gpu/energy_j"],
}


def layout(comparison: Comparison) -> dict[str, list[str]]:
    """The metrics of each column, by its title."""
    columns = _BY_KIND.get(comparison.arms[0].runs[0].kind, _TRAINING) | _ALWAYS
    metric = comparison.metric
    if metric and metric != BY_SHAPE and not any(metric in keys for keys in columns.values()):
        return {metric: [metric]} | columns
    return columns


def percent(ratio: float) -> str:
    return f"{ratio - 1:+,.1%}" if ratio < 100 else "over 100 times"


def _cell(metrics: Mapping[str, float], keys: Sequence[str]) -> str:
    key = next((key for key in keys if key in metrics), "")
    if key == "attention/shapes":
        return f"{metrics[key]:,.0f}"
    return cell(metrics.get(key)) + ("*" if key == _MEAN_UTIL else "")


def _outcome(arm: Arm) -> str:
    text = arm.outcome
    if arm.good and len(arm.good) < len(arm.runs):
        text = f"{len(arm.good)} ok, {len(arm.runs) - len(arm.good)} {text}"
    return f"{text} ({tool})" if (tool := arm.tags.get(tag_names.TIMED_UNDER)) else text


def _verdict_cells(entry: Entry) -> list[str]:
    found, runs = entry.difference, str(len(entry.arm.runs))
    if entry.identical_repeats:
        runs += " (identical)"
    if found is None or entry.against is entry.arm:
        return [runs, "baseline" if found else "-", "-", "-"]
    interval = " to ".join(map(percent, found.interval)) if found.interval else "-"
    return [runs, percent(found.ratio), interval, found.verdict or "-"]


def cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """The titles and the rows. The first two columns are text."""
    columns, entries = layout(comparison), comparison.entries
    compared = sum(entry.difference is not None for entry in entries) > 1
    repeated = any(len(entry.arm.runs) > 1 for entry in entries)
    wanted = {"runs": repeated, "change": compared or comparison.passed_over is not None}
    wanted |= dict.fromkeys(("95% interval", "verdict"), compared and repeated)
    rows = [
        [
            entry.arm.name,
            _outcome(entry.arm),
            *compress(_verdict_cells(entry), wanted.values()),
            *(_cell(entry.arm.metrics, keys) for keys in columns.values()),
        ]
        for entry in entries
    ]
    return ["arm", "outcome", *compress(wanted, wanted.values()), *columns], rows


def remarks(arms: Sequence[Arm]) -> list[str]:
    found = []
    speeds = (
        a.tags.get(tag_names.SAMPLES_PER_STEP_FROM) for a in arms if "samples_per_s" in a.metrics
    )
    if sources := ", ".join(dict.fromkeys(filter(None, speeds))):
        found.append(f"Samples per step from: {sources}")
    if any("attention/shapes" in arm.metrics for arm in arms):
        found.append("Times are geometric means over the shapes; peaks are of decode and prefill")
    if any(_MEAN_UTIL in arm.metrics and _STEADY_UTIL not in arm.metrics for arm in arms):
        found.append("* over the whole run, which has no steady phase")
    if any(tag_names.TIMED_UNDER in arm.tags for arm in arms):
        found.append("(ncu): it replays kernels, so these times are not the job's own")
    causes = ((arm.name, run.cause) for arm in arms for run in arm.runs if run.cause)
    return found + [f"{name}: {cause}" for name, cause in dict(causes).items()]
