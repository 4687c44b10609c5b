"""Copy a job's log to the terminal, byte for byte, at whatever pace the terminal takes it."""

import os
import select
import threading
from contextlib import suppress
from pathlib import Path

_POLL_S = 0.1
_STDOUT = 1


class Echo:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._ending = threading.Event()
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
                last = self._ending.is_set()
                if data := log.read(1 << 16):
                    _write(data)
                    line_open = not data.endswith(b"\n")
                elif last:
                    break
                else:
                    self._ending.wait(_POLL_S)
            if line_open:
                _write(b"\n")


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STDOUT, data) :]
        except BlockingIOError:
            select.select([], [_STDOUT], [])
