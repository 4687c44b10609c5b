"""Find where the last attempt begins, in a log to which a job was written more than once.

    step 44 | loss 9.1
    torch.OutOfMemoryError: CUDA out of memory.     <- a possible boundary
    step 1 | loss 11.0
    step 2 | loss 10.2
    step 3 | loss 9.8                               <- the boundary is confirmed

An error, the end of a training, or a step count that falls far back is only a possible boundary:
errors get handled, and the ranks of one job print late. The boundary is confirmed when a training
goes on after it, and either the count went back or the process had really ended.

The readers report what they see to `Attempts`. Each offset is that of a line's end in the log.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

SEVERAL = "The log holds several attempts or trainings; only the last was read."
FAILED_LATE = (
    "The failure comes after the training's end. If it belongs to a later attempt, the figures "
    "are those of the earlier one."
)
# This many rising reports of progress are a new training, not the late output of a slow rank.
_CONFIRMING_REPORTS = 3
# A rank that only lags behind does not take the count back by this factor.
_RESTART_FACTOR = 3


def skipping(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Yield the pieces without their first `count` bytes."""
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(count - len(piece), 0)


class Ending(IntEnum):
    """How certain it is that an attempt has ended at a line."""

    # An error that may have been handled, or only a count that goes back.
    DOUBTFUL = 0
    # One rank has died. The others may still write all that they had buffered.
    ONE_RANK = 1
    CERTAIN = 2


@dataclass
class _Boundary:
    """A place where one attempt may have ended."""

    offset: int
    ending: Ending
    # The training finished here; it did not fail.
    finished: bool = False
    # What has followed: whether the count started lower, and how many rising reports there were.
    went_back: bool = False
    reports: int = 0

    @property
    def separates(self) -> bool:
        """Whether a training that follows it is another attempt."""
        return self.went_back or self.ending > Ending.DOUBTFUL


class Attempts:
    """Keeps one possible boundary at a time, until later lines confirm or reject it."""

    def __init__(self) -> None:
        # The offset of the last attempt, or 0 if there is only one. It is final after `close`.
        self.start = 0
        self.failed_after_finishing = False
        self._counts: dict[str, float] = {}
        self._last_progress_offset = 0
        # Where the training's bar was last drawn, if it has started again since.
        self._old_bar_offset: int | None = None
        self._boundary: _Boundary | None = None

    def progress(self, source: str, count: float, offset: int, may_restart: bool = False) -> None:
        """Record a step or an epoch. `may_restart` says that each epoch may count from 0 again."""
        previous = self._counts.get(source)
        self._counts[source] = count
        fell_far = previous and not may_restart and _RESTART_FACTOR * count < previous
        if fell_far and self._boundary is None:
            self._boundary = _Boundary(self._last_progress_offset, Ending.DOUBTFUL)
        boundary = self._boundary
        if boundary and count != previous:
            fell = previous is not None and count < previous
            if not boundary.reports:
                boundary.went_back = fell
                self._move_past_old_bar(boundary)
            if not (boundary.reports and fell):
                boundary.reports += 1
            if boundary.reports >= _CONFIRMING_REPORTS and boundary.ending != Ending.ONE_RANK:
                self._decide(boundary.separates)
        self._last_progress_offset = offset
        self._old_bar_offset = None

    def bar_restarted(self, old_bar_offset: int) -> None:
        """Record that the training's progress bar has started again."""
        self._old_bar_offset = old_bar_offset

    def extend_ending(self, offset: int) -> None:
        """Record a line that belongs to the attempt that has just ended, such as its summary."""
        if self._boundary and not self._boundary.reports and self._old_bar_offset is None:
            self._boundary.offset = offset

    def failed(self, ending: Ending, offset: int) -> None:
        """Record an error. It may end an attempt that had too few steps to be confirmed."""
        boundary = self._boundary
        if boundary and boundary.finished and self._old_bar_offset:
            self._move_past_old_bar(boundary)
            self._decide(True)
        elif boundary and not boundary.reports:
            # There was no progress in between, so this error is part of the same ending.
            self.failed_after_finishing |= boundary.finished
            ending = max(ending, boundary.ending)
        elif boundary and boundary.went_back and boundary.ending == Ending.CERTAIN:
            self._decide(True)
        self._boundary = _Boundary(offset, ending)
        self._old_bar_offset = None

    def finished(self, offset: int) -> None:
        """Record the line with which a training announces its end."""
        boundary = self._boundary
        if boundary:
            if not boundary.reports:
                self._move_past_old_bar(boundary)
            # A training can be too short to report a step. But two ends with nothing between them
            # are the same end, printed by two ranks.
            was_silent = not self._counts and not boundary.finished
            has_trained = boundary.reports > 0 or boundary.went_back or was_silent
            self._decide(boundary.separates and has_trained)
        self._boundary = _Boundary(offset, Ending.CERTAIN, finished=True)
        self._old_bar_offset = None

    def close(self) -> None:
        if self._boundary:
            self._decide(self._boundary.separates and self._boundary.reports >= _CONFIRMING_REPORTS)

    def _move_past_old_bar(self, boundary: _Boundary) -> None:
        if self._old_bar_offset:
            boundary.offset = max(boundary.offset, self._old_bar_offset)
            boundary.went_back = True

    def _decide(self, confirmed: bool) -> None:
        if confirmed and self._boundary:
            self.start = self._boundary.offset
            self.failed_after_finishing = False
        self._boundary = None
