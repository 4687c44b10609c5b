"""Read a log together with the times at which its parts arrived.

Each log has an arrivals file beside it. Whenever output is added to the log, one fixed-size record
is added to that file: the log's new size in bytes, and the Unix time.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

RECORD = struct.Struct("<Qd")
_PIECE_BYTES = 1 << 20


class TimedLog:
    """A reader of a growing log. Each call continues where the previous one stopped."""

    def __init__(self, log: Path, arrivals: Path) -> None:
        self._log = log
        self._arrivals = arrivals
        self._offset = 0
        self._records_read = 0

    def read(self, max_bytes: float = float("inf")) -> Iterator[tuple[bytes, float]]:
        """Yield the new pieces of the log with their arrival times, up to about `max_bytes`."""
        if not (self._log.exists() and self._arrivals.exists()):
            return
        limit = self._offset + max_bytes
        with self._log.open("rb") as log, self._arrivals.open("rb") as arrivals:
            log.seek(self._offset)
            arrivals.seek(self._records_read * RECORD.size)
            while len(record := arrivals.read(RECORD.size)) == RECORD.size:
                size, time = RECORD.unpack(record)
                while self._offset < size:
                    if self._offset >= limit:
                        return
                    piece = log.read(min(size - self._offset, _PIECE_BYTES))
                    if not piece:
                        break
                    self._offset += len(piece)
                    yield piece, time
                self._records_read += 1

    def read_rest(self) -> Iterator[tuple[bytes, float | None]]:
        """Yield the rest of the log. A piece whose arrival was not recorded has the time None."""
        yield from self.read()
        if self._log.exists():
            with self._log.open("rb") as log:
                log.seek(self._offset)
                while piece := log.read(_PIECE_BYTES):
                    self._offset += len(piece)
                    yield piece, None
