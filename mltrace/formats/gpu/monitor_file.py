"""A GPU trace as a stream of samples: which GPU each row is of, and when it was taken."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from mltrace.formats.gpu.cells import CAPACITY, DAY_S, Layout, is_missing, to_time
from mltrace.formats.gpu.rows import MonitorRow, Rows
from mltrace.formats.text import FormatError

MAX_GPUS = 1024
_MAX_IN_A_SAMPLE = 16
_LOOK_AHEAD_ROWS = 2000
# The rows of one sample are written within this time of each other.
_SAME_SAMPLE_S = 0.04
_IDENTITIES = ("index", "uuid", "bus")
_RENUMBERED = "GPUs of different hosts or UUIDs share an index, so they were numbered as they came."


class Sample(NamedTuple):
    # Seconds: since the epoch if the trace is `dated`, else since its first sample.
    time: float | None
    # A key of Trace.gpus.
    gpu: int
    # By the names and in the units of GPU_FIELDS. What was not measured is absent.
    values: dict[str, float]


class Gpu(NamedTuple):
    name: str | None
    uuid: str | None
    capacity_mib: float | None
    host: str | None


def _text(row: MonitorRow, role: str) -> str | None:
    at = row.layout.position(role)
    return None if at is None or is_missing(row.cells[at]) else row.cells[at].strip()


def _stamp(row: MonitorRow) -> str:
    return " ".join(filter(None, (_text(row, "date"), _text(row, "time"))))


def _period(keys: Sequence[object]) -> int | None:
    """Of a sequence that repeats."""
    sizes = range(1, min(_MAX_IN_A_SAMPLE, len(keys)) + 1)
    return next(
        (n for n in sizes if all(a == b for a, b in zip(keys, keys[n:], strict=False))), None
    )


def _rows_in_a_sample(head: Sequence[MonitorRow]) -> int | None:
    """For rows that do not say which GPU they are of. None if nothing shows it."""
    times = [to_time(_stamp(row)) if row.values is not None else None for row in head]
    gaps = [b - a for a, b in itertools.pairwise(times) if a is not None and b is not None]
    if gaps and len(gaps) == len(head) - 1:
        for n in range(2, min(_MAX_IN_A_SAMPLE, len(gaps)) + 1):
            *within, between = (median(gaps[at::n]) for at in range(n))
            if between > max(3 * max(within), _SAME_SAMPLE_S) and max(within) < 0.5:
                return n
    if gaps and median(gaps) > _SAME_SAMPLE_S:
        return 1
    starts = [at for at, row in enumerate(head) if row.after_header]
    if sizes := Counter(b - a for a, b in itertools.pairwise(starts)):
        size, count = sizes.most_common(1)[0]
        if size <= _MAX_IN_A_SAMPLE and count >= 0.9 * sizes.total():
            return size
    if gaps and len(head) <= _MAX_IN_A_SAMPLE:
        return len(head)
    kinds = [(_text(r, "name"), r.values.get(CAPACITY)) for r in head if r.values is not None]
    if len(set(kinds)) > 1:
        return _period(kinds)
    return 1 if len(head) == 1 else None


def _check_index(head: Sequence[MonitorRow]) -> None:
    """Under a hand-written `gpu` there may be anything, but indices come round in turn."""
    if any(column.role == "index" and not column.standard for column in head[0].layout.columns):
        counts = Counter(_text(row, "index") for row in head).values()
        if max(counts) > 1.1 * min(counts) + 1 or len(counts) > _MAX_IN_A_SAMPLE:
            raise FormatError("its GPU column holds no indices; name its columns with --columns")


class Trace:
    """Iterate once for its samples, in the file's order. Either step may raise FormatError.

    `timed` and `dated` are known at once; `gpus` and `notes` are complete after the last sample.
    GPUs are numbered by the file's index column, or else from 0 in the order of their rows. One
    whose number another machine's GPU has taken gets the next free one.
    The file's own times win over `interval_s`.
    """

    def __init__(self, rows: Rows, interval_s: float | None) -> None:
        self.gpus: dict[int, Gpu] = {}
        self.notes = rows.notes
        self._interval_s = interval_s
        # By the number in the file, the host and the UUID.
        self._numbers: dict[tuple[int, str | None, str | None], int] = {}
        remaining = iter(rows)
        head = list(itertools.islice(remaining, _LOOK_AHEAD_ROWS))
        self._rows = itertools.chain(head, remaining)
        good = [row for row in head if row.values is not None]
        self._identity = next((role for role in _IDENTITIES if _text(good[0], role)), None)
        if self._identity == "index":
            _check_index(good)
        self._in_a_sample = 1 if self._identity else self._count_gpus(head)
        stamp = _stamp(good[0])
        self._first_time = to_time(stamp)
        # Whether the samples have times, and whether those are dates.
        self.timed = self._first_time is not None or interval_s is not None
        self.dated = (self._first_time or 0) > DAY_S
        if stamp and not self.timed:
            self.notes.append(f"Times such as '{stamp[:40]}' are ambiguous or inexact: not read.")

    def _count_gpus(self, head: Sequence[MonitorRow]) -> int:
        count = _rows_in_a_sample(head)
        if count is None:
            self.notes.append("Nothing tells GPUs apart, so all rows were read as of one GPU.")
        elif count > 1:
            self.notes.append(f"Rows name no GPU; each {count} in turn were read as {count} GPUs.")
        return count or 1

    def __iter__(self) -> Iterator[Sample]:
        layout: Layout | None = None
        numbers: dict[str, int] = {}
        told_apart: dict[tuple[object, ...], int] = {}
        counts: Counter[int] = Counter()
        position, latest, days_s = -1, 0.0, 0
        for row in self._rows:
            position = 0 if row.after_header else (position + 1) % self._in_a_sample
            cells, values = row.cells, row.values
            if values is None:
                continue
            if row.layout is not layout:
                layout = row.layout
                identity, date_at, time_at = self._positions(layout)
                roles = ("host", "uuid") if self._identity == "index" else ("host",)
                further = [at for role in roles if (at := layout.position(role)) is not None]
            if identity is None:
                gpu = position
            elif self._identity == "index":
                gpu = int(cells[identity][:20])
            else:
                gpu = numbers.setdefault(cells[identity].strip().lower(), len(numbers))
            if further:
                if (key := (gpu, *(cells[at] for at in further))) not in told_apart:
                    told_apart[key] = self._number(gpu, row)
                gpu = told_apart[key]
            capacity_mib = values.pop(CAPACITY, None)
            if gpu not in self.gpus:
                name, uuid, host = (_text(row, role) for role in ("name", "uuid", "host"))
                self._add(gpu, Gpu(name, uuid, capacity_mib, host))
            time = None
            if time_at is not None and self._first_time is not None:
                text = cells[time_at] if date_at is None else _stamp(row)
                if (time := to_time(text)) is None:
                    raise FormatError(f"a row has '{text.strip()[:40]}' as its time; delete it")
                if not self.dated:
                    days_s += DAY_S * (time < latest - DAY_S / 2)
                    latest, time = time, time + days_s - self._first_time
            elif self._interval_s:
                time = counts[gpu] * self._interval_s
                counts[gpu] += 1
            yield Sample(time, gpu, values)

    def _number(self, own: int, row: MonitorRow) -> int:
        """Each machine counts its GPUs from 0."""
        host, uuid = _text(row, "host"), _text(row, "uuid")
        for (index, its_host, its_uuid), number in self._numbers.items():
            # A GPU that has failed no longer tells its UUID.
            if (index, its_host) == (own, host) and (uuid == its_uuid or None in (uuid, its_uuid)):
                return number
        number = max(self.gpus) + 1 if own in self.gpus else own
        if number != own and _RENUMBERED not in self.notes:
            self.notes.append(_RENUMBERED)
        self._numbers[own, host, uuid] = number
        return number

    def _positions(self, layout: Layout) -> tuple[int | None, int | None, int | None]:
        identity = layout.position(self._identity) if self._identity else None
        date, time = layout.position("date"), layout.position("time")
        if time is None:
            date, time = None, date
        if (self._identity and identity is None) or (self._first_time is not None and time is None):
            raise FormatError("its columns change part of the way; split it at the new header")
        return identity, date, time

    def _add(self, number: int, gpu: Gpu) -> None:
        if len(self.gpus) >= MAX_GPUS:
            raise FormatError(f"it has more than {MAX_GPUS} GPUs; check its index column")
        self.gpus[number] = gpu
