"""ncu's CSV: the details page (a row for each metric) and the raw page (a row for each launch)."""

import csv
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator

from mltrace.formats.delimited import DELIMITERS, split_row, trimmed
from mltrace.formats.ncu.launch import Advice, Launch, Measure, in_base_units, to_grid
from mltrace.formats.text import FormatError

# The program's last words can be glued to the header, if they lack a line end.
_USUAL_START = re.compile(r'"?\bID *"? *[,;\t|] *"? *Process ID\b', re.IGNORECASE)
_KERNEL_NAME = re.compile(r"kernel[ _]name", re.IGNORECASE)
_ABOUT_THE_LAUNCH = {
    *("id", "process id", "process name", "host name", "kernel name", "kernel time", "context"),
    *("stream", "block size", "grid size", "device", "cc"),
}
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:[eE][-+]?\d{1,3})?")
_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3})")
# A metric that has instances is followed by their count.
_INSTANCES = re.compile(r" [({]\d+[)}]$")
_DECIMAL_MARK = re.compile(r"([.,])(?:\d{1,2}|\d{4,})(?:[eE].*)?$|^-?0([.,])")

NcuRow = dict[str, str]


def _plain(text: str) -> str:
    return _SPACES.sub("", _INSTANCES.sub("", text))


def _decimal_mark(values: Iterable[str]) -> str | None:
    """`797.995` is 797995 under a German locale. Other numbers in the file show which it is."""
    marks = {
        mark[1] or mark[2]
        for value in map(_plain, values)
        if _NUMBER.fullmatch(value) and (mark := _DECIMAL_MARK.search(value))
    }
    if len(marks) > 1:
        raise FormatError("it mixes decimal points and commas; export it again with LC_ALL=C")
    return marks.pop() if marks else None


def _number(text: str, mark: str | None) -> float | str:
    plain = _plain(text)
    if not _NUMBER.fullmatch(plain):
        return text
    # ncu prints two or six decimals, so without other evidence three digits are a group.
    groups = {".": ",", ",": ".", None: ".,"}[mark]
    try:
        return float(re.sub(f"[{groups}]", "", plain).replace(",", "."))
    except ValueError:
        return text


def _measure(section: str, group: str, name: str, unit: str, value: float | str) -> Measure:
    if isinstance(value, float):
        value, unit = in_base_units(value, unit)
    return Measure(section, group, name, unit, value)


def _header(line: str) -> tuple[list[str], str] | None:
    """The titles and the delimiter, with the columns in any order."""
    if not _KERNEL_NAME.search(line):
        return None
    start = _USUAL_START.search(line)
    for text, delimiter in itertools.product(
        (line, line[start.start() if start else 0 :]), DELIMITERS
    ):
        titles = [title.strip() for title in split_row(text, delimiter)]
        if {"id", "kernel name"} <= set(map(_key, titles)):
            return titles, delimiter
    return None


def _key(title: str) -> str:
    """Metrics have two underscores in their names."""
    return title.lower() if "__" in title else " ".join(title.lower().replace("_", " ").split())


def has_header(text: str) -> bool:
    lower = text.lower()
    named = "kernel name" in lower or "kernel_name" in lower
    return named and any(map(_header, text.splitlines()))


def _rows(lines: Iterable[str]) -> tuple[list[str], Iterator[list[str]]]:
    """The header, and the rows after it. ncu's messages and the program's output can come first."""
    remaining = iter(lines)
    header = next(filter(None, map(_header, remaining)), None)
    if header is None:
        raise FormatError("it has no header of ncu's; export the report with --csv")
    table = (line for line in remaining if line[:2] != "==")
    reader = csv.reader(table, delimiter=header[1], skipinitialspace=True, strict=False)
    return header[0], ([cell.strip() for cell in row] for row in reader)


def _launch_id(row: NcuRow) -> int | None:
    whole = re.fullmatch(r"(\d{1,12})(?:[.,]0+)?", row.get("id", ""))
    return int(whole[1]) if whole and row.get("kernel name") else None


