"""The table that ends a run or a sweep."""

from collections.abc import Mapping, Sequence

from mltrace.record.model import Result
from mltrace.report import kernels
from mltrace.report.layout import cell, columns

_STEADY_UTIL, _MEAN_UTIL = "gpu/steady_util_pct", "gpu/mean_util_pct"
# Each column shows the first of its metrics that a run has.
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


def _cell(metrics: Mapping[str, float], keys: Sequence[str]) -> str:
    key = next((key for key in keys if key in metrics), "")
    if key == "attention/shapes":
        return f"{metrics[key]:,.0f}"
    return cell(metrics.get(key)) + ("*" if key == _MEAN_UTIL else "")


def _remarks(arms: Sequence[tuple[str, Result]]) -> list[str]:
    remarks = []
    speeds = (
        r.tags["mltrace.samples_per_step_from"] for _, r in arms if "samples_per_s" in r.metrics
    )
    if sources := ", ".join(dict.fromkeys(speeds)):
        remarks.append(f"Samples per step from: {sources}")
    if any("attention/shapes" in result.metrics for _, result in arms):
        remarks.append("Times are geometric means over the shapes; peaks are of decode and prefill")
    if any(_MEAN_UTIL in r.metrics and _STEADY_UTIL not in r.metrics for _, r in arms):
        remarks.append("* over the whole run, which has no steady phase")
    if any("mltrace.timed_under" in result.tags for _, result in arms):
        remarks.append("(ncu): it replays kernels, so these times are not the job's own")
    return remarks + [f"{name}: {result.cause}" for name, result in arms if result.cause]


def render(kind: str, arms: Sequence[tuple[str, Result | None]]) -> str:
    layout = _BY_KIND.get(kind, _TRAINING) | _ALWAYS
    rows = []
    for name, result in arms:
        outcome = "no result" if result is None else str(result.outcome)
        if result and (profiler := result.tags.get("mltrace.timed_under")):
            outcome += f" ({profiler})"
        metrics = result.metrics if result else {}
        rows.append([name, outcome, *(_cell(metrics, keys) for keys in layout.values())])
    finished = [(name, result) for name, result in arms if result]
    parts = [columns(["arm", "outcome", *layout], rows, left=2), *_remarks(finished)]
    if captured := [arm for arm in finished if "mltrace.kernel" in arm[1].tags]:
        parts += ["", kernels.side_by_side(captured)]
    return "\n".join(parts)
