"""The full-rate samples: as one Parquet table, and summarised. Streams, in bounded memory."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from mltrace.analysis.training.intervals import Interval
from mltrace.record.catalogue import GPU_FIELDS, HOST_FIELDS
from mltrace.record.files import replacing
from mltrace.record.rundir import RunDir

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_BLOCK_BYTES = 8 << 20
# NVML renews utilization every 0.2 s, as the mean of the 0.2 s before.
_UTIL_LAG_S = 0.4
_THERMAL_REASONS = 0x20 | 0x40
# A pause is this many usual gaps long.
_PAUSE_GAPS = 5
# Long gaps are a slower rate of sampling if there are this many of them, and none is longer.
_GAPS_OF_A_RATE, _SLOWEST_RATE_S = 10, 60
# dmon's times are whole seconds.
_RESOLUTION_S = 1
# Gaps are counted by their size, in classes that are 2% wide.
_CLASSES_AN_OCTAVE = 32
# Samples are uneven if this many gaps, and this share, differ from the usual by this factor.
_ODD_GAPS, _ODD_SHARE, _ODD_FACTOR = 3, 0.1, 1.6
# An error of this share is not worth a figure's loss, or a note.
_NEGLIGIBLE = 0.01
_FIELDS = list(dict.fromkeys(field.name for field in (*GPU_FIELDS, *HOST_FIELDS)))
SCHEMA = pa.schema(
    [("time", pa.float64()), ("elapsed_s", pa.float64()), ("device", pa.string())]
    + [(name, pa.float64()) for name in _FIELDS]
)


@dataclass
class Spacing:
    """The times of a series of samples. Without times, it has no span."""

    first: float = math.inf
    last: float = -math.inf
    goes_back: bool = False
    first_gap_s: float | None = None
    last_gap_s: float = 0.0
    _gaps: Counter[float] = field(default_factory=Counter)
    _ties: int = 0

    def add(self, times: Floats) -> Floats:
        """Returns the gap before each of them that has one."""
        if np.isnan(times[0]):
            return times[:0]
        gaps = np.diff(times, prepend=self.last) if math.isfinite(self.last) else np.diff(times)
        self.first, self.last = min(self.first, float(times.min())), float(times[-1])
        if len(gaps):
            self.first_gap_s = float(gaps[0]) if self.first_gap_s is None else self.first_gap_s
            self.last_gap_s = float(gaps[-1])
            self.goes_back |= bool(gaps.min() < -_RESOLUTION_S)
            self._ties += int((gaps <= 0).sum())
            classes = (np.log2(gaps[gaps > 0]) * _CLASSES_AN_OCTAVE).round() / _CLASSES_AN_OCTAVE
            sizes, counts = np.unique(classes, return_counts=True)
            self._gaps.update(dict(zip((2**sizes).tolist(), counts.tolist(), strict=True)))
        return gaps

    @property
    def span_s(self) -> float:
        return max(self.last - self.first, 0.0)

    def _quantile_s(self, share: float) -> float:
        sizes = sorted(self._gaps)
        counts = np.cumsum([self._gaps[size] for size in sizes])
        return sizes[int(np.searchsorted(counts, max(share * (counts[-1] - 1), 1)))]

    @property
    def paused_s(self) -> float:
        if not self._gaps:
            return 0.0
        long_s = self._quantile_s(max(0.9, 1 - _GAPS_OF_A_RATE / self._gaps.total()))
        slow_s = min(_PAUSE_GAPS * long_s, _SLOWEST_RATE_S)
        pause_s = max(_PAUSE_GAPS * self._quantile_s(0.5), slow_s, _RESOLUTION_S)
        return sum(size * count for size, count in self._gaps.items() if size > pause_s)

    @property
    def repeats(self) -> bool:
        """Many samples share their time, as those of two machines' GPUs with one index do."""
        return 2 * self._ties > self._gaps.total()

    @property
    def is_unbroken(self) -> bool:
        """Whether there are times, and they can be integrated over."""
        is_whole = self.span_s > 0 and self.paused_s <= _NEGLIGIBLE * self.span_s
        return is_whole and not (self.goes_back or self.repeats)

    @property
    def is_uneven(self) -> bool:
        """Beyond any sampler's jitter, by the count of the gaps or by their time."""
        if not self._gaps:
            return False
        usual_s = self._quantile_s(0.5)
        odd = {s: n for s, n in self._gaps.items() if max(s / usual_s, usual_s / s) > _ODD_FACTOR}
        count, odd_s = sum(odd.values()), sum(size * n for size, n in odd.items())
        many = count > _ODD_SHARE * self._gaps.total() or odd_s > _ODD_SHARE * self.span_s
        return count >= _ODD_GAPS and many


