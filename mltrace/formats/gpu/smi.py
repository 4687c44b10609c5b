"""`nvidia-smi --query-gpu=... --format=csv`: with its own header, a hand-written one or none."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from mltrace.formats.delimited import DELIMITERS, split_row, trimmed
from mltrace.formats.gpu.cells import CAPACITY, Column, Layout, is_missing, to_time
from mltrace.formats.gpu.monitor_file import Trace
from mltrace.formats.gpu.rows import Rows, peek
from mltrace.formats.text import FormatError

_STANDARD = {
    "time": "timestamp",
    "index": "index",
    "uuid": "uuid gpu_uuid",
    "bus": "pci_bus_id gpu_bus_id",
    "name": "name gpu_name",
    CAPACITY: "memory_total",
    "memory_mib": "memory_used",
    "util_pct": "utilization_gpu",
    "memory_util_pct": "utilization_memory",
    "power_w": "power_draw power_draw_instant power_draw_average",
    "temperature_c": "temperature_gpu",
    "sm_clock_mhz": "clocks_sm clocks_current_sm",
    "memory_clock_mhz": "clocks_mem clocks_current_memory",
    "clock_reasons": "clocks_event_reasons_active clocks_throttle_reasons_active",
    "ecc_corrected": "ecc_errors_corrected_volatile_total",
    "ecc_uncorrected": "ecc_errors_uncorrected_volatile_total",
}
_ROLES = {name: role for role, names in _STANDARD.items() for name in names.split()}
# Only names that leave no doubt: `memory` or `mem_util` could each be one of several columns.
_MADE_UP = {
    "date": "date",
    "host": "(host|node|machine|server|instance|pod)(_?(name|id))?",
    "time": "time|date_?time|ts|epoch|unix_?time|time(stamp)?_(utc|iso|unix)",
    "index": "gpu|(gpu_?)?(idx|index)|gpu_?id",
    CAPACITY: "(gpu_|fb_)?((mem(ory)?|vram)_?total|total_?(mem(ory)?|vram))",
    "memory_mib": "(gpu_|fb_)?((mem(ory)?|vram)_?used|used_?(mem(ory)?|vram))",
    "util_pct": "(gpu_?)?util(i[sz]ation)?|util(i[sz]ation)?_gpu",
    "power_w": "(gpu_)?(power|pwr)(_?draw|_usage)?",
    "temperature_c": "(gpu_)?temp(erature)?|temp_gpu",
}
_UNIT = re.compile(r"[\[(]([^\[\]()]*)[\])]$|[ _](mib|mb|gib|gb|pct|percent|%|m?w|watts|c|mhz)$")
_QUERY = re.compile(r"nvidia-smi.* --query-gpu[= ]\"?([\w.,]+)")
_MAX_HEADER_CHARS = 20_000
_SHAPES = (
    ("index", re.compile(r"\d{1,2}([.,]0+)?")),
    ("memory.used", re.compile(r"[\d.,\s]+mib")),
    ("utilization.gpu", re.compile(r"[\d.,\s]+%")),
    ("power.draw", re.compile(r"[\d.,\s]+w")),
    ("name", re.compile(r"[a-z].*")),
)
# The headerless queries of the shell scripts that mltrace replaces.
_KNOWN_QUERIES = (
    ("index", "memory.used", "utilization.gpu", "power.draw"),
    ("index", "name", "memory.used", "utilization.gpu"),
)
_REMEDY = "correct it, or give its columns in order with --columns"


def _name(title: str) -> tuple[str, str]:
    """And its unit."""
    text = title.strip().lower()
    unit = _UNIT.search(text)
    name = re.sub(r"\W+", "_", text[: unit.start()] if unit else text).strip("_")
    return name, (unit[1] or unit[2] or "").replace(" ", "") if unit else ""


def _column(title: str) -> Column:
    name, written = _name(title)
    if name in _ROLES:
        return Column(_ROLES[name], written, standard="." in title or "_" not in name)
    role = next((role for role, names in _MADE_UP.items() if re.fullmatch(names, name)), "")
    return Column("util_pct" if (name, written) == ("gpu", "%") else role, written, standard=False)


def _cells(line: str) -> tuple[list[str], str]:
    """A comma may be a decimal one, so any other delimiter comes first."""
    delimiter = next((mark for mark in DELIMITERS[1:] if mark in line.strip()), ",")
    return trimmed(split_row(line, delimiter)), delimiter


@lru_cache(maxsize=16)
def _header(line: str) -> Layout | None:
    query = _QUERY.search(line)
    titles, delimiter = _cells(query[1] if query else line)
    if any(title.strip()[:1].isdecimal() for title in titles):
        return None
    columns = tuple(map(_column, titles))
    numbers = [column for column in columns if column.is_number]
    # A table of time and temperature, say, need not be about a GPU.
    telling = {"memory_mib", "util_pct"} & {column.role for column in numbers}
    official = any(_ROLES.get(_name(title)[0]) for title in titles if "." in title or "_" in title)
    return Layout(columns, delimiter) if telling or (numbers and official) else None


def find_header(line: str) -> Layout | None:
    """From a header, or from the echo of the command that wrote the rows."""
    return _header(line) if len(line) < _MAX_HEADER_CHARS else None


def _shape(cell: str) -> str | None:
    """The likeliest column of a cell; "" if it has no value, and None if nothing shows it."""
    text = cell.strip().lower()
    if is_missing(text):
        return ""
    likely = (name for name, shape in _SHAPES if shape.fullmatch(text))
    return "timestamp" if to_time(cell) is not None else next(likely, None)


def is_row(line: str, need_unit: bool) -> bool:
    """Whether a line could be a row of a trace without a header."""
    cells = [cell.strip() for cell in _cells(line[:_MAX_HEADER_CHARS])[0]]
    numbers = sum(cell[:1].isdecimal() or is_missing(cell) for cell in cells)
    units = any(_shape(cell) in _KNOWN_QUERIES[0][1:] for cell in cells)
    plain = all(len(cell.split()) <= 2 for cell in cells if cell[:1].isdecimal())
    return plain and 2 * numbers >= len(cells) and (units or (not need_unit and numbers > 1))


def _fitting(row: str) -> list[tuple[str, ...]]:
    shapes = list(map(_shape, _cells(row)[0]))
    return [
        query
        for query in _KNOWN_QUERIES
        if len(query) == len(shapes)
        and all(shape in (name, "") for shape, name in zip(shapes, query, strict=True))
    ]


def _known_query(rows: list[str]) -> tuple[Column, ...]:
    """The one that most rows fit."""
    votes = Counter(query for row in rows for query in _fitting(row)).most_common()
    counts = [count for _, count in votes] + [0, 0]
    if 2 * counts[0] <= len(rows) or counts[0] == counts[1]:
        example = rows[len(rows) // 2].strip()[:100]
        raise FormatError(
            f"it has no known header, and a row such as '{example}' does not show which column is "
            "which; name them with --columns, as given to nvidia-smi --query-gpu"
        )
    return tuple(map(_column, votes[0][0]))


def _is_own(header: Layout) -> bool:
    """nvidia-smi's header gives units, even with nounits."""
    read = [column for column in header.columns if column.role]
    return all(column.standard for column in read) and any(column.unit for column in read)


def _named(names: str) -> tuple[Column, ...]:
    columns = tuple(map(_column, names.removeprefix("--query-gpu=").split(",")))
    if not any(column.is_number for column in columns):
        raise FormatError(
            "--columns names nothing that mltrace reads; use nvidia-smi's names, as in "
            + ",".join(_KNOWN_QUERIES[0])
        )
    return columns


def read_smi(
    lines: Iterable[str], names: str | None = None, interval_s: float | None = None
) -> Trace:
    """`lines` keep their ends. `names` is --columns, over which only nvidia-smi's header wins."""
    given = _named(names) if names else None

    def header_or_given(line: str) -> Layout | None:
        header = find_header(line)
        return (
            header._replace(columns=given) if header and given and not _is_own(header) else header
        )

    head, lines = peek(lines)
    rows, layout = [line for line in head if is_row(line, need_unit=False)], None
    if rows and not any(map(find_header, head)):
        ((delimiter, _),) = Counter(_cells(row)[1] for row in rows).most_common(1)
        layout = Layout(given or _known_query(rows), delimiter)
    return Trace(Rows(lines, layout, header_or_given, _REMEDY), interval_s)
