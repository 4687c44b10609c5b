"""Turn raw evidence into the series that MLflow gets: few points, however long the run.

MLflow cannot take a point back, and a live run's length is unknown. So resolution falls as a
series grows, and its number of points rises only with the logarithm of its length.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path

from mltrace.formats.logs.observations import Observation, Reading
from mltrace.record.catalogue import GPU_FIELDS, HOST_FIELDS, Field
from mltrace.record.files import read_lines
from mltrace.record.journal import MAX_POINTS, History, MetricPoint, Points
from mltrace.record.rundir import RunDir

_ALL_READINGS_UP_TO = 1000
_READINGS_PER_E_FOLD = 100
# A bucket is one second wide, or this fraction of the time so far: 1,100 points in a day.
_BUCKETS_PER_E_FOLD = 150
_ROWS_AT_ONCE = 4096


def in_batches(points: Iterable[MetricPoint]) -> Iterator[Points]:
    remaining = iter(points)
    while batch := list(islice(remaining, MAX_POINTS)):
        yield Points(batch)


@dataclass
class _Thinning:
    last: Reading
    count: int = 0
    next_kept: int = 1
    last_kept: bool = False
    has_been_nan: bool = False


class StepSeries:
    """Keeps a series' first thousand readings, then ever fewer; also its first NaN and its last."""

    def __init__(self, history: History, default_time: float) -> None:
        self._in_journal = history.logged
        self._default_time = default_time
        self._series: dict[str, _Thinning] = {}

    def points(self, observations: Iterable[Observation]) -> Iterator[MetricPoint]:
        for reading in observations:
            if isinstance(reading, Reading):
                series = self._series.setdefault(reading.key, _Thinning(reading))
                series.count += 1
                first_nan = not (math.isfinite(reading.value) or series.has_been_nan)
                series.has_been_nan |= first_nan
                series.last, series.last_kept = reading, first_nan
                if series.count >= series.next_kept:
                    thin = series.count >= _ALL_READINGS_UP_TO
                    series.next_kept += series.count // _READINGS_PER_E_FOLD if thin else 1
                    series.last_kept = True
                if series.last_kept:
                    yield from self._point(reading)

    def close(self) -> Iterator[MetricPoint]:
        for series in self._series.values():
            if not series.last_kept:
                yield from self._point(series.last)

    def _point(self, reading: Reading) -> Iterator[MetricPoint]:
        if (reading.key, reading.step) not in self._in_journal:
            time_ms = int((reading.time or self._default_time) * 1000)
            yield MetricPoint(reading.key, reading.value, time_ms, reading.step)


@dataclass
class _Bucket:
    merge: str
    total: float = 0.0
    count: int = 0
    peak: float = -math.inf

    def add(self, values: list[float]) -> None:
        # Added one by one, the total does not depend on how many rows were read at a time.
        self.total = reduce(operator.add, values, self.total)
        self.count += len(values)
        self.peak = max(self.peak, *values)

    @property
    def value(self) -> float:
        return self.peak if self.merge == "max" else round(self.total / self.count, 3)


class TimeSeries:
    """Merges a sample file into buckets of time. Memory keeps its maximum, so no spike is lost."""

    def __init__(self, path: Path, fields: Sequence[Field], history: History) -> None:
        assert history.started is not None
        self._path = path
        self._merges = {field.name: field.merge for field in fields if field.merge}
        self._origin = history.started.time
        self._offset = history.offsets.get(path.name, 0)
        self._columns: list[str] = []
        self._start, self._end = 0, 1
        self._rows: dict[bytes, list[list[bytes]]] = {}
        self._buckets: dict[str, _Bucket] = {}

    def advance(self) -> Iterator[Points]:
        """One event for each bucket that the file has completed."""
        if not self._columns:
            for header, end in islice(read_lines(self._path), 1):
                self._columns = header.decode(errors="replace").strip().split(",")
                self._offset = max(self._offset, end)
        for line, end in read_lines(self._path, self._offset) if self._columns else ():
            cells = line[:-1].split(b",")
            elapsed = float(cells[0]) - self._origin
            if elapsed >= self._end:
                yield from self.close()
                while elapsed >= self._end:
                    self._start = self._end
                    self._end += max(1, self._end // _BUCKETS_PER_E_FOLD)
            self._offset = end
            rows = self._rows.setdefault(cells[1], [])
            rows.append(cells)
            if len(rows) >= _ROWS_AT_ONCE:
                self._merge_rows()
        self._merge_rows()

    def close(self) -> Iterator[Points]:
        """The open bucket. Its step is the second of the run at which it starts."""
        self._merge_rows()
        buckets, self._buckets = self._buckets, {}
        if buckets:
            time_ms = int((self._origin + self._start) * 1000)
            points = [MetricPoint(key, b.value, time_ms, self._start) for key, b in buckets.items()]
            yield Points(points, {self._path.name: self._offset})

    def _merge_rows(self) -> None:
        rows_by_device, self._rows = self._rows, {}
        for device, rows in rows_by_device.items():
            for name, cells in zip(self._columns, zip(*rows, strict=False), strict=False):
                if name in self._merges and (values := list(map(float, filter(None, cells)))):
                    key = f"system/{device.decode()}/{name}"
                    self._buckets.setdefault(key, _Bucket(self._merges[name])).add(values)


def time_series(run: RunDir, history: History) -> list[TimeSeries]:
    if (imported := run.header.hints.imported) and not imported.timed_samples:
        return []
    return [
        TimeSeries(path, HOST_FIELDS if path.stem.endswith("host") else GPU_FIELDS, history)
        for path in run.sample_files()
    ]
