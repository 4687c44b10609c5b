"""Copy a job's log to the terminal, byte for byte, as fast as the terminal takes it.

The copy is made from the log file, and not from the job's pipe. So a slow or stalled terminal
cannot hold up the job.
"""

import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mltrace.record.clock import Latch

# Each look at the log costs CPU time. Only a person at a terminal needs it this often.
_TERMINAL_POLL_S, _POLL_S = 0.2, 1.0
_CHUNK_BYTES = 1 << 16
_STDOUT = 1


class Echo:
    """Follows a growing log in a thread, and passes it to `write`, or else to standard output."""

    def __init__(self, log: Path, write: Callable[[bytes], None] | None = None) -> None:
        self._write = write or _write_to_stdout
        self._log = log
        self._poll_s = _TERMINAL_POLL_S if os.isatty(_STDOUT) else _POLL_S
        self._log_complete = Latch()
        self._abandoned = False
        self._thread = threading.Thread(target=self._loop, name="echo", daemon=True)
        self._thread.start()

    def drain(self, timeout_s: float) -> bool:
        """Wait for the rest of a finished log to be copied, and return whether it has been."""
        self._log_complete.set()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        """Stop copying, although part of the log has not been shown."""
        self._abandoned = True

    def _loop(self) -> None:
        # An error means that the reader has gone, as after `| head`. The log file is kept.
        with suppress(OSError), self._log.open("rb", buffering=0) as log:
            ends_mid_line = False
            while not self._abandoned:
                # This is looked at before the read, so that the last read misses nothing.
                is_last_read = self._log_complete.is_set
                data = log.read(_CHUNK_BYTES)
                if data:
                    self._write(data)
                    ends_mid_line = not data.endswith(b"\n")
                if len(data) < _CHUNK_BYTES:
                    if is_last_read:
                        break
                    self._log_complete.sleep(self._poll_s)
            # mltrace's next message must start on a line of its own.
            if ends_mid_line:
                self._write(b"\n")


def _write_to_stdout(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STDOUT, data) :]
        except BlockingIOError:
            # Another program has made the terminal non-blocking.
            select.select([], [_STDOUT], [])