@dataclass
class Stats:
    """One field of one device."""

    first: float
    last: float = 0.0
    peak: float = -np.inf
    total: float = 0.0
    count: int = 0
    steady_total: float = 0.0
    steady_count: int = 0
    times: Spacing = field(default_factory=Spacing)
    # Over time, by trapezoids.
    integral: float = 0.0

    @property
    def _mean_over_time(self) -> float:
        """Each end stands for a whole gap, so that on even samples this is their plain mean."""
        before_s, after_s = (self.times.first_gap_s or 0) / 2, self.times.last_gap_s / 2
        ends = self.first * before_s + self.last * after_s
        return (self.integral + ends) / (self.times.span_s + before_s + after_s)

    @property
    def is_weighted(self) -> bool:
        """Whether the samples are so unevenly spaced that their plain mean would be wrong."""
        if not (self.times.is_uneven and self.times.is_unbroken):
            return False
        return not math.isclose(self._mean_over_time, self.total / self.count, rel_tol=_NEGLIGIBLE)

    @property
    def mean(self) -> float:
        return self._mean_over_time if self.is_weighted else self.total / self.count

    def add(self, values: Floats, times: Floats, steady: Flags) -> None:
        if len(gaps := self.times.add(times)):
            joined = np.append(self.last, values)[-len(gaps) - 1 :]
            self.integral += float(((joined[:-1] + joined[1:]) * gaps).sum()) / 2
        self.last = float(values[-1])
        self.peak = max(self.peak, float(values.max()))
        self.total += float(values.sum())
        self.count += len(values)
        self.steady_total += float(values[steady].sum())
        self.steady_count += int(steady.sum())


@dataclass
class DeviceStats:
    fields: dict[str, Stats] = field(default_factory=dict)
    times: Spacing = field(default_factory=Spacing)
    samples: int = 0

    def add(
        self, times: Floats, columns: Mapping[str, Floats], stretches: Sequence[Interval] = ()
    ) -> None:
        """NaN is a value that was not measured, or a time that is not known."""
        steady, settled = _within(stretches, times), _within(stretches, times, _UTIL_LAG_S)
        self.times.add(times)
        self.samples += len(times)
        for key, column in columns.items():
            if len(at := np.flatnonzero(~np.isnan(column))):
                stats = self.fields.setdefault(key, Stats(float(column[at[0]])))
                stats.add(column[at], times[at], (settled if key == "util_pct" else steady)[at])


def _tables(path: Path, started: float) -> Iterator[pa.Table]:
    if not path.exists():
        return
    convert = pyarrow.csv.ConvertOptions(
        column_types=SCHEMA, include_columns=SCHEMA.names, include_missing_columns=True
    )
    with path.open("rb") as file:
        header = file.readline()
        while block := file.read(_BLOCK_BYTES) + file.readline():
            # A kill, or a writer still at work, leaves the last row unfinished.
            if rows := block[: block.rfind(b"\n") + 1]:
                table = pyarrow.csv.read_csv(io.BytesIO(header + rows), convert_options=convert)
                elapsed = (table["time"].to_numpy() - started).round(3)
                yield table.set_column(1, "elapsed_s", pa.array(elapsed, from_pandas=True))
            if len(rows) < len(block):
                return


def _within(stretches: Sequence[Interval], times: Floats, lag_s: float = 0) -> Flags:
    edges = [edge for i in stretches if i.seconds > lag_s for edge in (i.start + lag_s, i.end)]
    return np.asarray(np.searchsorted(edges, times) % 2 == 1)


def _derived(columns: dict[str, Floats]) -> dict[str, Floats]:
    """Fields that only the diagnosis reads. NaN is "no sample"."""
    throttled, own = columns["throttled_pct"] > 0, columns["job_processes"]
    hot = np.nan_to_num(columns["clock_reasons"]).astype(np.int64) & _THERMAL_REASONS > 0
    return {
        "throttled_clock_mhz": np.where(throttled, columns["sm_clock_mhz"], np.nan),
        "thermal_pct": np.where(throttled, 100.0 * hot, np.nan),
        # In a container none of the pids may be known as the job's.
        "has_foreign": np.where(own > 0, columns["processes"] > own, np.nan),
    }


def _add(devices: dict[str, DeviceStats], table: pa.Table, stretches: Sequence[Interval]) -> None:
    times = table["time"].to_numpy()
    encoded = table["device"].combine_chunks().dictionary_encode()
    columns = {name: table[name].to_numpy() for name in _FIELDS}
    columns |= _derived(columns)
    for code, name in enumerate(encoded.dictionary.to_pylist()):
        rows = np.flatnonzero(encoded.indices.to_numpy() == code)
        own = {key: column[rows] for key, column in columns.items()}
        devices.setdefault(name, DeviceStats()).add(times[rows], own, stretches)


def convert(
    run: RunDir, target: Path, started: float, steady: Sequence[Interval]
) -> dict[str, DeviceStats]:
    """Write the Parquet file, and return the statistics of each device."""
    devices: dict[str, DeviceStats] = {}
    with (
        replacing(target) as scratch,
        pyarrow.parquet.ParquetWriter(scratch, SCHEMA, compression="zstd") as writer,
    ):
        for path in run.sample_files():
            for table in _tables(path, started):
                writer.write_table(table)
                _add(devices, table, steady)
    return devices
