"""A table as people really save it: any delimiter or letter case, under a title, with gaps."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mltrace.formats.text import FormatError

MAX_PREAMBLE = 1000
DELIMITERS = ",;\t|"


def column_key(name: str) -> str:
    return re.sub(r"\s+", "_", name.strip().lower())


def split_row(line: str, delimiter: str) -> list[str]:
    """One line's cells, with any spaces around them."""
    if '"' in line:
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return line.split(delimiter)


def trimmed(cells: list[str], width: int = 0) -> list[str]:
    """Without the empty cells beyond `width`, with which a spreadsheet pads its rows."""
    end = len(cells)
    while end > width and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


class Header(NamedTuple):
    keys: list[str]
    delimiter: str


def find_header(lines: Iterator[str], column: str) -> Header | None:
    """From the first line with that column. `lines` is left just after it."""
    for line in itertools.islice(lines, MAX_PREAMBLE):
        for delimiter in DELIMITERS if column in column_key(line) else "":
            keys = list(map(column_key, line.replace('"', "").split(delimiter)))
            if len(keys) > 1 and column in keys:
                while not keys[-1]:
                    keys.pop()
                return Header(keys, delimiter)
    return None


def read_rows(lines: Iterable[str], column: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The number and cells of each row, by column_key. A repeated header renames the columns."""
    remaining = iter(lines)
    header = find_header(remaining, column)
    if header is None:
        raise FormatError(f"it has no column {column}; keep the header with the rows")
    keys, reader = (
        header.keys,
        csv.reader(remaining, delimiter=header.delimiter, skipinitialspace=True),
    )
    try:
        for number, cells in enumerate(reader, 1):
            values = [cell.strip() for cell in cells]
            if column in (column_key(value) for value in values if len(value) >= len(column)):
                keys = trimmed(list(map(column_key, values)))
            elif sum(value not in ("", "-") for value in values) > 1:
                if len(values) < len(keys) or any(values[len(keys) :]):
                    raise FormatError(
                        f"row {number} has {len(values)} cells for {len(keys)} columns; if it "
                        "is cut short, delete it"
                    )
                yield number, dict(zip(keys, values, strict=False))
    except csv.Error as error:
        raise FormatError(f"it is not valid CSV ({error}); export it again") from error
