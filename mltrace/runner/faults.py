"""A fault in mltrace's own measuring is reported, once, and never reaches the job."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mltrace.record.journal import Event, Journal, Note
from mltrace.report.console import say


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full"
    return f"{type(error).__name__}: {error}"


class Recorder:
    """The journal, shared by the measuring process's threads."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._failed: set[str] = set()

    def write(self, event: Event) -> None:
        with self._lock:
            self._journal.write(event)

    def close(self) -> None:
        with self._lock:
            self._journal.close()

    def fault(self, doing: str, error: Exception) -> None:
        if doing not in self._failed:
            self._failed.add(doing)
            text = f"A fault in {doing} ({describe(error)}); the job was not disturbed."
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
