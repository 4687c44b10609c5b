"""The remarks that mltrace makes about a run, such as why a metric is absent.

A note that only people read is a plain string. One that code must recognise is a `Note`.
"""

from enum import StrEnum
from typing import Self


class NoteKind(StrEnum):
    """Runs store these values, so none may change."""

    REMARK = "remark"
    # No line of the log has a known format.
    UNKNOWN_FORMAT = "unknown_format"
    # The job took too few steps to be timed.
    TOO_SHORT = "too_short"
    # The log has several progress bars, and it is not clear which counts the steps.
    SEVERAL_BARS = "several_bars"
    # The log and the optimizer give different step times.
    CLOCKS_DISAGREE = "clocks_disagree"
    # Any other reason why a figure that the run has may mislead.
    DOUBT = "doubt"


class Note(str):
    """A note's text with its kind, and with the metrics whose absence it explains."""

    kind: NoteKind
    metrics: tuple[str, ...]

    def __new__(
        cls, text: str, kind: NoteKind = NoteKind.REMARK, metrics: tuple[str, ...] = ()
    ) -> Self:
        note = super().__new__(cls, text)
        note.kind, note.metrics = kind, metrics
        return note

    @classmethod
    def of(cls, note: str) -> "Note":
        """Return any note as a Note. A plain string is a remark."""
        return note if isinstance(note, Note) else cls(note)

    @property
    def is_doubt(self) -> bool:
        return self.kind in (NoteKind.DOUBT, NoteKind.CLOCKS_DISAGREE)

    def reworded(self, text: str) -> "Note":
        return Note(text, self.kind, self.metrics)


def doubt(text: str) -> Note:
    """Mark a note as one that reports show above their figures."""
    return Note(text, NoteKind.DOUBT)


def why_no(metric: str, note: str) -> Note:
    """Mark a note as the reason why a run lacks the metric, so that a comparison can quote it."""
    return Note(note, Note.of(note).kind, (metric,))
