"""Unix time that never jumps: a clock adjustment in mid-run must not change a step time."""

import threading
import time

OFFSET_S = time.time() - time.monotonic()


def now(offset_s: float = OFFSET_S) -> float:
    """Processes that share an offset share the clock, as the monotonic one is machine-wide."""
    return time.monotonic() + offset_s


class Latch:
    """A sleep that one other thread can end for good. Waiting on an Event costs more CPU."""

    def __init__(self) -> None:
        self.is_set = False
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._asleep.release()

    def sleep(self, seconds: float) -> None:
        if not self.is_set:
            self._asleep.acquire(timeout=max(seconds, 0))
