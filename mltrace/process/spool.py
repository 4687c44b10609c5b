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
_LINE_ENDS = b"\r\n"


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
        self._size = os.fstat(self._log).st_size
        self._arrived = 0.0
        self._stamps = 0
        self._lock = threading.Lock()
        # On a full disk the output is dropped, and the job goes on.
        self.dropped_bytes = 0
        self._log_ends_in_line = False
        self._in_gap = False
        self._gap_ends_in_line = False

    def start(self) -> None:
        threading.Thread(target=self._loop, daemon=True).start()

    def _move_piece(self) -> int:
        try:
            count = os.readv(self._outlet, [self._buffer])
        except BlockingIOError:
            return 0
        self._arrived = clock.now(self._clock_offset_s)
        piece = self._buffer[:count]
        if self._in_gap:
            self._resume(bytes(piece))
        else:
            self._drop(piece[self._append(piece) :])
        return count

    def _append(self, data: bytes | memoryview) -> int:
        """Write as much as there is room for, and return how many bytes that was."""
        written = 0
        try:
            while written < len(data):
                written += os.write(self._log, data[written:])
        except OSError:
            # Half a line would be misread, as "loss=12" is not "loss=123.4".
            written = max(bytes(data[:written]).rfind(end) for end in _LINE_ENDS) + 1
            with suppress(OSError):
                os.ftruncate(self._log, self._size + written)
        self._size += written
        if written:
            self._log_ends_in_line = data[written - 1] not in _LINE_ENDS
        return written

    def _drop(self, data: bytes | memoryview) -> None:
        if data:
            self.dropped_bytes += len(data)
            self._in_gap = True
            self._gap_ends_in_line = data[-1] not in _LINE_ENDS

    def _resume(self, piece: bytes) -> None:
        """After a gap, go on at the start of a line, so that no two half lines are joined."""
        if self._gap_ends_in_line:
            ends = [piece.index(end) + 1 for end in _LINE_ENDS if end in piece]
            start = min(ends, default=len(piece))
            self._drop(piece[:start])
            piece = piece[start:]
        if piece:
            self._append(b"\n" * self._log_ends_in_line)
            if not self._log_ends_in_line:
                self._in_gap = False
                piece = piece[self._append(piece) :]
            self._drop(piece)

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
