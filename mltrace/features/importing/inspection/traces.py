"""Summarise a trace of torch.profiler."""

from mltrace.features.importing.detect import InputFile
from mltrace.features.importing.inspection.summaries import Summary
from mltrace.features.traces import findings, measure, ranges, summary, tables
from mltrace.features.traces.profile import Row, by_class, by_kernel, by_operator
from mltrace.features.traces.trace import Trace, notes_on, read_trace

_LISTED = 50
_SLOWED = "The profiler slows the host, so the job itself has less idle time than this trace."


def _listed(rows: list[Row]) -> list[dict[str, object]]:
    return [
        {"name": row.kernel or row.operator or row.work_class, "class": row.work_class}
        | {"calls": row.calls, "seconds": row.seconds}
        for row in rows[:_LISTED]
    ]


def _top_kernel(trace: Trace) -> str | None:
    """Return the kernel that takes longest over the whole file."""
    times: dict[str, float] = {}
    for work in trace.gpu_work:
        if work.is_kernel:
            times[work.name] = times.get(work.name, 0.0) + work.end - work.start
    return max(times, key=lambda name: times[name], default=None)


def summarise_trace(file: InputFile) -> Summary:
    trace = read_trace(file.path)
    profile = measure.profile(trace)
    found = findings.find(profile)
    notes = [_SLOWED] if trace.gpu_work else ["The trace has no work of a GPU."]
    notes += notes_on(trace)
    if len({work.device for work in trace.gpu_work}) > 1:
        notes.append("The trace has several GPUs. The figures are those of the busiest.")
    extra = {
        "steps": len(ranges.marked_steps(trace)),
        "gpu_events": len(trace.gpu_work),
        "top_kernel": _top_kernel(trace),
        # The lists are for the mean of this many steps, or for the whole file if it is 0.
        "mean_of_steps": profile.steps,
        "classes": _listed(by_class(profile.rows)),
        "operators": _listed(by_operator(profile.rows)),
        "kernels": _listed(by_kernel(profile.rows)),
        "modules": tables.module_records(profile),
        "shapes": tables.shape_records(profile),
        "findings": list(found.values()),
    }
    metrics = measure.totals(trace) | (profile.work_metrics() if profile.steps else {})
    return Summary(trace.event_count, metrics, extra, summary.as_text(profile), notes)
