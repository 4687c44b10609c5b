"""Note when a log grows. Step times are computed from these notes."""

import ctypes
import os
import select
import threading
import time
from contextlib import suppress
from pathlib import Path

from mltrace.record import clock
from mltrace.record.arrivals import RECORD

_IN_MODIFY = 2
# Bounds the cost of a job that prints without pause, and so is also the error of a stamp.
_MIN_GAP_S = 0.005
_POLL_S = 0.01
# In case a file system does not report a write.
_RECHECK_S = 1.0


def _watch(path: Path) -> int | None:
    """A descriptor that is readable after each write, unless inotify's instances are used up."""
    libc = ctypes.CDLL(None)
    descriptor: int = libc.inotify_init1(os.O_CLOEXEC)
    if descriptor < 0 or libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_MODIFY) < 0:
        return None
    return descriptor


class Stamper:
    def __init__(self, log: Path, arrivals: Path, clock_offset_s: float) -> None:
        self._log = os.open(log, os.O_RDONLY)
        self._arrivals = os.open(arrivals, os.O_WRONLY | os.O_CREAT, 0o666)
        self._writes = _watch(log)
        self._clock_offset_s = clock_offset_s
        self._size = 0
        self._count = 0
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._loop, daemon=True).start()

    def stamp(self) -> None:
        # On a full disk the next stamp overwrites this one's remains.
        with self._lock, suppress(OSError):
            size = os.fstat(self._log).st_size
            if size > self._size:
                record = RECORD.pack(size, clock.now(self._clock_offset_s))
                if os.pwrite(self._arrivals, record, self._count * RECORD.size) == RECORD.size:
                    self._size, self._count = size, self._count + 1

    def _loop(self) -> None:
        while True:
            if self._writes is not None and select.select([self._writes], [], [], _RECHECK_S)[0]:
                os.read(self._writes, 4096)
            self.stamp()
            time.sleep(_POLL_S if self._writes is None else _MIN_GAP_S)