def _new_launch(number: int, row: NcuRow) -> Launch:
    grid, block = (to_grid(row.get(f"{part} size", "")) for part in ("grid", "block"))
    return Launch(number, row["kernel name"], grid, block)


def _details(rows: list[NcuRow]) -> list[Launch]:
    mark = _decimal_mark(row.get("metric value", "") for row in rows)
    launches: dict[tuple[int, str, str], Launch] = {}
    for row in rows:
        if (number := _launch_id(row)) is None:
            continue
        # Exports that were joined repeat their ids.
        key = (number, row.get("process id", ""), row["kernel name"])
        launch = launches.setdefault(key, _new_launch(number, row))
        if row.get("metric name") and "metric value" in row:
            section, group = row.get("section name", ""), row.get("body item label", "")
            value = _number(row["metric value"], mark)
            launch.measures.append(
                _measure(section, group, row["metric name"], row.get("metric unit", ""), value)
            )
        elif row.get("rule description"):
            # This column ignores the locale.
            speedup = _number(row.get("estimated speedup", "").replace(",", "."), ".")
            gain = speedup if isinstance(speedup, float) else None
            launch.advice.append(Advice(row.get("rule name", ""), row["rule description"], gain))
    return list(launches.values())


def _raw(header: list[str], rows: list[NcuRow]) -> list[Launch]:
    names = [n for n in header if n and _key(n) not in _ABOUT_THE_LAUNCH and ":Domain:" not in n]
    keys = {name: _key(name) for name in names}
    units: NcuRow | None = None
    # Exports that were joined can differ in their units.
    with_units: list[tuple[NcuRow, NcuRow]] = []
    for row in rows:
        if not (row.get("id") or row.get("kernel name")):
            is_totals = any(_NUMBER.fullmatch(text) for text in row.values())
            units = units if is_totals else row
        elif _launch_id(row) is not None:
            if units is None:
                raise FormatError("its row of units is missing; export the report again")
            with_units.append((row, units))
    # Dotted versions and addresses are among the attributes, and say nothing of the locale.
    counters = [key for key in keys.values() if not key.startswith("device__")]
    mark = _decimal_mark(row.get(key, "") for row, _ in with_units for key in counters)
    launches = []
    for row, units in with_units:
        launch = _new_launch(_launch_id(row) or 0, row)
        launch.measures = [
            _measure("", "", name, units.get(key, ""), _number(text, mark))
            for name, key in keys.items()
            if (text := row.get(key))
        ]
        launch.find_dimensions()
        launches.append(launch)
    return launches


def _complete(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        # A cell cut short would be read as a smaller number.
        if not line.endswith(("\n", "\r")) and line.count('"') % 2:
            raise FormatError("its last row is cut short; export or copy it again")
        yield line


def read_table(
    lines: Iterable[str], max_rows: float = math.inf, max_cells: float = math.inf
) -> list[Launch]:
    """`max_cells` is for the raw page, where each cell is a value."""
    rows: list[NcuRow] = []
    try:
        header, cells = _rows(_complete(lines))
        keys = list(map(_key, header))
        is_raw = "metric name" not in keys
        for row in filter(any, cells):
            if "Kernel Name" in row and trimmed(list(map(_key, row))) != trimmed(keys):
                raise FormatError("its columns change part of the way; split it at the new header")
            # Metric rows are shorter than the header, and repeat most of their cells.
            rows.append(dict(zip(keys, map(sys.intern, row), strict=False)))
            if len(rows) > max_rows or (is_raw and len(rows) * len(keys) > max_cells):
                limit = f"{max_rows:,} rows" if len(rows) > max_rows else f"{max_cells:,} cells"
                raise FormatError(
                    f"it has over {limit}; export fewer launches, with ncu's --launch-count or "
                    "--kernel-name"
                )
    except csv.Error as error:
        raise FormatError(f"it is not valid CSV ({error}); export it again") from error
    if is_raw:
        return _raw(header, rows)
    if not {"metric unit", "metric value"} <= set(keys):
        raise FormatError("it lacks the Metric Unit or Metric Value column; export it again")
    return _details(rows)
