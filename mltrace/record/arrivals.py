"""When each part of a log arrived: fixed-size records of (the log's size, Unix time)."""

import struct
from collections.abc import Iterator
from pathlib import Path

RECORD = struct.Struct("<Qd")
_PIECE_BYTES = 1 << 20


class TimedLog:
    """Reads a log, piece by piece with arrival times, going on from where it last stopped."""

    def __init__(self, log: Path, arrivals: Path) -> None:
        self._log = log
        self._arrivals = arrivals
        self._offset = 0
        self._records = 0

    def read(self, max_bytes: float = float("inf")) -> Iterator[tuple[bytes, float]]:
        if not (self._log.exists() and self._arrivals.exists()):
            return
        limit = self._offset + max_bytes
        with self._log.open("rb") as log, self._arrivals.open("rb") as arrivals:
            log.seek(self._offset)
            arrivals.seek(self._records * RECORD.size)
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
                self._records += 1

    def read_rest(self) -> Iterator[tuple[bytes, float | None]]:
        """All that is left, with no time for what was written while nothing watched."""
        yield from self.read()
        if self._log.exists():
            with self._log.open("rb") as log:
                log.seek(self._offset)
                while piece := log.read(_PIECE_BYTES):
                    self._offset += len(piece)
                    yield piece, None
