"""`nvidia-smi dmon`, whose columns vary with the driver and with the order of its options."""

import re
from collections.abc import Iterable

from mltrace.formats.delimited import DELIMITERS, trimmed
from mltrace.formats.text import FormatError
from mltrace.formats.trace import Trace
from mltrace.formats.trace_cells import Column, Layout
from mltrace.formats.trace_rows import SPACES, Rows, split

_ROLES = {
    "date": "date",
    "time": "time",
    "gpu": "index",
    "pwr": "power_w",
    "temp": "temperature_c",
    "gtemp": "temperature_c",
    "sm": "util_pct",
    # A share of the time; the memory in use is `fb`.
    "mem": "memory_util_pct",
    "fb": "memory_mib",
    "mclk": "memory_clock_mhz",
    "pclk": "sm_clock_mhz",
    "sbecc": "ecc_corrected",
    "dbecc": "ecc_uncorrected",
    # With --gpm-metrics.
    "smutil": "sm_active_pct",
    "smocc": "sm_occupancy_pct",
    "mmaact": "tensor_active_pct",
    "dram": "dram_active_pct",
}
_TELLING = {"pwr", "gtemp", "sm", "fb", "mclk", "pviol", "sbecc", "rxpci", "smutil"}
_START = re.compile(r"\W*(?:(?:date|time)\W+){0,2}gpu\b|\W*#", re.IGNORECASE)
_REMEDY = "correct it, or record it again with its header"


def _layout(titles: list[str], delimiter: str) -> Layout:
    if "pid" in titles:
        raise FormatError(
            "it is the output of nvidia-smi pmon, which is of processes and not of GPUs; record "
            "with nvidia-smi dmon"
        )
    columns = tuple(Column(_ROLES.get(title, "")) for title in titles)
    if not any(column.is_number for column in columns):
        raise FormatError("it has no column that mltrace reads; record with dmon -s pucm")
    return Layout(columns, delimiter)


def find_header(line: str) -> Layout | None:
    """Raises FormatError for pmon's header, which begins alike."""
    if not _START.match(line[:100]):
        return None
    text = line.lower().replace("#", "", 1)
    delimiter = next((mark for mark in DELIMITERS.replace("\t", "") if mark in text), SPACES)
    titles = [title.strip(' "\r\n') for title in trimmed(split(text, delimiter))]
    is_header = "gpu" in titles and _TELLING.intersection(titles)
    if not is_header or not all(re.fullmatch(r"\w{0,12}", title) for title in titles):
        return None
    return _layout(titles, delimiter)


def are_columns(names: str) -> bool:
    """Whether --columns gives dmon's names, as opposed to those of --query-gpu."""
    return bool(_TELLING.intersection(names.lower().split(",")))


def read_dmon(
    lines: Iterable[str], names: str | None = None, interval_s: float | None = None
) -> Trace:
    """`lines` keep their ends. `names` is --columns, for rows that come before any header."""

    def find_layout(line: str, layout: Layout | None) -> Layout | None:
        if layout is None and names and are_columns(names) and line.lstrip()[:1].isdecimal():
            return _layout(names.lower().split(","), "," if "," in line else SPACES)
        return find_header(line)

    return Trace(Rows(lines, find_layout, _REMEDY), interval_s)
