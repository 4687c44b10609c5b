"""Reduce a run to a few hundred points, so that reports can draw it without its samples."""

from typing import Any

import numpy as np
import pyarrow.parquet

from mltrace.formats.logs.observations import LOSS
from mltrace.record.journal import History, Phase, Points, read_events
from mltrace.record.model import Result
from mltrace.record.rundir import RunDir

_POINTS = 400
# If the log shows no loss, these series of the script's own logger stand in.
_LOGGED_LOSSES = ("logged/loss", "logged/train/loss", "logged/train_loss", "logged/Loss/train")
# A point of memory is the peak of the fullest GPU. The others are means over all the GPUs.
_FIELDS = ("util_pct", "memory_mib", "power_w")


def _gpu_series(run: RunDir, seconds: float) -> dict[str, list[list[float]]]:
    """Merge the samples into buckets of equal width, reading one batch at a time."""
    file = pyarrow.parquet.ParquetFile(run.artifacts.telemetry)
    if run.header.hints.imported:
        # An imported run's end may not be known, so its last sample sets the length.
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
        filled = np.flatnonzero(count)
        if len(filled) > 1:
            values = total[filled] / (1 if name == "memory_mib" else count[filled])
            series[name] = [((filled + 0.5) * width_s).round(2).tolist(), values.round(1).tolist()]
    return series


def _phases(history: History, started: float, metrics: dict[str, float]) -> dict[str, list[float]]:
    """Return the start and the end of each phase that the metrics show."""
    phases = {}
    if "startup_s" in metrics:
        phases["start-up"] = [0, metrics["startup_s"]]
        if "warmup_s" in metrics:
            begin = metrics["startup_s"] + metrics["warmup_s"]
            phases["warm-up"] = [metrics["startup_s"], begin]
            phases["steady"] = [begin, begin + metrics["steady_s"] + metrics.get("paused_s", 0)]
    if "client_s" in metrics:
        begin = history.phases[Phase.CLIENT_STARTED] - started
        phases["steady"] = [begin, begin + metrics["client_s"]]
    return phases


def _losses(run: RunDir) -> list[tuple[int, float]]:
    """Return the step and the value of each finite loss in the journal, sorted by step."""
    found: dict[str, list[tuple[int, float]]] = {key: [] for key in (LOSS, *_LOGGED_LOSSES)}
    for event, _ in read_events(run.journal):
        if isinstance(event, Points):
            for point in (point for point in event.points if point.key in found):
                found[point.key].append((point.step, point.value))
    losses = next(filter(None, found.values()), [])
    return sorted((step, loss) for step, loss in losses if np.isfinite(loss))


def overview(run: RunDir, history: History, result: Result) -> dict[str, Any]:
    """Return the run's phases, and each series as its x values and its y values.

    Times are in seconds from the job's start. The loss's x values are steps.
    """
    assert history.started is not None
    started = history.started.time
    series = _gpu_series(run, result.ended - started) if run.artifacts.telemetry.exists() else {}
    losses = _losses(run)
    if len(losses) > 1:
        series[LOSS] = [list(axis) for axis in zip(*losses, strict=True)]
    return {"phases": _phases(history, started, result.metrics), "series": series}
