"""Parse Python's tracebacks, line by line, for each process that writes to a log."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from mltrace.formats.logs.prefixes import TRACEBACK

_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z]\w*(?:\(\w+\))?(?::|$)|(?:\w+\.)+\w+: ")
_NAMED_LIKE_ONE = re.compile(r"(?:\w{1,100}\.){0,20}[A-Z]\w{0,100}(?:Error|Exception): ")
_FRAME = re.compile(r' +File "(.{1,1000})", line (\d+), in (\S+)')
# A traceback that nothing caught starts in the main module, or where a child process starts.
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")
_MAX_CHAIN = 20


class Link(Enum):
    """What a line announces about the traceback that follows it."""

    # The next exception was raised on purpose, from the last one.
    RAISED_FROM = auto()
    # It was raised while the last one was being handled, as by a clean-up that fails.
    WHILE_HANDLING = auto()
    # It is the original of the last one, from a worker process.
    ORIGINAL = auto()
    IGNORED = auto()
    IN_THREAD = auto()
    # Hydra prints this before it exits, and leaves the outer frames out.
    FATAL = auto()


_LINKS = {
    "The above exception was the direct cause": Link.RAISED_FROM,
    "During handling of the above exception": Link.WHILE_HANDLING,
    "Original Traceback": Link.ORIGINAL,
    "-- Process ": Link.ORIGINAL,
    "Exception ignored": Link.IGNORED,
    "Error in atexit": Link.IGNORED,
    "--- Logging error": Link.IGNORED,
    "Exception in thread": Link.IN_THREAD,
    "Error executing job with overrides": Link.FATAL,
}
_CHAINING = (Link.RAISED_FROM, Link.WHILE_HANDLING, Link.ORIGINAL)
MARKERS = ("Traceback", "Error", "Exception", "above exception", "-- Process ", "Logging error")


@dataclass(eq=False)
class Traceback:
    """One traceback, or several that Python has chained."""

    # The first line of each exception, the earliest first.
    exceptions: list[str] = field(default_factory=list)
    # How it was announced, and how its last exception follows from the one before.
    origin: Link | None = None
    last_link: Link | None = None
    # The file, line and function of its outermost frame.
    outermost: tuple[str, ...] | None = None
    has_header: bool = True

    @property
    def may_be_uncaught(self) -> bool:
        """The frames of a caught exception begin at its `try`, which is mostly in a function."""
        if self.origin in (Link.IGNORED, Link.IN_THREAD):
            return False
        if not self.has_header:
            return self.exceptions[-1].startswith(("SyntaxError", "IndentationError"))
        return self.origin == Link.FATAL or not self.outermost or self.outermost[2] in _OUTERMOST


class TracebackParser:
    """Follows one process."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._open: Traceback | None = None
        self._last: Traceback | None = None

    @property
    def is_inside(self) -> bool:
        return self._open is not None or self._link is not None

    def read(self, text: str) -> Traceback | None:
        """Return the traceback if the line names its exception. A chain is returned each time."""
        if text.startswith(tuple(_LINKS)):
            self._link = next(link for start, link in _LINKS.items() if text.startswith(start))
        elif self._link and text.strip() and TRACEBACK not in text and not self._open:
            # An exception that was never raised in Python has no frames.
            if _NAMED_LIKE_ONE.match(text):
                self._begin()
            self._link = None
        if TRACEBACK in text and not _NAMED_LIKE_ONE.match(text):
            self._begin()
            return None
        if self._open is None:
            if not _NAMED_LIKE_ONE.match(text):
                return None
            self._open = Traceback(has_header=False)
        traceback = self._open
        if _EXCEPTION.match(text):
            is_original = traceback.last_link == Link.ORIGINAL
            traceback.exceptions.insert(0 if is_original else _MAX_CHAIN, text.strip())
            del traceback.exceptions[_MAX_CHAIN // 2 : -_MAX_CHAIN // 2]
            self._open, self._last = None, traceback
            return traceback
        if traceback.outermost is None and (frame := _FRAME.match(text)):
            traceback.outermost = frame.groups()
        return None

    def _begin(self) -> None:
        link, self._link = self._link, None
        if link in _CHAINING and self._last:
            self._open = self._last
            self._open.last_link, self._open.has_header = link, True
            if link != Link.ORIGINAL:
                self._open.outermost = None
        else:
            self._open = Traceback(origin=link)
