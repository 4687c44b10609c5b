"""A run's course in a few hundred points, for reports to draw without its full samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.parquet

from mltrace.record.journal import History, Phase, Points, read_events
from mltrace.record.rundir import RunDir

_POINTS = 400
# Memory is that of the fullest GPU at its fullest; the others are means over the GPUs.
_FIELDS = ("util_pct", "memory_mib", "power_w")
LOSS = "train/loss"


def _gpu_series(run: RunDir, seconds: float) -> dict[str, list[list[float]]]:
    file = pyarrow.parquet.ParquetFile(run.artifacts.telemetry)
    if run.header.hints.imported:
        # Its end may not be known, but only how long its samples go on.
        for batch in file.iter_batches(columns=["elapsed_s"]):
            seconds = np.nanmax(batch.column(0).to_numpy(zero_copy_only=False), initial=seconds)
    width_s = max(seconds / _POINTS, 0.1)
    totals, counts = np.zeros((2, len(_FIELDS), _POINTS + 1))
    for batch in file.iter_batches(columns=["elapsed_s", *_FIELDS]):
        times, *columns = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
        buckets = np.clip(np.nan_to_num(times) / width_s, 0, _POINTS).astype(int)
        for n, values in enumerate(columns):
            measured = ~(np.isnan(values) | np.isnan(times))
            merge = np.maximum if _FIELDS[n] == "memory_mib" else np.add
            merge.at(totals[n], buckets[measured], values[measured])
            counts[n] += np.bincount(buckets[measured], minlength=_POINTS + 1)
    series = {}
    for name, total, count in zip(_FIELDS, totals, counts, strict=True):
        if len(filled := np.flatnonzero(count)) > 1:
            values = total[filled] / (1 if name == "memory_mib" else count[filled])
            series[name] = [((filled + 0.5) * width_s).round(2).tolist(), values.round(1).tolist()]
    return series


def _phases(
    history: History, started: float, metrics: Mapping[str, float]
) -> dict[str, list[float]]:
    phases, time = {}, metrics.get("startup_s")
    if time is not None:
        phases["start-up"] = [0, time]
        if "warmup_s" in metrics:
            steady = time + metrics["warmup_s"]
            phases["warm-up"] = [time, steady]
            phases["steady"] = [steady, steady + metrics["steady_s"] + metrics.get("paused_s", 0)]
    if "client_s" in metrics:
        begin = history.phases[Phase.CLIENT_STARTED] - started
        phases["steady"] = [begin, begin + metrics["client_s"]]
    return phases


def timeline(
    run: RunDir, history: History, ended: float, metrics: Mapping[str, float]
) -> dict[str, Any]:
    """Each series is its xs and its ys. Times are seconds from the start."""
    assert history.started is not None
    started = history.started.time
    series = _gpu_series(run, ended - started) if run.artifacts.telemetry.exists() else {}
    losses = sorted(
        (point.step, point.value)
        for event, _ in read_events(run.journal)
        for point in (event.points if isinstance(event, Points) else ())
        if point.key == LOSS and np.isfinite(point.value)
    )
    if len(losses) > 1:
        series[LOSS] = [list(axis) for axis in zip(*losses, strict=True)]
    return {"phases": _phases(history, started, metrics), "series": series}
