"""A clock that never jumps, and a sleep that can be ended early.

An adjustment of the system's clock during a run must not change a step time. So times are taken
from the monotonic clock, and shifted by a fixed offset to read as Unix time.
"""

import threading
import time

OFFSET_S = time.time() - time.monotonic()


def now(offset_s: float = OFFSET_S) -> float:
    """Return the Unix time. Processes on one machine agree on it if they pass the same offset."""
    return time.monotonic() + offset_s


class Latch:
    """A flag that one thread sleeps on and another sets, once.

    It stands in for threading.Event, whose timed wait costs more CPU.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def set(self) -> None:
        """End the current sleep, and make every later one return at once."""
        if not self.is_set:
            self.is_set = True
            self._asleep.release()

    def sleep(self, seconds: float) -> None:
        if not self.is_set:
            self._asleep.acquire(timeout=max(seconds, 0))
