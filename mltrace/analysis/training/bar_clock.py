"""The steady pace of a training whose log has no arrival times, by its progress bar's clock.

tqdm shows whole seconds. The first frame of a new second was drawn within one frame's gap of it,
so a fast bar tells the time much better than to a second.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from mltrace.analysis.training import phases

MAX_ERROR = 0.02
# Over this many times the clock's error, no rounding looks like a stall.
_ERRORS_AN_INTERVAL = 6
_MAX_BARS = 1000
_FRAME = re.compile(
    r"\| *(\d{1,15})/(\d{1,15}) \[(?:(\d{1,6}):)?(\d\d):(\d\d)<[^\]]{0,1000}\](?! *\x1b\[A)"
    r"|\{'eval_"
)


class Pace(NamedTuple):
    step_time_s: float
    steady_s: float
    # By what share the rounding of the clock may have changed it.
    error: float


@dataclass
class _Second:
    shown: int
    first_step: int
    frames: int = 1


@dataclass
class _Bar:
    step: int = -1
    seconds: list[_Second] = field(default_factory=list)
    evaluations: list[float] = field(default_factory=list)
    # Another bar of the same length has been drawn, so their frames cannot be told apart.
    ambiguous: bool = False

    def add(self, step: int, shown: int) -> None:
        last = self.seconds[-1] if self.seconds else None
        if step < self.step or (last and shown < last.shown):
            self.ambiguous = True
        elif step > self.step:
            self.step = step
            if last and last.shown == shown:
                last.frames += 1
            else:
                self.seconds.append(_Second(shown, step))


def _bars(lines: Iterable[str]) -> list[_Bar]:
    bars: dict[str, _Bar] = {}
    for line in lines:
        for match in _FRAME.finditer(line) if "%|" in line or "{'eval_" in line else ():
            step, total, hours, minutes, seconds = match.groups("0")
            if match[1] is None:
                for bar in bars.values():
                    bar.evaluations.append(bar.seconds[-1].shown + 0.5)
            elif total in bars or len(bars) < _MAX_BARS:
                shown = 3600 * int(hours) + 60 * int(minutes) + int(seconds)
                bars.setdefault(total, _Bar()).add(int(step), shown)
    return list(bars.values())


def _error_s(before: _Second, after: _Second) -> float:
    """How long after the second began its first frame may have been drawn."""
    return 1 / max(before.frames - 1, 1) if after.shown == before.shown + 1 else 1


def pace(lines: Iterable[str], steps: int) -> Pace | None:
    """Of the one bar that ends at `steps`. None if it has no steady phase, or too short a one."""
    bars = [bar for bar in _bars(lines) if bar.step == steps]
    if len(bars) != 1 or (bar := bars[0]).ambiguous or len(bar.seconds) < 3:
        return None
    errors_s = [_error_s(before, after) for before, after in pairwise(bar.seconds)]
    error_s = median_high(errors_s[len(errors_s) // 2 :])
    kept = bar.seconds[:1]
    for second, own_error_s in zip(bar.seconds[1:], errors_s, strict=True):
        # The first frame after a pause tells the time less well than the others.
        is_exact = own_error_s <= 1.5 * error_s
        if is_exact and second.shown - kept[-1].shown >= _ERRORS_AN_INTERVAL * error_s:
            kept.append(second)
    counts, times = [s.first_step for s in kept], [float(s.shown) for s in kept]
    metrics = phases.split(counts, times, bar.evaluations, 0).metrics
    if "step_time_s" not in metrics:
        return None
    # Each pause cuts the steady phase in two, and so adds two ends.
    pauses = len(bar.evaluations) + ("paused_s" in metrics)
    error = error_s * (1 + pauses) ** 0.5 / metrics["steady_s"]
    return Pace(metrics["step_time_s"], metrics["steady_s"], error) if error <= MAX_ERROR else None
