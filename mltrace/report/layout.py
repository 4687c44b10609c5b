"""Format numbers and tables as plain text or CSV."""

import csv
import io
import math
import re
import time
from collections.abc import Iterable, Sequence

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
    """Align a table: the first `left` columns to the left, and the others to the right.

    Nothing is cut or wrapped to fit the terminal.
    """
    # These imports are slow, and would otherwise delay the start of every job.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(titles):
        table.add_column(Text(title), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_terminal=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Align the columns to the left. Unlike `columns`, this is quick for many rows."""
    cells = [[one_line(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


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
