"""Read the dates and times in monitor files, file names and old logs.

A date such as 01/02/2026 can mean January or February, so it is never read.
"""

import re
from datetime import datetime
from functools import lru_cache

from dateutil.parser import parse  # type: ignore[import-untyped]

DAY_S = 86_400
_ZONE = r" ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?"
# dateutil guesses at whatever it is given. It only gets these forms, which have one meaning.
_UNAMBIGUOUS = re.compile(
    r"(?:\d{4}[-/]?\d\d[-/]?\d\d|(?P<day_first>\d\d?\.(?:0?[1-9]|1[0-2])\.\d{4}))"
    rf"(?:[ T_]+(?:\d\d?:\d\d|\d{{6}})(?::\d\d(?:[.,]\d+)?)?{_ZONE})?"
)
# The groups are: the date (if any) with the hour, the minutes, the seconds and the zone.
_CLOCK = re.compile(rf"([^:]*):([0-5]\d):(\d\d(?:[.,]\d{{1,9}})?)({_ZONE})")
# Unix seconds with an optional fraction, or Unix milliseconds.
_UNIX_TIME = re.compile(r"(\d{10})(?:[.,](\d{1,9})|(\d{3}))?")


def parse_date(text: str) -> datetime | None:
    """Return a date written as 2026-12-31, 2026/12/31, 20261231 or 31.12.2026, with any time.

    Returns None for other text. A time without a zone is taken to be in the local zone.
    """
    form = _UNAMBIGUOUS.fullmatch(text.strip())
    if form is None:
        return None
    try:
        date: datetime = parse(text.replace("_", " "), dayfirst=bool(form["day_first"]))
        date.timestamp()  # This raises if the year or the zone is out of range.
    except (ValueError, OverflowError):
        return None
    return date


def unix_time(text: str) -> float | None:
    """Return the Unix time of a date that `parse_date` reads, or None."""
    date = parse_date(text)
    return date.timestamp() if date else None


@lru_cache(maxsize=64)
def _start_of_hour(date_and_hour: str, zone: str) -> float | None:
    """Return the time at which an hour starts, as `sample_time` counts it."""
    if re.fullmatch(r"[01]?\d|2[0-3]", date_and_hour):
        return 3600 * int(date_and_hour)
    return unix_time(f"{date_and_hour}:00{zone}")


def sample_time(cell: str) -> float | None:
    """Return a cell's Unix time, or its seconds since midnight if it has no date.

    Returns None unless the cell gives the time to the second. dateutil is slow, so the date is
    parsed only once for each hour.
    """
    clock = _CLOCK.fullmatch(cell.strip())
    if clock is None:
        unix = _UNIX_TIME.fullmatch(cell.strip())
        return float(f"{unix[1]}.{unix[2] or unix[3] or 0}") if unix else None
    date_and_hour, minutes, seconds, zone = clock.groups()
    start = _start_of_hour(date_and_hour, zone)
    return None if start is None else start + 60 * int(minutes) + float(seconds.replace(",", "."))
