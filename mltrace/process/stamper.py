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
_FLOOD_BYTES = 1 << 16
# In case a file system does not report a write.
_RECHECK_S = 1.0


class _Writes:
    """Waits for a write to a file, through inotify. Without a free instance of that, it polls."""

    def __init__(self, path: Path) -> None:
        self._libc = ctypes.CDLL(None)
        self._path = os.fsencode(path)
        self._events: int = self._libc.inotify_init1(os.O_CLOEXEC)
        self._watch = -1

    def watch(self) -> None:
        if self._watch < 0:
            self._watch = self._libc.inotify_add_watch(self._events, self._path, _IN_MODIFY)

    def unwatch(self) -> None:
        self._libc.inotify_rm_watch(self._events, self._watch)
        self._watch = -1

    def wait(self) -> None:
        if self._watch >= 0 and select.select([self._events], [], [], _RECHECK_S)[0]:
            os.read(self._events, 4096)


class Stamper:
    def __init__(self, log: Path, arrivals: Path, clock_offset_s: float) -> None:
        self._log = os.open(log, os.O_RDONLY)
        self._arrivals = os.open(arrivals, os.O_WRONLY | os.O_CREAT, 0o666)
        self._writes = _Writes(log)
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
        self._writes.watch()
        while True:
            size = self._size
            self.stamp()
            # A watch taxes every write, so a flood is polled instead.
            if self._size - size > _FLOOD_BYTES:
                self._writes.unwatch()
            else:
                self._writes.watch()
            time.sleep(_MIN_GAP_S)
            if os.fstat(self._log).st_size == self._size:
                self._writes.wait()
