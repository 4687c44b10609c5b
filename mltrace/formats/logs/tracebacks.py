"""Parse the Python tracebacks of one process, line by line.

    Traceback (most recent call last):                  <- the header opens a traceback
      File "train.py", line 9, in <module>              <- its outermost frame
    KeyError: 'text'                                    <- the exception closes it

    During handling of the above exception, ...         <- an announcement: the next one is chained
    Traceback (most recent call last):

An *announcement* is a line before the header that says what kind of traceback follows.

A traceback does not prove that the process died, because programs also print the exceptions that
they catch. The outermost frame and the announcement help to tell the two cases apart.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from mltrace.formats.logs.prefixes import TRACEBACK

# Outside a traceback, only lines that contain one of these need to be parsed.
MARKERS = ("Traceback", "Error", "Exception", "above exception", "-- Process ", "Logging error")
# After a header, any line that starts with a class name is taken as the exception:
#     KeyboardInterrupt
#     socket.timeout: timed out
_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z]\w*(?:\(\w+\))?(?::|$)|(?:\w+\.)+\w+: ")
# Without a header, the class name must end in Error or Exception:
#     torch.OutOfMemoryError: CUDA out of memory.
_OBVIOUS_EXCEPTION = re.compile(r"(?:\w{1,100}\.){0,20}[A-Z]\w{0,100}(?:Error|Exception): ")
#   File "train.py", line 9, in <module>
_FRAME = re.compile(r' +File "(.{1,1000})", line (\d+), in (\S+)')
# The outermost frame of an uncaught exception is in the main module, or in the function that starts
# a multiprocessing child.
_ENTRY_FUNCTIONS = ("<module>", "_run_module_as_main", "_bootstrap")
# The most exceptions that are kept of one chain. A longer chain loses those in the middle.
_MAX_CHAIN = 20


class Announcement(Enum):
    """What a line says about the traceback that follows it."""

    # The next exception was raised on purpose, from the previous one.
    RAISED_FROM = auto()
    # It was raised while the previous one was being handled, for example by failing clean-up code.
    WHILE_HANDLING = auto()
    # It was raised in a worker process, and the previous one only reports it in the parent process.
    ORIGINAL = auto()
    # Python ignores it and goes on.
    IGNORED = auto()
    # It ends only one thread.
    IN_THREAD = auto()
    # It ends the process. Hydra announces it in this way, and omits its outer frames.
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
    # The announcement before the chain's first traceback.
    announcement: Announcement | None = None
    # The announcement that links the chain's last traceback to the one before it.
    last_link: Announcement | None = None
    # The file, line and function of its outermost frame.
    outermost_frame: tuple[str, ...] | None = None
    has_header: bool = True

    @property
    def may_be_uncaught(self) -> bool:
        """Whether the exception may have ended its process."""
        if self.announcement in (Announcement.IGNORED, Announcement.IN_THREAD):
            return False
        if not self.has_header:
            # Python prints no header for a syntax error in the main script.
            return self.exceptions[-1].startswith(("SyntaxError", "IndentationError"))
        if self.announcement == Announcement.FATAL or not self.outermost_frame:
            return True
        # The frames of a caught exception begin at its `try`, which is usually in a function.
        return self.outermost_frame[2] in _ENTRY_FUNCTIONS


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
        """Read a line, and return the traceback that it completes, if any.

        For a chain, the same Traceback is returned again each time that it gains an exception.
        """
        is_obvious = _OBVIOUS_EXCEPTION.match(text)
        if text.startswith(tuple(_ANNOUNCEMENTS)):
            start = next(filter(text.startswith, _ANNOUNCEMENTS))
            self._announcement = _ANNOUNCEMENTS[start]
        elif self._announcement and not self._open and text.strip() and TRACEBACK not in text:
            # The line after the announcement is not a header. It can still be an exception: Python
            # prints no header for one that was created but never raised.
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
            # A worker's exception is printed last but happened first, so it goes to the front.
            # Any other goes to the end, as the list is never longer than _MAX_CHAIN.
            is_original = traceback.last_link == Announcement.ORIGINAL
            traceback.exceptions.insert(0 if is_original else _MAX_CHAIN, text.strip())
            del traceback.exceptions[_MAX_CHAIN // 2 : -_MAX_CHAIN // 2]
            self._open, self._previous = None, traceback
            return traceback
        frame = _FRAME.match(text)
        if frame and traceback.outermost_frame is None:
            traceback.outermost_frame = frame.groups()
        return None

    def _begin(self) -> None:
        """Open a new traceback, or reopen the previous one if the two are chained."""
        announcement, self._announcement = self._announcement, None
        if announcement in _CHAINING and self._previous:
            self._open = self._previous
            self._open.last_link = announcement
            self._open.has_header = True
            if announcement != Announcement.ORIGINAL:
                self._open.outermost_frame = None
        else:
            self._open = Traceback(announcement=announcement)
