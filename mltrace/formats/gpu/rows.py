"""Pick the rows of a GPU trace out of whatever else its file holds."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from mltrace.formats.delimited import MAX_PREAMBLE, split_row, trimmed
from mltrace.formats.gpu.cells import Layout, Numbers, is_missing
from mltrace.formats.text import FormatError

# The delimiter of columns that are aligned with spaces.
SPACES = " "
# As many damaged rows as this, and more than good ones, end the reading at once.
_HOPELESS_ROWS = 1000
_CUT_SHORT = "The last row is cut short, and was left out."
# A monitor that was left running writes on at its old place when the next one empties the file.
_TWO_WRITERS = (
    "it has zero bytes between its rows, as when two monitors write one file; delete them and all "
    "that follows"
)
_DIGIT = re.compile(r"\d")


class MonitorRow(NamedTuple):
    layout: Layout
    cells: list[str]
    # None for a damaged row, which still takes a GPU's place in its sample.
    values: dict[str, float] | None
    after_header: bool


def peek(lines: Iterable[str]) -> tuple[list[str], Iterator[str]]:
    """The first lines that are not blank, and all the lines."""
    remaining = iter(lines)
    head = list(islice(remaining, MAX_PREAMBLE))
    return [line for line in head if line.strip()], chain(head, remaining)


def split(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == SPACES else split_row(line, delimiter)


class _Parser:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._width = len(layout.columns)
        self._index, self._time = layout.position("index"), layout.position("time")
        self._numbers = [
            (column.role, at, Numbers(column, layout.delimiter))
            for at, column in enumerate(layout.columns)
            if column.is_number and layout.position(column.role) == at
        ]

    def values(self, cells: list[str]) -> dict[str, float]:
        if len(cells) != self._width and len(trimmed(cells, self._width)) != self._width:
            raise ValueError(f"{len(cells)} cells for {self._width} columns")
        if self._index is not None and not cells[self._index].strip().isdecimal():
            text = cells[self._index].strip()
            cells[self._index], _, decimals = text.replace(",", ".").partition(".")
            if not cells[self._index].isdecimal() or decimals.strip("0"):
                raise ValueError(f"'{text[:40]}' as its GPU index")
        values = {}
        for role, at, numbers in self._numbers:
            if (value := numbers[cells[at]]) is not None:
                values[role] = value
        # A spreadsheet's row of totals or of units.
        if self._time is not None and not _DIGIT.search(cells[self._time]):
            raise ValueError(f"'{cells[self._time].strip()[:40]}' as its time")
        if not values and not _DIGIT.search(text := "".join(cells)) and "N/A" not in text:
            raise ValueError("no values")
        return values

    def is_cut_short(self, cells: list[str], before: list[str]) -> bool:
        """Of a last line without its end: `51` may be what is left of `516.73 W`."""
        if not before or self._numbers[-1][1] != self._width - 1 or len(cells) > self._width:
            return False
        last, earlier = cells[-1].strip(), before[self._width - 1].strip()
        if is_missing(last) or is_missing(earlier):
            return not last
        tail, earlier_tail = (text.lstrip("0123456789") for text in (last, earlier))
        if earlier_tail:
            return len(tail) < len(earlier_tail)
        return last != "0" and len(last) < len(earlier)


def _is_data(cells: list[str], width: int) -> bool:
    """As opposed to a title, an echoed command or the date."""
    return 2 * sum(cell.strip()[:1].isdecimal() for cell in cells) >= max(min(width, 6), 3)


class Rows:
    """Iterate once. `notes` is complete afterwards. `layout` holds until the first header."""

    def __init__(
        self,
        lines: Iterable[str],
        layout: Layout | None,
        find_header: Callable[[str], Layout | None],
        remedy: str,
    ) -> None:
        self.notes: list[str] = []
        self._lines, self._layout = enumerate(lines, 1), layout
        self._find_header, self._remedy = find_header, remedy
        self._good = self._damaged = 0
        self._first_damage = ""

    def _first_header(self) -> Layout:
        before: list[str] = []
        for _, line in self._lines:
            if layout := self._find_header(line):
                width = len(layout.columns)
                if count := sum(_is_data(split(x, layout.delimiter), width) for x in before):
                    self.notes.append(f"Left out, as no header is above them: {count} of its rows.")
                return layout
            before += [line] * (len(before) < MAX_PREAMBLE)
        raise FormatError(f"it has no header; {self._remedy}")

    def __iter__(self) -> Iterator[MonitorRow]:
        layout = self._layout or self._first_header()
        parser, after_header = _Parser(layout), True
        before: list[str] = []
        for number, line in self._lines:
            cells, ended = split(line, layout.delimiter), line[-1:] in "\r\n"
            try:
                values = parser.values(cells)
            except ValueError as error:
                if self._good and "\0" in line.rstrip("\0\r\n"):
                    raise FormatError(_TWO_WRITERS) from None
                if header := self._find_header(line):
                    if header != layout:
                        layout, parser, before = header, _Parser(header), []
                    after_header = True
                elif not ended and before and line.lstrip(' "')[:1].isdecimal():
                    self.notes.append(_CUT_SHORT)
                elif _is_data(cells, len(layout.columns)):
                    self._damage(f"line {number} has {error}")
                    yield MonitorRow(layout, cells, None, after_header)
                    after_header = False
                continue
            if not ended and parser.is_cut_short(cells, before):
                self.notes.append(_CUT_SHORT)
            else:
                self._good += 1
                yield MonitorRow(layout, cells, values, after_header)
                before, after_header = cells, False
        self._close()

    def _damage(self, problem: str) -> None:
        self._damaged += 1
        self._first_damage = self._first_damage or problem
        if self._damaged >= max(_HOPELESS_ROWS, self._good):
            self._close()

    def _close(self) -> None:
        # Leaving out many rows, perhaps all those with large values, would bend every figure.
        if self._damaged > max(1, self._good // 100) or (self._damaged and not self._good):
            raise FormatError(f"{self._first_damage}; {self._remedy}")
        if not self._good:
            raise FormatError("it has no rows of GPU samples; check that the monitor ran")
        if self._damaged:
            count = f"{self._damaged} of its rows"
            self.notes.append(f"Left out as damaged: {count} ({self._first_damage}).")
