"""Move a job's output from its pipe to its log, and record when each part arrived.

The job cannot be given the log file itself, because `echo > /dev/stderr` would open the file again
and empty it. The pipe leads only to the disk, so no terminal or parser can stall the job.

If the disk is full, output is dropped and the job goes on. The log then has a gap. Lines that the
gap cuts are left out, because half a line would be misread: "loss=12" is not "loss=123.4".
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
# The size of one read. The job cannot write during a read, and a larger chunk would not fit in the
# CPU's cache.
_CHUNK_BYTES = 1 << 16
# The pause between reads. It limits the CPU time spent on a job that prints all the time, and it is
# also the largest error of an arrival time.
_PAUSE_S = 0.005
# After more than _FLOOD_BYTES at once, the pause is shorter, so that the pipe does not fill up.
_FLOOD_PAUSE_S = 0.0005
_FLOOD_BYTES = 1 << 15
_LINE_ENDS = b"\r\n"


class Spool:
    def __init__(self, log: Path, arrivals: Path, clock_offset_s: float) -> None:
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._arrivals = os.open(arrivals, os.O_WRONLY | os.O_CREAT, 0o666)
        # The keeper holds the write end open too, so a read never meets the end of the file.
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        with suppress(OSError):
            fcntl.fcntl(self._read_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._buffer = memoryview(bytearray(_CHUNK_BYTES))
        self._clock_offset_s = clock_offset_s
        self._log_size = os.fstat(self._log).st_size
        # When the latest chunk arrived, and how many records the arrivals file has.
        self._arrived = 0.0
        self._records = 0
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._closing = os.eventfd(0)
        self.dropped_bytes = 0
        self._log_ends_mid_line = False
        # Whether output has been dropped since the last write, and whether that ended in mid-line.
        self._in_gap = False
        self._gap_ends_mid_line = False

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Move the rest of the output to the log, and end."""
        os.eventfd_write(self._closing, 1)
        self._thread.join()
        self.drain()
        for descriptor in (
            self._log,
            self._arrivals,
            self._read_end,
            self.write_end,
            self._closing,
        ):
            os.close(descriptor)

    def _move_chunk(self) -> int:
        """Move one chunk from the pipe to the log, and return its size."""
        try:
            count = os.readv(self._read_end, [self._buffer])
        except BlockingIOError:
            return 0
        self._arrived = clock.now(self._clock_offset_s)
        chunk = self._buffer[:count]
        if self._in_gap:
            self._end_gap(bytes(chunk))
        else:
            written = self._append(chunk)
            self._drop(chunk[written:])
        return count

    def _append(self, data: bytes | memoryview) -> int:
        """Write as much as there is room for, and return how many bytes that was."""
        written = 0
        try:
            while written < len(data):
                written += os.write(self._log, data[written:])
        except OSError:
            # The disk is full. Take back what was written after the last line end.
            written = max(bytes(data[:written]).rfind(end) for end in _LINE_ENDS) + 1
            with suppress(OSError):
                os.ftruncate(self._log, self._log_size + written)
        self._log_size += written
        if written:
            self._log_ends_mid_line = data[written - 1] not in _LINE_ENDS
        return written

    def _drop(self, data: bytes | memoryview) -> None:
        """Count data as lost, which starts a gap or extends it."""
        if data:
            self.dropped_bytes += len(data)
            self._in_gap = True
            self._gap_ends_mid_line = data[-1] not in _LINE_ENDS

    def _end_gap(self, chunk: bytes) -> None:
        """Try to end a gap. Start at a new line, so that no two half lines are joined."""
        if self._gap_ends_mid_line:
            ends = [chunk.index(end) + 1 for end in _LINE_ENDS if end in chunk]
            start = min(ends, default=len(chunk))
            self._drop(chunk[:start])
            chunk = chunk[start:]
        if chunk:
            if self._log_ends_mid_line:
                self._append(b"\n")
            # If even that line end did not fit, the disk is still full.
            if not self._log_ends_mid_line:
                self._in_gap = False
                chunk = chunk[self._append(chunk) :]
            self._drop(chunk)

    def drain(self) -> int:
        """Move what the pipe holds to the log, record its arrival, and return its size."""
        size_before, count = self._log_size, 0
        # The limit ends the loop even if the job writes as fast as this reads.
        while count < _PIPE_BYTES:
            moved = self._move_chunk()
            count += moved
            if moved < _CHUNK_BYTES:
                break
        if self._log_size > size_before:
            record = RECORD.pack(self._log_size, self._arrived)
            with suppress(OSError):
                # A record that a full disk cuts short is not counted, so the next replaces it.
                written = os.pwrite(self._arrivals, record, self._records * RECORD.size)
                if written == RECORD.size:
                    self._records += 1
        return count

    def _loop(self) -> None:
        while self._closing not in select.select([self._read_end, self._closing], [], [])[0]:
            previous = self._arrived
            count = self.drain()
            # Waking from a pause costs CPU time too, so occasional output gets no pause.
            if count < _PIPE_BYTES and self._arrived - previous < 2 * _PAUSE_S:
                time.sleep(_FLOOD_PAUSE_S if count > _FLOOD_BYTES else _PAUSE_S)
