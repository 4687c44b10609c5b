"""A fault in mltrace's own measuring is reported, once, and never reaches the job."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mltrace.errors import describe
from mltrace.record.journal import Event, Journal, Note, Points
from mltrace.report.console import say


class Recorder:
    """The journal, shared by the measuring process's threads."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._failed: set[str] = set()
        # What a full disk refused, and cannot be derived again. There is room once the job ends.
        self._unwritten: list[Event] = []

    def write(self, event: Event) -> None:
        with self._lock:
            try:
                self._journal.write(event)
            except OSError:
                if not isinstance(event, Points):
                    self._unwritten.append(event)
                raise

    def close(self) -> None:
        with self._lock:
            for event in self._unwritten:
                try:
                    self._journal.write(event)
                except OSError:
                    if isinstance(event, Note):
                        say(event.text)
            self._journal.close()

    def fault(self, doing: str, error: Exception) -> None:
        if doing not in self._failed:
            self._failed.add(doing)
            text = f"A fault in {doing} ({describe(error)}) may have left a gap in the record; "
            text += "the job was not disturbed."
            say(text)
            self.note(text)

    def note(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self.write(Note(text))

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault(doing, error)
