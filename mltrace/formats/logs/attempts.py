"""Where the last attempt begins, in a log to which a job was written more than once.

An end, or a count that goes back, is only a suspicion: errors get handled, and the ranks of one
job print late. It takes a training that goes on from there to confirm it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

SEVERAL = "The log holds several attempts or trainings; only the last was read."
FAILED_LATE = (
    "The failure follows the training's end. If it is of a later attempt, the figures are not."
)
# As many rising reports of progress as this are a training, and no straggler's last words.
_REPORTS = 3
# Ranks that lag a little do not take a count back by this factor.
_FAR = 3


def skipping(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    """All but the first `count` bytes."""
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(count - len(piece), 0)


class End(IntEnum):
    """By how surely no more of the same attempt follows."""

    # An error that may have been handled; or none, where a count goes back.
    DOUBTFUL = 0
    # One rank has died. The others may yet flush all that they had buffered.
    OF_A_RANK = 1
    SURE = 2


@dataclass
class _Suspicion:
    offset: int
    end: End
    finished: bool = False
    went_back: bool = False
    reports: int = 0

    @property
    def is_apart(self) -> bool:
        return self.went_back or self.end > End.DOUBTFUL


class Attempts:
    """Offsets are those of a line's end."""

    def __init__(self) -> None:
        # Of the last attempt; 0 if there is only one. Final after `close`.
        self.start = 0
        self.failed_after_finishing = False
        self._counts: dict[str, float] = {}
        self._latest = 0
        self._before_new_bar: int | None = None
        self._suspicion: _Suspicion | None = None

    def progress(self, source: str, count: float, offset: int, may_wrap: bool = False) -> None:
        """`may_wrap`: the program may start this count again in each epoch."""
        before, self._counts[source] = self._counts.get(source), count
        if self._suspicion is None and not may_wrap and before and _FAR * count < before:
            self._suspicion = _Suspicion(self._latest, End.DOUBTFUL)
        if (one := self._suspicion) and count != before:
            if not one.reports:
                one.went_back = before is not None and count < before
                self._go_to_new_bar(one)
            one.reports += not one.reports or before is None or count > before
            if one.reports >= _REPORTS and one.end != End.OF_A_RANK:
                self._settle(one.is_apart)
        self._latest, self._before_new_bar = offset, None

    def bar_began_again(self, after: int) -> None:
        self._before_new_bar = after

    def trails(self, offset: int) -> None:
        """A line that belongs with the end before it."""
        if (one := self._suspicion) and not one.reports and self._before_new_bar is None:
            one.offset = offset

    def failed(self, end: End, offset: int) -> None:
        one = self._suspicion
        if one and one.finished and self._before_new_bar:
            self._go_to_new_bar(one)
            self._settle(True)
        elif one and one.reports and one.went_back and one.end == End.SURE:
            self._settle(True)
        elif one and not one.reports:
            self.failed_after_finishing |= one.finished
            end = max(end, one.end)
        self._suspicion, self._before_new_bar = _Suspicion(offset, end), None

    def finished(self, offset: int) -> None:
        if one := self._suspicion:
            if not one.reports:
                self._go_to_new_bar(one)
            # A training can be too short to report on; but each rank may print the same end.
            trained = one.reports or one.went_back or not (self._counts or one.finished)
            self._settle(one.is_apart and bool(trained))
        self._suspicion, self._before_new_bar = _Suspicion(offset, End.SURE, finished=True), None

    def close(self) -> None:
        if one := self._suspicion:
            self._settle(one.is_apart and one.reports >= _REPORTS)

    def _go_to_new_bar(self, one: _Suspicion) -> None:
        if self._before_new_bar:
            one.offset, one.went_back = max(one.offset, self._before_new_bar), True

    def _settle(self, confirmed: bool) -> None:
        if confirmed and self._suspicion:
            self.start, self.failed_after_finishing = self._suspicion.offset, False
        self._suspicion = None
