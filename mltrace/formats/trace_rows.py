"""Pick the rows of a GPU trace out of whatever else its file holds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mltrace.formats.delimited import split_row, trimmed
from mltrace.formats.text import FormatError
from mltrace.formats.trace_cells import Layout, Numbers, is_missing

# The delimiter of columns that are aligned with spaces.
SPACES = " "
# As many damaged rows as this, and more than good ones, end the reading at once.
_HOPELESS_ROWS = 1000

# Given a line that is no row and the layout so far: the layout from there on, if the line sets it.
FindLayout = Callable[[str, Layout | None], Layout | None]


class Row(NamedTuple):
    layout: Layout
    cells: list[str]
    # None for a damaged row, which still takes a GPU's place in its sample.
    values: dict[str, float] | None
    after_header: bool


def split(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == SPACES else split_row(line, delimiter)


class _Parser:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._width = len(layout.columns)
        self._index = layout.position("index")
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
        if not values and not any(cells[at].strip() for _, at, _ in self._numbers):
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
    """Iterate once. `notes` is complete afterwards."""

    def __init__(self, lines: Iterable[str], find_layout: FindLayout, remedy: str) -> None:
        self.notes: list[str] = []
        self._lines, self._find_layout, self._remedy = lines, find_layout, remedy
        self._good = self._damaged = 0
        self._first_damage = ""

    def __iter__(self) -> Iterator[Row]:
        parser: _Parser | None = None
        before: list[str] = []
        after_header = False
        for number, line in enumerate(self._lines, 1):
            values = current = None
            if parser:
                current = parser.layout
                cells = split(line, current.delimiter)
                try:
                    values = parser.values(cells)
                except ValueError as error:
                    problem = str(error)
            if values is None and (layout := self._find_layout(line, current)):
                if parser is None or layout != current:
                    parser, before = _Parser(layout), []
                cells, after_header = split(line, layout.delimiter), True
                # Without a header, it is the first row that settles the layout.
                with suppress(ValueError):
                    values = parser.values(cells)
                if values is None:
                    continue
            if parser is None:
                continue
            if line[-1:] not in "\r\n" and (
                parser.is_cut_short(cells, before)
                if values is not None
                else before and line.lstrip(' "')[:1].isdecimal()
            ):
                self.notes.append("The last row is cut short, and was left out.")
            elif values is not None or _is_data(cells, len(parser.layout.columns)):
                if values is None:
                    self._damage(f"line {number} has {problem}")
                else:
                    self._good, before = self._good + 1, cells
                yield Row(parser.layout, cells, values, after_header)
                after_header = False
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
            raise FormatError(f"it has no rows of GPU samples; if it should, {self._remedy}")
        if self._damaged:
            count = f"{self._damaged} of its rows"
            self.notes.append(f"Left out as damaged: {count} ({self._first_damage}).")
