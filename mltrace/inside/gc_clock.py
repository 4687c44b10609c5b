"""Time Python's garbage collector.

The callback is made of built-in functions alone. One written in Python would run the handlers of
the signals that arrived during a collection, and Python would discard what they raise, such as a
KeyboardInterrupt.
"""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from itertools import accumulate
from time import perf_counter_ns
from typing import Any


def _adding_the_time(total: deque[int]) -> Any:
    """Return a property whose reading adds the time to a total."""
    return property(partial(next, map(total.append, accumulate(iter(perf_counter_ns, None)))))


class GcClock:
    def __init__(self) -> None:
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        self._seconds = 0.0
        phases = {"start": _adding_the_time(self._starts), "stop": _adding_the_time(self._stops)}
        # The collector calls this with "start" or "stop", and a dictionary.
        gc.callbacks.append(partial(getattr, type("MltraceGcClock", (), phases)()))

    def seconds(self) -> float:
        """Return the time in all collections so far. Another thread may be in the middle of one."""
        self._seconds = max(self._seconds, (self._stops[0] - self._starts[0]) / 1e9)
        return self._seconds
