"""Read a table as people really save it: with any delimiter or letter case, a title and gaps."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from statistics import mode
from typing import NamedTuple

from mltrace.formats.text import FormatError

# A header is looked for in this many lines at the start of a file.
MAX_PREAMBLE = 1000
_WORDS_AND_QUOTES = re.compile(r"[\w\"'\r\n]+")


class TableHeader(NamedTuple):
    titles: list[str]
    delimiter: str


@lru_cache(maxsize=256)
def _sniff(punctuation: str, candidates: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(candidates)
    return sniffer.sniff(punctuation + candidates[-1], candidates).delimiter


def sniff_delimiter(line: str, candidates: str) -> str:
    """Return the delimiter of a line. `candidates` are in the order of preference.

    A line with only one cell gets the last candidate. The sniffer is slow, above all on quoted
    text, so it sees only the punctuation. That is the same in most lines, and can be cached.
    """
    return _sniff(_WORDS_AND_QUOTES.sub("", line), candidates)


def usual_delimiter(lines: list[str], candidates: str) -> str:
    """Return the delimiter that most of the lines have."""
    return mode(sniff_delimiter(line.strip(), candidates) for line in lines or [""])


def column_key(title: str) -> str:
    """Return a column's title in lower case, with underscores for spaces."""
    return re.sub(r"\s+", "_", title.strip().lower())


def split_row(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line. They may still have spaces around them."""
    if '"' in line:
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return line.split(delimiter)


def without_padding(cells: list[str], width: int = 0) -> list[str]:
    """Drop the empty cells that a spreadsheet adds at a row's end, but keep `width` cells."""
    end = len(cells)
    while end > width and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def split_header(line: str, column: str) -> TableHeader:
    """Split a header that is expected to have a column with the key `column`.

    The delimiter is taken from beside that title, as other titles may contain any punctuation.
    """
    title = column.replace("_", r"[\s_]+")
    surroundings = re.findall(rf"\W{{0,80}}{title}\W*", line, re.IGNORECASE)
    delimiter = sniff_delimiter("".join(surroundings), ",;\t|")
    return TableHeader([title.strip() for title in split_row(line, delimiter)], delimiter)


def find_header(lines: Iterator[str], column: str) -> TableHeader | None:
    """Return the first header that has `column`, with its titles as keys.

    `lines` is consumed up to and including the header.
    """
    for line in itertools.islice(lines, MAX_PREAMBLE):
        if column in column_key(line):
            titles, delimiter = split_header(line.replace('"', ""), column)
            keys = list(map(column_key, titles))
            if len(keys) > 1 and column in keys:
                return TableHeader(without_padding(keys), delimiter)
    return None


def csv_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each row, without the spaces around them."""
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            yield [cell.strip() for cell in cells]
    except csv.Error as error:
        raise FormatError(f"it is not valid CSV ({error}); export it again") from error


def read_rows(lines: Iterable[str], column: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number of each row, and its cells by their column's key.

    The header is the line that has `column`. In files that were joined, each further header
    applies to the rows below it. Rows with fewer than two values, such as titles, are skipped.
    """
    remaining = iter(lines)
    header = find_header(remaining, column)
    if header is None:
        raise FormatError(f"it has no column {column}; keep the header with the rows")
    keys = header.titles
    for number, cells in enumerate(csv_rows(remaining, header.delimiter), 1):
        if column in (column_key(cell) for cell in cells if len(cell) >= len(column)):
            keys = without_padding(list(map(column_key, cells)))
        elif sum(cell not in ("", "-") for cell in cells) > 1:
            if len(without_padding(cells, len(keys))) != len(keys):
                raise FormatError(
                    f"row {number} has {len(cells)} cells for {len(keys)} columns; if it is cut "
                    "short, delete it"
                )
            yield number, dict(zip(keys, cells, strict=False))
