"""Tell a file's format from its content."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TextIO

from mltrace.formats import attention
from mltrace.formats.delimited import MAX_PREAMBLE, find_header, split_row
from mltrace.formats.gpu import dmon, smi
from mltrace.formats.gpu.cells import Layout
from mltrace.formats.gpu.monitor_file import Trace
from mltrace.formats.gpu.rows import SPACES
from mltrace.formats.logs.job_log import TrainLog
from mltrace.formats.logs.observations import Reading
from mltrace.formats.ncu import report, table
from mltrace.formats.serving import JSON_START
from mltrace.formats.text import FormatError, open_text, table_lines
from mltrace.record.model import Hints

_PIECE_CHARS = 1 << 20
# How much of a program's output may precede ncu's table, if none of it is ncu's own.
_NCU_PIECES = 16
_DMON_ROW = re.compile(r'[-\d\s:/.,"]+')
_TITLE_LINES = 3


class Format(StrEnum):
    NCU_REPORT = "ncu-report"
    NCU_CSV = "ncu-csv"
    ATTENTION_CSV = "attention-csv"
    SERVING_RESULTS = "serving-results"
    SMI_CSV = "nvidia-smi-csv"
    DMON = "dmon"
    # Any other text. Only reading all of it shows whether it is of a training or a server.
    LOG = "log"


TRACES = (Format.SMI_CSV, Format.DMON)


def _has_ncu_table(file: TextIO, head: str) -> bool:
    piece, profiled = head, False
    for count in itertools.count(1):
        if table.has_header(piece):
            return True
        profiled = profiled or "==PROF==" in piece
        if not piece or (count == _NCU_PIECES and not profiled):
            break
        piece = file.read(_PIECE_CHARS) + file.readline(_PIECE_CHARS)
    return False


def _has_readings(lines: list[str]) -> bool:
    log = TrainLog(Hints())
    return any(isinstance(seen, Reading) for seen in log.feed("".join(lines).encode(), None))


def _fits(line: str, layout: Layout) -> bool:
    if layout.delimiter == SPACES:
        return bool(_DMON_ROW.fullmatch(line))
    cells = split_row(line, layout.delimiter)
    if len(layout.columns) == 1:
        return line.lstrip(' "')[:1].isdecimal() and len(line.split()) <= 2
    return len(cells) == len(layout.columns) or smi.is_row(line, need_unit=False)


def _trace_format(lines: list[str], names: str | None) -> Format | None:
    """A job's log can hold a few rows of nvidia-smi too, so they must be a fair share of it."""
    for found, find in ((Format.DMON, dmon.find_header), (Format.SMI_CSV, smi.find_header)):
        if layout := next(filter(None, map(find, lines)), None):
            alike = sum(bool(find(line)) or _fits(line, layout) for line in lines)
            return found if 4 * alike >= len(lines) else None
    if names and dmon.are_columns(names):
        rows = sum(bool(_DMON_ROW.fullmatch(line)) for line in lines)
        return Format.DMON if 2 * rows > len(lines) else None
    rows = sum(smi.is_row(line, need_unit=False) for line in lines)
    enough = max(min(0.8 * len(lines), len(lines) - _TITLE_LINES), len(lines) / 2)
    return Format.SMI_CSV if rows >= (len(lines) / 4 if names else enough) else None


def _is_json(head: str, lines: list[str]) -> bool:
    """Under a title, it must name a benchmark's figures: a log too can print JSON early on."""
    start = JSON_START.search(head)
    if start is None or _has_readings(lines):
        return False
    titles = sum(bool(line.strip()) for line in head[: start.start()].splitlines())
    ends_so = len(head) >= _PIECE_CHARS or head.rstrip().endswith(("}", "]", "```"))
    return not titles or (titles <= _TITLE_LINES and ends_so and '_throughput"' in head.lower())


def detect(path: Path, names: str | None = None) -> Format:
    """`names` is --columns. Raises OSError, or FormatError for what is surely none of them."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise FormatError("it is a pipe or a device; save its content to a file")
    with path.open("rb") as binary:
        magic = binary.read(4)
    if magic == report.MAGIC or path.suffix in (".ncu-rep", ".ncu-repz"):
        return Format.NCU_REPORT
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise FormatError("it is a workbook or an archive; save it as CSV, or unpack it")
    with open_text(path) as file:
        head = file.read(_PIECE_CHARS) + file.readline(_PIECE_CHARS)
        filled = (line for line in head.splitlines(keepends=True) if line.strip(" \t\r\n,;"))
        lines = list(itertools.islice(filled, MAX_PREAMBLE))
        if not lines and len(head) < _PIECE_CHARS:
            raise FormatError("it is empty; check that its writer ran")
        if _is_json(head, lines):
            return Format.SERVING_RESULTS
        if find_header(iter(lines), attention.COLUMN):
            return Format.ATTENTION_CSV
        if _has_ncu_table(file, head):
            return Format.NCU_CSV
    if not lines or _has_readings(lines):
        return Format.LOG
    return _trace_format(lines, names) or Format.LOG


@contextmanager
def open_trace(
    path: Path, names: str | None = None, interval_s: float | None = None
) -> Iterator[Trace]:
    """The samples of a file in one of the TRACES formats, given --columns and --interval."""
    read = dmon.read_dmon if detect(path, names) == Format.DMON else smi.read_smi
    with open_text(path) as file:
        yield read(table_lines(file), names, interval_s)
