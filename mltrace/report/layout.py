"""Format numbers and tables as plain text or CSV."""

import csv
import io
import math
import re
import time
from collections.abc import Container, Iterable, Sequence
from itertools import zip_longest
from unicodedata import east_asian_width

from mltrace.record.catalogue import LOAD, SUMMARY, TRACED, in_words
from mltrace.wording import one_line

SPEED_COLUMNS = {
    "tokens/s": "tokens_per_s",
    "samples/s": "samples_per_s",
    "step time s": "step_time_s",
}
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def cell(value: float | None) -> str:
    """Format a number with at least three significant digits. What was not measured is a dash."""
    if value is None:
        return "-"
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def stated(metric: str, value: float) -> str:
    """Return words such as "312 samples per second" or "step time 0.0503 s"."""
    words = in_words(metric)
    if "per second" in words:
        return f"{cell(value)} {words}"
    # A key has its unit in it.
    return f"{words} {cell(value)} {_unit(metric) if words != metric else ''}".rstrip()


def axis_label(metric: str) -> str:
    words, unit = in_words(metric), _unit(metric)
    return words if "per second" in words or words == metric or not unit else f"{words}, {unit}"


def _unit(metric: str) -> str:
    if named := re.search(r"([a-z]+)_per_s$|_([num]?s)$", metric):
        return named[2] or f"{named[1]}/s"
    return next((each.unit for each in (*SUMMARY, *TRACED, *LOAD) if each.name == metric), "")


def columns(titles: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """Align a table: the first `left` columns to the left, and the others to the right."""
    return aligned([titles, *rows], right=range(left, len(titles)))


def aligned(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Align the columns to the left, apart from those in `right`. Nothing is cut or wrapped."""
    padded = []
    for number, column in enumerate(zip_longest(*rows, fillvalue="")):
        texts = list(map(one_line, column))
        widths = list(map(_width, texts))
        most, pad = max(widths), str.rjust if number in right else str.ljust
        padded.append([pad(t, most + len(t) - w) for t, w in zip(texts, widths, strict=True)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _width(text: str) -> int:
    """Return a text's width on a terminal, where a Chinese character takes two places."""
    return len(text) + (0 if text.isascii() else sum(east_asian_width(c) in "WF" for c in text))


def local_time(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "-"


def csv_text(rows: Iterable[Iterable[object]], line_end: str) -> str:
    """Return the rows as CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
