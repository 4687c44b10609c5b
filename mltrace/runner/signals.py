"""Ctrl-C, SIGTERM and SIGHUP become a request to stop, and do not end mltrace where it stands."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from mltrace.runner import relay

# A signal that another thread happened to receive is handled only when the main one wakes.
SIGNAL_LATENCY_S = 1.0


class Interrupts:
    def __init__(self) -> None:
        self.first: int | None = None
        self.count = 0
        # A second Ctrl-C. `mlflow run` turns one Ctrl-C into SIGINT and SIGTERM, which is not.
        self.hurried = False
        self._listeners: list[Callable[[int], None]] = []

    def install(self) -> None:
        relay.install()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._handle)

    @contextmanager
    def forwarded(self, listener: Callable[[int], None]) -> Iterator[None]:
        """Tell the listener of the first signal, and of a hurry as SIGKILL, even past ones."""
        self._listeners.append(listener)
        try:
            self._notify()
            yield
        finally:
            self._listeners.remove(listener)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.hurried |= self.first is not None and number == signal.SIGINT
        self.first = self.first or number
        self.count += 1
        self._notify()

    def _notify(self) -> None:
        for listener in list(self._listeners) if self.first else ():
            listener(signal.SIGKILL if self.hurried else self.first or 0)
