"""Copy a job's log to the terminal, byte for byte, at whatever pace the terminal takes it."""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mltrace.record.clock import Latch

_POLL_S = 0.2
_PIECE_BYTES = 1 << 16
_STDOUT = 1


class Echo:
    def __init__(self, log: Path, write: Callable[[bytes], None] | None = None) -> None:
        self._write = write or _write
        self._log = log
        self._ending = Latch()
        self._abandoned = False
        self._thread = threading.Thread(target=self._loop, name="echo", daemon=True)
        self._thread.start()

    def drain(self, timeout_s: float) -> bool:
        """The log is complete. Returns whether the terminal has all of it."""
        self._ending.set()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        self._abandoned = True

    def _loop(self) -> None:
        # An error means that the reader has gone, as after `| head`. The log is still kept.
        with suppress(OSError), self._log.open("rb", buffering=0) as log:
            line_open = False
            while not self._abandoned:
                last = self._ending.is_set
                if data := log.read(_PIECE_BYTES):
                    self._write(data)
                    line_open = not data.endswith(b"\n")
                if len(data) < _PIECE_BYTES:
                    if last:
                        break
                    self._ending.sleep(_POLL_S)
            if line_open:
                self._write(b"\n")


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STDOUT, data) :]
        except BlockingIOError:
            select.select([], [_STDOUT], [])
