"""Pick the rows of a monitor file out from among its headers, titles and damaged lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from mltrace.formats.delimited import MAX_PREAMBLE, without_padding
from mltrace.formats.gpu.cells import ColumnValues, Layout, is_missing, split_cells
from mltrace.formats.text import FormatError

# Reading stops early when this many rows are damaged, and they are at least half of all rows.
_MAX_DAMAGED_ROWS = 1000
_CUT_SHORT = "The last row is cut short, and was left out."
# If a new monitor empties the file of one that is still running, the old one keeps writing at its
# old offset. The gap is filled with zero bytes.
_TWO_WRITERS = (
    "it has zero bytes between its rows, as when two monitors write one file; delete them and all "
    "that follows"
)
_DIGIT = re.compile(r"\d")


class MonitorRow(NamedTuple):
    layout: Layout
    cells: list[str]
    # The numbers by their role. It is None for a damaged row, which is kept because GPUs may have
    # to be told apart by the order of their rows.
    values: dict[str, float] | None
    after_header: bool

    def text(self, role: str) -> str | None:
        """Return the cell with this role, or None if there is no such column or no value."""
        position = self.layout.position(role)
        if position is None or is_missing(self.cells[position]):
            return None
        return self.cells[position].strip()

    @property
    def timestamp(self) -> str:
        """The date and the time as one text. dmon writes them in two columns."""
        return " ".join(filter(None, (self.text("date"), self.text("time"))))


def peek(lines: Iterable[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines that are not blank, and an iterator that still yields every line."""
    remaining = iter(lines)
    head = list(islice(remaining, MAX_PREAMBLE))
    return [line for line in head if line.strip()], chain(head, remaining)


class _RowParser:
    """Reads the rows of one layout."""

    def __init__(self, layout: Layout) -> None:
        self._width = len(layout.columns)
        self._index_at = layout.position("index")
        self._time_at = layout.position("time")
        # If several columns have the same role, only the first is read.
        self._number_columns = [
            (column.role, position, ColumnValues(column, layout.delimiter))
            for position, column in enumerate(layout.columns)
            if column.is_number and layout.position(column.role) == position
        ]

    def values(self, cells: list[str]) -> dict[str, float]:
        """Return the numbers by their role, or raise ValueError if this is not a good row.

        A GPU index that a spreadsheet wrote as `1.0` is changed to `1` in `cells`.
        """
        if len(cells) != self._width and len(without_padding(cells, self._width)) != self._width:
            raise ValueError(f"{len(cells)} cells for {self._width} columns")
        if self._index_at is not None and not cells[self._index_at].strip().isdecimal():
            text = cells[self._index_at].strip()
            index = re.fullmatch(r"(\d+)[.,]0*", text)
            if index is None:
                raise ValueError(f"'{text[:40]}' as its GPU index")
            cells[self._index_at] = index[1]
        values = {}
        for role, position, column_values in self._number_columns:
            value = column_values[cells[position]]
            if value is not None:
                values[role] = value
        # This rejects a spreadsheet's row of totals or of units.
        if self._time_at is not None and not _DIGIT.search(cells[self._time_at]):
            raise ValueError(f"'{cells[self._time_at].strip()[:40]}' as its time")
        if not values and not re.search(r"\d|N/A", "".join(cells)):
            raise ValueError("no values")
        return values

    def is_cut_short(self, cells: list[str], previous: list[str]) -> bool:
        """Return whether a last line that has no line end seems to have lost part of its last cell.

        For example, `51` may be what is left of `516.73 W`. The previous row shows what to expect.
        """
        _, last_number_at, _ = self._number_columns[-1]
        if not previous or last_number_at != self._width - 1 or len(cells) > self._width:
            return False
        cell = cells[-1].strip()
        above = previous[self._width - 1].strip()
        if is_missing(cell) or is_missing(above):
            return not cell
        if not above.isdecimal():
            # The fraction and the unit are equally long in every row.
            return len(cell.lstrip("0123456789")) < len(above.lstrip("0123456789"))
        return cell != "0" and len(cell) < len(above)


