"""`nvidia-smi dmon`, whose columns vary with the driver and with the order of its options."""

import re
from collections.abc import Iterable

from mltrace.formats.delimited import DELIMITERS, trimmed
from mltrace.formats.gpu.cells import Column, Layout
from mltrace.formats.gpu.monitor_file import Trace
from mltrace.formats.gpu.rows import SPACES, Rows, peek, split
from mltrace.formats.text import FormatError

_ROLES = {
    "date": "date",
    "time": "time",
    **dict.fromkeys(("host", "hostname", "node"), "host"),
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
_TELLING = {"pwr", "gtemp", "sm", "enc", "fb", "bar1", "mclk", "pclk", "pviol", "tviol"}
_TELLING |= {"sbecc", "dbecc", "rxpci", "txpci", "smutil", "smocc"}
_MAX_HEADER_CHARS = 2000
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
    text = line[:_MAX_HEADER_CHARS].lower().replace("#", "", 1)
    if "gpu" not in text:
        return None
    delimiter = next((mark for mark in DELIMITERS.replace("\t", "") if mark in text), SPACES)
    titles = [title.strip(' "\r\n') for title in trimmed(split(text, delimiter))]
    # A hand-written header of nvidia-smi's CSV can have one of these names too.
    is_header = "gpu" in titles and len(_TELLING.intersection(titles)) + ("#" in line) > 1
    if not is_header or not all(re.fullmatch(r"\w{0,12}", title) for title in titles):
        return None
    return _layout(titles, delimiter)


def are_columns(names: str) -> bool:
    """Whether --columns gives dmon's names, as opposed to those of --query-gpu."""
    return bool(_TELLING.intersection(names.lower().split(",")))


def read_dmon(
    lines: Iterable[str], names: str | None = None, interval_s: float | None = None
) -> Trace:
    """`lines` keep their ends. `names` is --columns, for a file without a header."""
    head, lines = peek(lines)
    layout = None
    if names and are_columns(names) and not any(map(find_header, head)):
        commas = 2 * sum("," in line for line in head) > len(head)
        layout = _layout(names.lower().split(","), "," if commas else SPACES)
    return Trace(Rows(lines, layout, find_header, _REMEDY), interval_s)
