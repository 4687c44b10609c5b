"""The summary of a GPU trace."""

from pathlib import Path

from mltrace.analysis.gpu import monitor_files
from mltrace.commands.inspection.summary import Summary
from mltrace.formats.detect import Format, open_trace
from mltrace.report.layout import cell, columns

_SHOWN = ("peak_memory_mib", "mean_util_pct", "peak_util_pct", "mean_power_w", "energy_j")


def of_trace(path: Path, found: Format, names: str | None, interval_s: float | None) -> Summary:
    with open_trace(path, names, interval_s) as trace:
        figures = monitor_files.summarise(trace)
    gpus = [
        {"index": number, **trace.gpus[number]._asdict(), "metrics": metrics}
        for number, metrics in figures.by_gpu.items()
    ]
    rows = (
        [str(number), trace.gpus[number].name or "-", *(cell(own.get(f"gpu/{k}")) for k in _SHOWN)]
        for number, own in figures.by_gpu.items()
    )
    text = columns(["gpu", "name", *_SHOWN], rows, left=2)
    extra = {"gpus": gpus, "duration_s": figures.duration_s}
    return Summary(found, figures.samples, figures.metrics, extra, text, figures.notes)
