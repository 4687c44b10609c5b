"""Summarise a monitor file, such as nvidia-smi's CSV: for all its GPUs, and for each one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mltrace.analysis.gpu import resources
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.features.importing.monitors.monitor_file import MonitorFile
from mltrace.record.catalogue import GPU_FIELDS
from mltrace.record.samples import MIN_POWER_SAMPLES

# A GPU counts as idle below this mean utilization, and as busy above that.
_IDLE_PCT, _BUSY_PCT = 1, 10


@dataclass(frozen=True)
class MonitorFigures:
    samples: int
    # The gpu/ figures, and the last value of each system/ series.
    metrics: dict[str, float]
    by_gpu: dict[int, dict[str, float]]
    duration_s: float | None
    notes: list[str]


def _statistics_by_gpu(file: MonitorFile) -> dict[int, DeviceStats]:
    gpus: dict[int, DeviceStats] = {}
    for samples in file.blocks():
        for number in np.unique(samples.gpus).tolist():
            rows = np.flatnonzero(samples.gpus == number)
            columns = {name: column[rows] for name, column in samples.values.items()}
            gpus.setdefault(number, DeviceStats()).add(samples.times[rows], columns)
    return dict(sorted(gpus.items()))


def figures(
    gpus: Mapping[str, DeviceStats], capacities_mib: Mapping[str, float | None]
) -> tuple[dict[str, float], list[str]]:
    """Return the gpu/ metrics and notes on them, for both `inspect` and `import`."""
    metrics, notes = resources.gpu_metrics(gpus, capacities_mib)
    # New errors are the difference between the first sample and the last.
    if any(gpu.samples < 2 for gpu in gpus.values()):
        metrics.pop("gpu/ecc_errors", None)
    timed = [gpu for gpu in gpus.values() if gpu.times.span_s]
    counts = [gpu.fields["power_w"].count for gpu in timed if "power_w" in gpu.fields]
    if counts and min(counts) < MIN_POWER_SAMPLES:
        notes.append(
            f"There is no energy: it takes {MIN_POWER_SAMPLES} samples of each GPU's "
            f"power, and the monitor file has {min(counts)}."
        )
    elif counts and len(counts) < len(gpus):
        notes.append("Not all GPUs have samples of power, so there is no energy of them all.")
    return metrics, notes


def _notes(
    gpus: dict[int, DeviceStats], by_gpu: dict[int, dict[str, float]], timed: bool
) -> list[str]:
    notes = []
    if not timed and any("power_w" in gpu.fields and gpu.samples > 2 for gpu in gpus.values()):
        notes.append("The monitor file has no times, so there is no energy. Give --interval.")
    means = {n: own["gpu/mean_util_pct"] for n, own in by_gpu.items() if "gpu/mean_util_pct" in own}
    idle = [str(number) for number, mean in means.items() if mean < _IDLE_PCT]
    if idle and max(means.values()) > _BUSY_PCT:
        notes.append(f"Idle GPUs ({', '.join(idle)}) lower the means; see the figures of each.")
    return notes


def summarise(file: MonitorFile) -> MonitorFigures:
    """Read the file to its end. It shows no steps, so no figure is of a steady phase."""
    gpus = _statistics_by_gpu(file)
    sizes_mib = {str(number): gpu.capacity_mib for number, gpu in file.gpus.items()}
    metrics, notes = figures({str(number): gpu for number, gpu in gpus.items()}, sizes_mib)
    by_gpu = {number: figures({str(number): gpu}, sizes_mib)[0] for number, gpu in gpus.items()}
    for number, gpu in gpus.items():
        for field in GPU_FIELDS:
            if field.merge and field.name in gpu.fields:
                metrics[f"system/gpu{number}/{field.name}"] = gpu.fields[field.name].last
    spans_s = [gpu.times.span_s for gpu in gpus.values()]
    has_duration = file.timed and not any(gpu.times.goes_back for gpu in gpus.values())
    return MonitorFigures(
        sum(gpu.samples for gpu in gpus.values()),
        metrics,
        by_gpu,
        round(max(spans_s), 3) if has_duration and spans_s else None,
        file.notes + notes + _notes(gpus, by_gpu, file.timed),
    )
