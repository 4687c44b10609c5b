"""The columns of a GPU trace, and the numbers and times in their cells."""

import re
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from mltrace.record.catalogue import GPU_FIELDS

CAPACITY = "capacity_mib"
_UNITS = {field.name: field.unit for field in GPU_FIELDS} | {CAPACITY: "MiB"}
# What a value may be written in. NVIDIA's tools write MB for MiB.
_SCALES: dict[str, dict[str, float]] = {
    "MiB": {"mib": 1, "mb": 1, "gib": 1024},
    "%": {"%": 1, "pct": 1, "percent": 1},
    "W": {"w": 1, "watts": 1, "mw": 0.001},
    "MHz": {"mhz": 1},
    "°C": {"c": 1, "°c": 1},
}
# Larger values are of another column or unit.
_MOST = {"%": 100, "W": 10_000, "°C": 200, "MiB": 1 << 22}
_MOST_GIB = 200
_MISSING = re.compile(r"\[.*\]|#?n/?a|nan|null|none|-*|not supported|err!|unknown error")
_QUANTITY = re.compile(r"\+?(\d[\d.,]{0,24}(?:e[-+]?\d\d?)?)\s*(\D*)")
_GROUP_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_BOTH_MARKS = re.compile(r"(\d{1,3}(?:([.,])\d{3})+)(?!\2)([.,]\d+)")
_MAX_REMEMBERED = 50_000

_EPOCH = re.compile(r"(\d{10})(?:[.,](\d{1,9})|(\d{3}))?")
_CLOCK = re.compile(
    r"(?:(\d{4})[-/]?(\d\d)[-/]?(\d\d)[ T_]+|(\d\d?)\.(\d\d?)\.(\d{4}) +)?"
    r"(\d\d?):(\d\d):(\d\d(?:[.,]\d{1,9})?) ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?"
)
_SECOND = re.compile(r"\d\d(?:\.\d{1,9})?\s*")
DAY_S = 86_400


class Column(NamedTuple):
    """`role` is a name in GPU_FIELDS, CAPACITY, index, uuid, bus, host, name, date, time or ""."""

    role: str
    # As the header gives it, if it does.
    unit: str = ""
    # Under the name that NVIDIA's tool gives it, as opposed to one that somebody made up.
    standard: bool = True

    @property
    def is_number(self) -> bool:
        return self.role in _UNITS


class Layout(NamedTuple):
    """The columns of a trace, and how a line is cut into their cells."""

    columns: tuple[Column, ...]
    delimiter: str

    def position(self, role: str) -> int | None:
        return next((i for i, column in enumerate(self.columns) if column.role == role), None)


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text.strip().lower()))


def _digits(text: str, column: Column, whole: bool, delimiter: str) -> float:
    if grouped := _BOTH_MARKS.fullmatch(text):
        text = grouped[1].replace(grouped[2], "") + grouped[3]
    elif whole and (grouped := _THREE_DIGITS.fullmatch(text)):
        # NVIDIA's tools write these as whole numbers, so the mark is a spreadsheet's grouping.
        if grouped[1] == delimiter or (column.standard and delimiter != ","):
            text = text.replace(grouped[1], "")
        elif delimiter != ",":
            raise ValueError("its mark may be a decimal or a thousands one")
    return float(text.replace(",", "."))


def _value(cell: str, column: Column, delimiter: str) -> float | None:
    text = _GROUP_SPACE.sub("", cell.strip().lower().lstrip("'"))
    if is_missing(text):
        return None
    unit = _UNITS[column.role]
    if unit == "bits":
        return float(int(text[:18], 16))
    quantity = _QUANTITY.fullmatch(text)
    if quantity is None:
        raise ValueError("that is no number")
    written = quantity[2] or column.unit
    scale = _SCALES.get(unit, {written: 1}).get(written) if written else 1
    if scale is None:
        raise ValueError(f"it is in {written}, not {unit}")
    whole = scale == 1 and unit in ("MiB", "MHz", "count")
    value = scale * _digits(quantity[1], column, whole, delimiter)
    if unit == "MiB" and not written and value % 1 and value < _MOST_GIB:
        raise ValueError("it has no unit, and looks like GiB")
    if value > _MOST.get(unit, 1e18):
        raise ValueError(f"that is too many {unit}")
    return value


class Numbers(dict[str, float | None]):
    """One column's values by their text, which repeats. A bad cell raises ValueError."""

    def __init__(self, column: Column, delimiter: str) -> None:
        self._column, self._delimiter = column, delimiter

    def __missing__(self, cell: str) -> float | None:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        try:
            value = _value(cell, self._column, self._delimiter)
        except ValueError as error:
            raise ValueError(f"'{cell.strip()[:40]}' as its {self._column.role}: {error}") from None
        if len(cell) < 100:
            self[cell] = value
        return value


def _seconds(text: str) -> float | None:
    if epoch := _EPOCH.fullmatch(text):
        return float(f"{epoch[1]}.{epoch[2] or epoch[3] or 0}")
    clock = _CLOCK.fullmatch(text)
    if clock is None:
        return None
    hour, minute, second = int(clock[7]), int(clock[8]), float(clock[9].replace(",", "."))
    year, month, day = clock.group(1, 2, 3) if clock[1] else clock.group(6, 5, 4)
    if year is None:
        return 3600 * hour + 60 * minute + second if hour < 24 else None
    zone = (clock[10] or "").replace("UTC", "Z")
    try:
        start = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hour:02}:{minute:02}{zone}")
        return start.timestamp() + second
    except (ValueError, OverflowError):
        return None


@lru_cache(maxsize=64)
def _minute(text: str) -> float | None:
    """Most rows share theirs with the row before. With a zone's `+01`, this is no minute."""
    return _seconds(f"{text.strip()}:00") if text.count(":") == 1 else None


def to_time(cell: str) -> float | None:
    """Seconds since the epoch, or since midnight if there is no date. No zone means the local one.

    A date such as 01/02/2026 could be either of two, and gives None.
    """
    minute, _, second = cell.rpartition(":")
    if (start := _minute(minute)) is not None and _SECOND.fullmatch(second):
        return start + float(second)
    return _seconds(cell.strip())
