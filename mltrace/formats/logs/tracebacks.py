"""Parse the Python tracebacks of one process, line by line.

    Traceback (most recent call last):                  <- the header opens a traceback
      File "train.py", line 9, in <module>              <- its outermost frame
    KeyError: 'text'                                    <- the exception closes it

    During handling of the above exception, ...         <- an announcement: the next one is chained
    Traceback (most recent call last):

A traceback does not prove that the process died, because programs also print the exceptions that
they catch. The outermost frame and the announcement help to tell the two cases apart.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from mltrace.formats.logs.prefixes import TRACEBACK

MARKERS = ("Traceback", "Error", "Exception", "above exception", "-- Process ", "Logging error")
# After a header, any class name is the exception:    KeyboardInterrupt    socket.timeout: timed out
_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z]\w*(?:\(\w+\))?(?::|$)|(?:\w+\.)+\w+: ")
# Without a header, the name must show it:    torch.OutOfMemoryError: CUDA out of memory.
_OBVIOUS_EXCEPTION = re.compile(r"(?:\w{1,100}\.){0,20}[A-Z]\w{0,100}(?:Error|Exception): ")
#   File "train.py", line 9, in <module>
_FRAME = re.compile(r' +File "(.{1,1000})", line (\d+), in (\S+)')
# A traceback that nothing caught starts in the main module, or where a child process starts.
_ENTRY_FUNCTIONS = ("<module>", "_run_module_as_main", "_bootstrap")
# Of a longer chain, the first and the last exceptions are kept.
_MAX_CHAIN = 20


class Announcement(Enum):
    """What a line says about the traceback that follows it."""

    # The next exception was raised on purpose, from the previous one.
    RAISED_FROM = auto()
    # It was raised while the previous one was being handled, as by a clean-up that fails.
    WHILE_HANDLING = auto()
    # It is the original of the previous one, from a worker process.
    ORIGINAL = auto()
    # Python ignores it and goes on.
    IGNORED = auto()
    # It ends only one thread.
    IN_THREAD = auto()
    # Hydra prints this before it exits, and leaves the outer frames out.
    FATAL = auto()


# The announcements, by how their line starts.
_ANNOUNCEMENTS = {
    "The above exception was the direct cause": Announcement.RAISED_FROM,
    "During handling of the above exception": Announcement.WHILE_HANDLING,
    "Original Traceback": Announcement.ORIGINAL,
    "-- Process ": Announcement.ORIGINAL,
    "Exception ignored": Announcement.IGNORED,
    "Error in atexit": Announcement.IGNORED,
    "--- Logging error": Announcement.IGNORED,
    "Exception in thread": Announcement.IN_THREAD,
    "Error executing job with overrides": Announcement.FATAL,
}
_CHAINING = (Announcement.RAISED_FROM, Announcement.WHILE_HANDLING, Announcement.ORIGINAL)


@dataclass(eq=False)
class Traceback:
    """One traceback, or several that Python has chained."""

    # The first line of each exception, the earliest first.
    exceptions: list[str] = field(default_factory=list)
    # How the whole chain was announced, and how its last exception follows from the one before.
    announcement: Announcement | None = None
    last_link: Announcement | None = None
    # The file, line and function of its outermost frame.
    outermost: tuple[str, ...] | None = None
    has_header: bool = True

    @property
    def may_be_uncaught(self) -> bool:
        """Whether the exception may have ended its process."""
        if self.announcement in (Announcement.IGNORED, Announcement.IN_THREAD):
            return False
        if not self.has_header:
            return self.exceptions[-1].startswith(("SyntaxError", "IndentationError"))
        if self.announcement == Announcement.FATAL or not self.outermost:
            return True
        # The frames of a caught exception begin at its `try`, which is usually in a function.
        return self.outermost[2] in _ENTRY_FUNCTIONS


class TracebackParser:
    def __init__(self) -> None:
        self._announcement: Announcement | None = None
        # The traceback whose exception is still to come, and the last complete one.
        self._open: Traceback | None = None
        self._previous: Traceback | None = None

    @property
    def is_inside(self) -> bool:
        """Whether the next line may belong to a traceback."""
        return self._open is not None or self._announcement is not None

    def read(self, text: str) -> Traceback | None:
        """Return the traceback that this line completes. A chain is returned at each exception."""
        is_obvious = _OBVIOUS_EXCEPTION.match(text)
        if text.startswith(tuple(_ANNOUNCEMENTS)):
            start = next(filter(text.startswith, _ANNOUNCEMENTS))
            self._announcement = _ANNOUNCEMENTS[start]
        elif self._announcement and not self._open and text.strip() and TRACEBACK not in text:
            # No header follows the announcement. An exception that was never raised has none.
            if is_obvious:
                self._begin()
            self._announcement = None
        if TRACEBACK in text and not is_obvious:
            self._begin()
            return None
        traceback = self._open or (Traceback(has_header=False) if is_obvious else None)
        if traceback is None:
            return None
        if _EXCEPTION.match(text):
            is_original = traceback.last_link == Announcement.ORIGINAL
            traceback.exceptions.insert(0 if is_original else _MAX_CHAIN, text.strip())
            del traceback.exceptions[_MAX_CHAIN // 2 : -_MAX_CHAIN // 2]
            self._open, self._previous = None, traceback
            return traceback
        frame = _FRAME.match(text)
        if frame and traceback.outermost is None:
            traceback.outermost = frame.groups()
        return None

    def _begin(self) -> None:
        """Open a new traceback, or reopen the previous one if the two are chained."""
        announcement, self._announcement = self._announcement, None
        if announcement in _CHAINING and self._previous:
            self._open = self._previous
            self._open.last_link = announcement
            self._open.has_header = True
            if announcement != Announcement.ORIGINAL:
                self._open.outermost = None
        else:
            self._open = Traceback(announcement=announcement)
