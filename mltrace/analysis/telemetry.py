"""The full-rate samples: as one Parquet table, and summarised. Streams, in bounded memory."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from mltrace.analysis.phases import Interval
from mltrace.record.catalogue import GPU_FIELDS, HOST_FIELDS
from mltrace.record.files import replacing
from mltrace.record.rundir import RunDir

Floats = NDArray[np.float64]

_BLOCK_BYTES = 8 << 20
# NVML renews utilization every 0.2 s, as the mean of the 0.2 s before.
_UTIL_LAG_S = 0.4
_THERMAL_REASONS = 0x20 | 0x40
_FIELDS = list(dict.fromkeys(field.name for field in (*GPU_FIELDS, *HOST_FIELDS)))
SCHEMA = pa.schema(
    [("time", pa.float64()), ("elapsed_s", pa.float64()), ("device", pa.string())]
    + [(name, pa.float64()) for name in _FIELDS]
)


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

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, values: Floats, steady: NDArray[np.bool_]) -> None:
        self.last = float(values[-1])
        self.peak = max(self.peak, float(values.max()))
        self.total += float(values.sum())
        self.count += len(values)
        self.steady_total += float(values[steady].sum())
        self.steady_count += int(steady.sum())


@dataclass
class DeviceStats:
    fields: dict[str, Stats] = field(default_factory=dict)
    first_time: float = np.inf
    last_time: float = -np.inf
    # The times of the energy counter's first and last reading.
    energy_span: tuple[float, float] = (np.inf, -np.inf)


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


def _within(stretches: Sequence[Interval], times: Floats, lag_s: float = 0) -> NDArray[np.bool_]:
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
    steady, settled = _within(stretches, times), _within(stretches, times, _UTIL_LAG_S)
    encoded = table["device"].combine_chunks().dictionary_encode()
    columns = {name: table[name].to_numpy() for name in _FIELDS}
    columns |= _derived(columns)
    for code, name in enumerate(encoded.dictionary.to_pylist()):
        rows = np.flatnonzero(encoded.indices.to_numpy() == code)
        device = devices.setdefault(name, DeviceStats())
        device.first_time = min(device.first_time, times[rows[0]])
        device.last_time = times[rows[-1]]
        for key, column in columns.items():
            measured = rows[~np.isnan(column[rows])]
            if len(measured):
                stats = device.fields.setdefault(key, Stats(float(column[measured[0]])))
                stats.add(column[measured], (settled if key == "util_pct" else steady)[measured])
                if key == "energy_j":
                    first = min(device.energy_span[0], times[measured[0]])
                    device.energy_span = first, times[measured[-1]]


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
