"""Move a job's output from its pipe to its log, noting when each part arrived.

The job cannot be given the file itself: `echo > /dev/stderr` would open it anew, and empty it.
Nothing but the disk stands behind this pipe, so no terminal or parser can stall the job.
"""

import fcntl
import os
import select
import threading
import time
from contextlib import suppress
from pathlib import Path

from mltrace.record import clock
from mltrace.record.arrivals import RECORD

_PIPE_BYTES = 1 << 20
# The job cannot write during a read, and a larger piece would leave the CPU's cache.
_PIECE_BYTES = 1 << 16
# Bounds the cost of a job that prints without pause, and so is also the error of a time.
_MIN_GAP_S = 0.005
_FLOOD_GAP_S = 0.0005
_FLOOD_BYTES = 1 << 15


class Spool:
    def __init__(self, log: Path, arrivals: Path, clock_offset_s: float) -> None:
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._arrivals = os.open(arrivals, os.O_WRONLY | os.O_CREAT, 0o666)
        # The keeper holds the inlet open too, so the outlet never sees an end.
        self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        with suppress(OSError):
            fcntl.fcntl(self._outlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._buffer = memoryview(bytearray(_PIECE_BYTES))
        self._clock_offset_s = clock_offset_s
        self._size = 0
        self._arrived = 0.0
        self._stamps = 0
        self._lock = threading.Lock()
        # On a full disk the output is dropped, and the job goes on.
        self.dropped_bytes = 0

    def start(self) -> None:
        threading.Thread(target=self._loop, daemon=True).start()

    def _move_piece(self) -> int:
        try:
            count = os.readv(self._outlet, [self._buffer])
        except BlockingIOError:
            return 0
        self._arrived, written = clock.now(self._clock_offset_s), 0
        with suppress(OSError):
            while written < count:
                written += os.write(self._log, self._buffer[written:count])
        self._size += written
        self.dropped_bytes += count - written
        return count

    def move(self) -> int:
        """Move all that the pipe holds. Returns how many bytes that was."""
        with self._lock:
            before, count = self._size, 0
            while count < _PIPE_BYTES:
                count += (piece := self._move_piece())
                if piece < _PIECE_BYTES:
                    break
            with suppress(OSError):
                # A record that a full disk cuts short is overwritten by the next.
                at, stamp = self._stamps * RECORD.size, RECORD.pack(self._size, self._arrived)
                if self._size > before and os.pwrite(self._arrivals, stamp, at) == RECORD.size:
                    self._stamps += 1
            return count

    def _loop(self) -> None:
        while True:
            select.select([self._outlet], [], [])
            count = self.move()
            if count < _PIPE_BYTES:
                time.sleep(_FLOOD_GAP_S if count > _FLOOD_BYTES else _MIN_GAP_S)
