"""Turn the rows of a monitor file into samples, by working out each row's GPU and time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from statistics import median
from typing import NamedTuple

from mltrace.formats.gpu.cells import CAPACITY, Layout
from mltrace.formats.gpu.rows import MonitorRow, RowReader
from mltrace.formats.text import FormatError
from mltrace.formats.times import DAY_S, sample_time

MAX_GPUS = 1024
_MAX_GPUS_OF_A_HOST = 16
_LOOK_AHEAD_ROWS = 2000
# A monitor queries all GPUs in one round. The rows of a round are at most this far apart.
_SAME_ROUND_S = 0.04
# The roles of the columns that can identify a GPU, the best first.
_ID_ROLES = ("index", "uuid", "bus")
_RENUMBERED = "GPUs of different hosts or UUIDs share an index, so they were numbered as they came."


class Sample(NamedTuple):
    """What was measured on one GPU at one time."""

    # Unix time if the file is `dated`, and otherwise the seconds since its first sample.
    time: float | None
    # A key of the file's `gpus`.
    gpu: int
    # By the names and in the units of GPU_FIELDS. What was not measured is absent.
    values: dict[str, float]


class MonitoredGpu(NamedTuple):
    """What a monitor file says about a GPU. `inspect --json` prints these fields."""

    name: str | None
    uuid: str | None
    capacity_mib: float | None
    host: str | None


def _gpus_per_round(rows: Sequence[MonitorRow]) -> int | None:
    """Return how many GPUs take turns in rows that do not name their GPU, or None if unclear."""
    times = [sample_time(row.timestamp) if row.values is not None else None for row in rows]
    gaps = [b - a for a, b in pairwise(times) if a is not None and b is not None]
    # The best sign is the times: a long gap after every so many short ones.
    if gaps and None not in times:
        for count in range(2, min(_MAX_GPUS_OF_A_HOST, len(gaps)) + 1):
            *within, between = (median(gaps[offset::count]) for offset in range(count))
            if between > max(3 * max(within), _SAME_ROUND_S) and max(within) < 0.5:
                return count
    if gaps and median(gaps) > _SAME_ROUND_S:
        return 1
    # The next best is a header that is repeated after every so many rows.
    starts = [position for position, row in enumerate(rows) if row.after_header]
    distances = Counter(b - a for a, b in pairwise(starts))
    for count, occurrences in distances.most_common(1):
        if count <= _MAX_GPUS_OF_A_HOST and occurrences >= 0.9 * distances.total():
            return count
    # A few rows with almost the same time are a single round.
    if len(rows) == 1 or (gaps and len(rows) <= _MAX_GPUS_OF_A_HOST):
        return len(rows)
    # The last sign is GPUs of different models or sizes, which repeat in a fixed order.
    models = [(r.text("name"), r.values.get(CAPACITY)) for r in rows if r.values is not None]
    if len(set(models)) > 1:
        for count in range(2, min(_MAX_GPUS_OF_A_HOST, len(models)) + 1):
            if models[count:] == models[:-count]:
                return count
    return None


def _check_index_column(rows: Sequence[MonitorRow]) -> None:
    """Raise FormatError if a hand-written title such as `gpu` is over something other than indices.

    Indices are few, and each occurs about equally often.
    """
    if any(column.role == "index" and not column.standard for column in rows[0].layout.columns):
        counts = Counter(row.text("index") for row in rows).values()
        if max(counts) > 1.1 * min(counts) + 1 or len(counts) > _MAX_GPUS_OF_A_HOST:
            raise FormatError("its GPU column holds no indices; name its columns with --columns")


class MonitorFile:
    """A monitor file that is being read. Iterate it once for its samples, in the file's order.

    Both creating and iterating it may raise FormatError. `timed` and `dated` are known at once,
    while `gpus` and `notes` are complete only after the last sample.

    GPUs are numbered by the file's index column, or else from 0 in the order of their rows. If
    another machine's GPU already has that number, a GPU gets the next free one.
    """

    def __init__(self, reader: RowReader, interval_s: float | None) -> None:
        """`interval_s` is the time between two rounds. It is used only if the file has no times."""
        self.gpus: dict[int, MonitoredGpu] = {}
        self.notes = reader.notes
        self._interval_s = interval_s
        # The key in `gpus` for each combination of the number in the file, the host and the UUID.
        self._numbers: dict[tuple[int, str | None, str | None], int] = {}
        remaining = iter(reader)
        head = list(islice(remaining, _LOOK_AHEAD_ROWS))
        self._rows = chain(head, remaining)
        good = [row for row in head if row.values is not None]
        self._id_role = next((role for role in _ID_ROLES if good[0].text(role)), "")
        if self._id_role == "index":
            _check_index_column(good)
        self._rows_per_round = 1 if self._id_role else self._count_gpus(head)
        stamp = good[0].timestamp
        self._first_time = sample_time(stamp)
        self.has_own_times = self._first_time is not None
        # Whether the samples have times of either kind, and whether those are Unix times.
        self.timed = self.has_own_times or interval_s is not None
        self.dated = (self._first_time or 0) > DAY_S
        if stamp and not self.timed:
            self.notes.append(f"Times such as '{stamp[:40]}' are ambiguous or inexact: not read.")

    def _count_gpus(self, head: Sequence[MonitorRow]) -> int:
        count = _gpus_per_round(head)
        if count is None:
            self.notes.append("Nothing tells GPUs apart, so all rows were read as one GPU's.")
        elif count > 1:
            self.notes.append(f"The rows name no GPU, and were read as {count} GPUs taking turns.")
        return count or 1

    def __iter__(self) -> Iterator[Sample]:
        """Yield the samples. This loop runs for every row, so it avoids calls where it can."""
        layout: Layout | None = None
        number_of_id: dict[str, int] = {}
        number_of_cells: dict[tuple[object, ...], int] = {}
        samples_so_far: Counter[int] = Counter()
        turn = -1
        previous_time = 0.0
        for row in self._rows:
            turn = 0 if row.after_header else (turn + 1) % self._rows_per_round
            if row.values is None:
                continue
            if row.layout is not layout:
                layout = row.layout
                id_at, date_at, time_at, machine_at = self._positions(layout)

            cells = row.cells
            if id_at is None:
                gpu = turn
            elif self._id_role == "index":
                gpu = int(cells[id_at][:20])
            else:
                gpu = number_of_id.setdefault(cells[id_at].strip().lower(), len(number_of_id))
            if machine_at:
                key = (gpu, *(cells[position] for position in machine_at))
                if key not in number_of_cells:
                    number_of_cells[key] = self._unique_number(gpu, row)
                gpu = number_of_cells[key]
            capacity_mib = row.values.pop(CAPACITY, None)
            if gpu not in self.gpus:
                if len(self.gpus) >= MAX_GPUS:
                    raise FormatError(f"it has more than {MAX_GPUS} GPUs; check its index column")
                name, uuid, host = map(row.text, ("name", "uuid", "host"))
                self.gpus[gpu] = MonitoredGpu(name, uuid, capacity_mib, host)

            time = None
            if time_at is not None and self._first_time is not None:
                text = cells[time_at] if date_at is None else row.timestamp
                time = sample_time(text)
                if time is None:
                    raise FormatError(f"a row has '{text.strip()[:40]}' as its time; delete it")
                if not self.dated:
                    # A time of day that jumps far back has passed midnight.
                    if time < previous_time - DAY_S / 2:
                        self._first_time -= DAY_S
                    previous_time = time
                    time -= self._first_time
            elif self._interval_s:
                time = samples_so_far[gpu] * self._interval_s
                samples_so_far[gpu] += 1
            yield Sample(time, gpu, row.values)

    def _positions(self, layout: Layout) -> tuple[int | None, int | None, int | None, list[int]]:
        """Return the positions of the GPU's id, the date, the time, and what tells hosts apart."""
        id_at = layout.position(self._id_role) if self._id_role else None
        date_at = layout.position("date")
        time_at = layout.position("time")
        if time_at is None:
            # A column with the title `date` may hold the time as well.
            date_at, time_at = None, date_at
        if (self._id_role and id_at is None) or (self.has_own_times and time_at is None):
            raise FormatError("its columns change part of the way; split it at the new header")
        roles = ("host", "uuid") if self._id_role == "index" else ("host",)
        machine_at = [at for at in map(layout.position, roles) if at is not None]
        return id_at, date_at, time_at, machine_at

    def _unique_number(self, index: int, row: MonitorRow) -> int:
        """Return a GPU's key in `gpus`. Its index may not do, as each machine counts from 0."""
        host = row.text("host")
        uuid = row.text("uuid")
        for (known_index, known_host, known_uuid), number in self._numbers.items():
            # A GPU that has failed no longer reports its UUID.
            uuid_fits = uuid == known_uuid or None in (uuid, known_uuid)
            if index == known_index and host == known_host and uuid_fits:
                return number
        number = max(self.gpus) + 1 if index in self.gpus else index
        if number != index and _RENUMBERED not in self.notes:
            self.notes.append(_RENUMBERED)
        self._numbers[index, host, uuid] = number
        return number
