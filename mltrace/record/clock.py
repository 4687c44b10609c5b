"""Unix time that never jumps: a clock adjustment in mid-run must not change a step time."""

import time

OFFSET_S = time.time() - time.monotonic()


def now(offset_s: float = OFFSET_S) -> float:
    """Processes that share an offset share the clock, as the monotonic one is machine-wide."""
    return time.monotonic() + offset_s
