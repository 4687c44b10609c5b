"""The figures of a GPU trace that another tool recorded, for all its GPUs and for each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from mltrace.analysis.gpu import resources
from mltrace.analysis.gpu.telemetry import DeviceStats
from mltrace.formats.gpu.monitor_file import Sample, Trace
from mltrace.record.catalogue import GPU_FIELDS

_SAMPLES_AT_ONCE = 2000
_IDLE_PCT, _BUSY_PCT = 1, 10


@dataclass(frozen=True)
class TraceFigures:
    samples: int
    # The gpu/ figures, and the last value of each system/ series.
    metrics: dict[str, float]
    by_gpu: dict[int, dict[str, float]]
    duration_s: float | None
    notes: list[str]


def _add(gpu: DeviceStats, samples: list[Sample]) -> None:
    rows = [sample.values for sample in samples]
    names = set(chain.from_iterable(rows))
    columns = {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}
    gpu.add(np.array([sample.time for sample in samples], np.float64), columns)


def _gather(samples: Iterable[Sample]) -> dict[int, DeviceStats]:
    gpus: dict[int, DeviceStats] = {}
    remaining = iter(samples)
    while batch := list(islice(remaining, _SAMPLES_AT_ONCE)):
        by_gpu: dict[int, list[Sample]] = {}
        for sample in batch:
            by_gpu.setdefault(sample.gpu, []).append(sample)
        for number, own in by_gpu.items():
            _add(gpus.setdefault(number, DeviceStats()), own)
    return dict(sorted(gpus.items()))


def figures(
    gpus: Mapping[str, DeviceStats], capacities_mib: Mapping[str, float | None]
) -> tuple[dict[str, float], list[str]]:
    """The gpu/ metrics and notes on them, for `inspect` and for `import` alike."""
    metrics, notes = resources.summarise(gpus, capacities_mib, assigned=True, samples_per_s=None)
    if any(gpu.samples < 2 for gpu in gpus.values()):
        metrics.pop("gpu/ecc_errors", None)
    timed = [gpu for gpu in gpus.values() if gpu.times.span_s]
    counts = [gpu.fields["power_w"].count for gpu in timed if "power_w" in gpu.fields]
    if counts and min(counts) < resources.MIN_POWER_SAMPLES:
        notes.append(
            f"There is no energy: it takes {resources.MIN_POWER_SAMPLES} samples of each GPU's "
            f"power, and the trace has {min(counts)}."
        )
    elif counts and len(counts) < len(gpus):
        notes.append("Not all GPUs have samples of power, so there is no energy of them all.")
    return metrics, notes


def _notes(
    gpus: dict[int, DeviceStats], by_gpu: dict[int, dict[str, float]], timed: bool
) -> list[str]:
    notes = []
    if not timed and any("power_w" in gpu.fields and gpu.samples > 2 for gpu in gpus.values()):
        notes.append("The trace has no times, so there is no energy. Give --interval.")
    means = {n: own["gpu/mean_util_pct"] for n, own in by_gpu.items() if "gpu/mean_util_pct" in own}
    idle = [str(number) for number, mean in means.items() if mean < _IDLE_PCT]
    if idle and max(means.values()) > _BUSY_PCT:
        notes.append(f"Idle GPUs ({', '.join(idle)}) lower the means; see the figures of each.")
    return notes


def summarise(trace: Trace) -> TraceFigures:
    """Reads the trace to its end. No figure is of a steady phase: a trace shows no steps."""
    gpus = _gather(trace)
    sizes_mib = {str(number): gpu.capacity_mib for number, gpu in trace.gpus.items()}
    metrics, notes = figures({str(number): gpu for number, gpu in gpus.items()}, sizes_mib)
    by_gpu = {number: figures({str(number): gpu}, sizes_mib)[0] for number, gpu in gpus.items()}
    last = {
        f"system/gpu{number}/{series.name}": gpu.fields[series.name].last
        for number, gpu in gpus.items()
        for series in GPU_FIELDS
        if series.merge and series.name in gpu.fields
    }
    spans_s = [gpu.times.span_s for gpu in gpus.values()]
    known = trace.timed and not any(gpu.times.goes_back for gpu in gpus.values())
    return TraceFigures(
        sum(gpu.samples for gpu in gpus.values()),
        metrics | last,
        by_gpu,
        round(max(spans_s), 3) if known and spans_s else None,
        trace.notes + notes + _notes(gpus, by_gpu, trace.timed),
    )
