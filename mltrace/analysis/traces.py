"""The figures of a GPU trace that another tool recorded, for all its GPUs and for each."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from mltrace.analysis import resources
from mltrace.analysis.telemetry import DeviceStats, Stats
from mltrace.formats.trace import Sample, Trace
from mltrace.record.catalogue import GPU_FIELDS

_SAMPLES_AT_ONCE = 2000
# A pause in the sampling is this many usual gaps long, and this share of the whole.
_PAUSE_GAPS, _PAUSE_SHARE = 5, 0.01
# dmon's times are whole seconds.
_RESOLUTION_S = 1
_IDLE_PCT, _BUSY_PCT = 1, 10
_ENERGY = "gpu/energy_j"


@dataclass
class _Gpu:
    stats: DeviceStats = field(default_factory=DeviceStats)
    samples: int = 0
    longest_gap_s: float = 0.0
    goes_back: bool = False

    def add(self, samples: list[Sample]) -> None:
        rows = [sample.values for sample in samples]
        for name in set(chain.from_iterable(rows)):
            values = np.array([row[name] for row in rows if name in row])
            stats = self.stats.fields.setdefault(name, Stats(float(values[0])))
            stats.add(values, np.zeros(len(values), np.bool_))
        if times := [sample.time for sample in samples if sample.time is not None]:
            gaps = np.diff(times, prepend=self.stats.last_time if self.samples else times[0])
            self.longest_gap_s = max(self.longest_gap_s, float(gaps.max()))
            self.goes_back |= bool(gaps.min() < -_RESOLUTION_S)
            self.stats.first_time = min(self.stats.first_time, min(times))
            self.stats.last_time = times[-1]
        self.samples += len(samples)

    @property
    def is_unbroken(self) -> bool:
        """Whether it has times, and they are evenly enough spaced to integrate over."""
        span_s, longest_s = self.stats.last_time - self.stats.first_time, self.longest_gap_s
        usual_s = (span_s - longest_s) / max(self.samples - 2, 1)
        pause_s = max(_PAUSE_GAPS * usual_s, _PAUSE_SHARE * span_s, _RESOLUTION_S)
        return 0 < span_s < math.inf and longest_s <= pause_s and not self.goes_back


@dataclass(frozen=True)
class TraceFigures:
    samples: int
    # The gpu/ figures, and the last value of each system/ series.
    metrics: dict[str, float]
    by_gpu: dict[int, dict[str, float]]
    duration_s: float | None
    notes: list[str]


def _gather(samples: Iterable[Sample]) -> dict[int, _Gpu]:
    gpus: dict[int, _Gpu] = {}
    remaining = iter(samples)
    while batch := list(islice(remaining, _SAMPLES_AT_ONCE)):
        by_gpu: dict[int, list[Sample]] = {}
        for sample in batch:
            by_gpu.setdefault(sample.gpu, []).append(sample)
        for number, own in by_gpu.items():
            gpus.setdefault(number, _Gpu()).add(own)
    return dict(sorted(gpus.items()))


def _figures(gpus: dict[int, _Gpu], trace: Trace) -> dict[str, float]:
    devices = {str(number): gpu.stats for number, gpu in gpus.items()}
    capacities_mib = {str(number): trace.gpus[number].capacity_mib for number in gpus}
    metrics, _ = resources.summarise(devices, capacities_mib, assigned=True, samples_per_s=None)
    if not all(gpu.is_unbroken for gpu in gpus.values()):
        metrics.pop(_ENERGY, None)
    if any(gpu.samples < 2 for gpu in gpus.values()):
        metrics.pop("gpu/ecc_errors", None)
    return metrics


def _notes(gpus: dict[int, _Gpu], by_gpu: dict[int, dict[str, float]], timed: bool) -> list[str]:
    notes = []
    if any("power_w" in gpu.stats.fields and gpu.samples > 2 for gpu in gpus.values()):
        if not timed:
            notes.append("The trace has no times, so there is no energy. Give --interval.")
        elif not all(gpu.is_unbroken for gpu in gpus.values()):
            notes.append("The trace's times pause or go back, so there is no energy.")
    means = {n: own["gpu/mean_util_pct"] for n, own in by_gpu.items() if "gpu/mean_util_pct" in own}
    idle = [str(number) for number, mean in means.items() if mean < _IDLE_PCT]
    if idle and max(means.values()) > _BUSY_PCT:
        notes.append(f"Idle GPUs ({', '.join(idle)}) lower the means; see the figures of each.")
    return notes


def summarise(trace: Trace) -> TraceFigures:
    """Reads the trace to its end. No figure is of a steady phase: a trace shows no steps."""
    gpus = _gather(trace)
    by_gpu = {number: _figures({number: gpu}, trace) for number, gpu in gpus.items()}
    last = {
        f"system/gpu{number}/{series.name}": gpu.stats.fields[series.name].last
        for number, gpu in gpus.items()
        for series in GPU_FIELDS
        if series.merge and series.name in gpu.stats.fields
    }
    spans_s = [gpu.stats.last_time - gpu.stats.first_time for gpu in gpus.values()]
    known = trace.timed and not any(gpu.goes_back for gpu in gpus.values())
    return TraceFigures(
        sum(gpu.samples for gpu in gpus.values()),
        _figures(gpus, trace) | last,
        by_gpu,
        round(max(spans_s), 3) if known and spans_s else None,
        trace.notes + _notes(gpus, by_gpu, trace.timed),
    )