def _looks_like_data(cells: list[str], layout: Layout) -> bool:
    """Return whether a line has enough numbers to be a row, and not a title, command or date."""
    numbers = sum(cell.strip()[:1].isdecimal() for cell in cells)
    return numbers >= (2 if len(layout.columns) <= 4 else 3)


class RowReader:
    """Yields the rows of a monitor file. It can be iterated once, and then `notes` is complete.

    `layout` applies until the first header. If it is None, the rows begin after that header.
    `remedy` is the advice that ends the message about a file that cannot be read.
    """

    def __init__(
        self,
        lines: Iterable[str],
        layout: Layout | None,
        parse_header: Callable[[str], Layout | None],
        remedy: str,
    ) -> None:
        self.notes: list[str] = []
        self._lines = enumerate(lines, 1)
        self._parse_header = parse_header
        self._remedy = remedy
        self._first_layout = layout or self._skip_to_header()
        self._good_rows = 0
        self._damaged_rows = 0
        self._first_damage = ""

    def _skip_to_header(self) -> Layout:
        """Consume the lines up to the first header, and return its layout."""
        skipped: list[str] = []
        for _, line in self._lines:
            layout = self._parse_header(line)
            if layout:
                rows = (split_cells(text, layout.delimiter) for text in skipped)
                count = sum(_looks_like_data(cells, layout) for cells in rows)
                if count:
                    self.notes.append(f"Left out, as no header is above them: {count} of its rows.")
                return layout
            if len(skipped) < MAX_PREAMBLE:
                skipped.append(line)
        raise FormatError(f"it has no header; {self._remedy}")

    def __iter__(self) -> Iterator[MonitorRow]:
        layout = self._first_layout
        parser = _RowParser(layout)
        after_header = True
        previous: list[str] = []
        for number, line in self._lines:
            cells = split_cells(line, layout.delimiter)
            has_line_end = line[-1:] in "\r\n"
            # Nearly every line is a good row, so that is tried first.
            try:
                values = parser.values(cells)
            except ValueError as error:
                if self._good_rows and "\0" in line.rstrip("\0\r\n"):
                    raise FormatError(_TWO_WRITERS) from None
                if header := self._parse_header(line):
                    if header != layout:
                        layout = header
                        parser = _RowParser(layout)
                        previous = []
                    after_header = True
                elif not has_line_end and previous and line.lstrip(' "')[:1].isdecimal():
                    self.notes.append(_CUT_SHORT)
                elif _looks_like_data(cells, layout):
                    self._damaged_rows += 1
                    self._first_damage = self._first_damage or f"line {number} has {error}"
                    if self._damaged_rows >= max(_MAX_DAMAGED_ROWS, self._good_rows):
                        break
                    yield MonitorRow(layout, cells, None, after_header)
                    after_header = False
                continue
            if not has_line_end and parser.is_cut_short(cells, previous):
                self.notes.append(_CUT_SHORT)
            else:
                self._good_rows += 1
                yield MonitorRow(layout, cells, values, after_header)
                previous = cells
                after_header = False
        self._check_damage()

    def _check_damage(self) -> None:
        """Raise FormatError if too little could be read, and otherwise note what was left out."""
        # Leaving out many rows, perhaps all those with large values, would distort every figure.
        allowed = max(1, self._good_rows // 100) if self._good_rows else 0
        if self._damaged_rows > allowed:
            raise FormatError(f"{self._first_damage}; {self._remedy}")
        if not self._good_rows:
            raise FormatError("it has no rows of GPU samples; check that the monitor ran")
        if self._damaged_rows:
            count = f"{self._damaged_rows} of its rows"
            self.notes.append(f"Left out as damaged: {count} ({self._first_damage}).")
