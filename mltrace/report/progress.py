"""Show how a sweep gets on: the checking of its points, and the points that run.

On a terminal, a live table has a row for each running point, in place of its output. Wherever the
output of parallel points is printed, each line has its point's name.
"""

import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Self, TypeVar

from mltrace import console
from mltrace.comparison.view import SPEEDS
from mltrace.record.model import Outcome, Result
from mltrace.report.layout import aligned, stated
from mltrace.wording import AMOUNT, one_line, without_figures

_MAX_LINE_BYTES = 1 << 16
# Escape sequences are removed, because a cursor movement would overwrite other points' lines.
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_COUNT_EVERY_S = 2.0
# How much of a failed run's output is shown, in place of all.
_TAIL_LINES, _MAX_TAIL_WIDTH = 15, 400
# The first of these that a run has is announced when it ends.
_RESULTS = ("kernel/duration_ns", *SPEEDS, "capacity/requests_per_s", "attention/geomean_us")
_RESULTS += ("client/median_latency_ms", "wall_s")
_Item = TypeVar("_Item")


def on_terminal() -> bool:
    return os.isatty(1) and os.isatty(2)


def counted(points: Iterable[_Item], total: int, done: str) -> Iterator[_Item]:
    """Yield the points. If the work on them is slow, say now and then how many are `done`."""
    last_said = time.monotonic()
    for count, point in enumerate(points):
        if time.monotonic() - last_said >= _COUNT_EVERY_S:
            console.say(f"{count:,} of {total:,} points are {done}.")
            last_said = time.monotonic()
        yield point


def _last_frame(line: bytes) -> str:
    frame = line.rstrip(b"\r").rpartition(b"\r")[2]
    return _ESCAPE_SEQUENCE.sub("", frame.decode(errors="replace"))


@dataclass(eq=False)
class ProgressLine:
    """One point's row in the live table. It also prints that point's output."""

    name: str
    gpus: str | None
    total_steps: int | None
    # Whether the output is held back, apart from its end if the point fails.
    is_quiet: bool
    # The failures whose output the sweep has shown already. All its rows share this.
    failures: set[str] = field(default_factory=set)
    # The latest step, and its loss.
    progress: tuple[int, float] | None = None
    # The steps that the observer has counted. They are shown instead of the log's.
    observed_steps: int = 0
    # None while the point runs.
    outcome: str | None = None
    started: float = field(default_factory=time.monotonic)
    _unfinished_line: bytes = b""
    _tail: deque[str] = field(default_factory=lambda: deque(maxlen=_TAIL_LINES))

    @property
    def label(self) -> str:
        name = " ".join(self.name.split())
        return f"{name} on GPU {self.gpus}" if self.gpus else name

    def write(self, data: bytes) -> None:
        """Print the lines that this data completes. Of a progress bar, print the last frame."""
        *lines, rest = (self._unfinished_line + data).split(b"\n")
        self._unfinished_line = rest[-_MAX_LINE_BYTES:]
        if self.is_quiet:
            self._tail.extend(filter(str.strip, map(_last_frame, lines[-2 * _TAIL_LINES :])))
        elif lines:
            console.show("\n".join(f"[{self.label}] {_last_frame(line)}" for line in lines))

    def close(self, run_id: str, result: Result | None, is_accepted: bool) -> None:
        """Announce how the point ended, and take its row out of the table."""
        self.outcome = text = result.outcome if result else "no result"
        if result and result.outcome == Outcome.OK:
            known = [key for key in _RESULTS if key in result.metrics]
            text += "".join(f", {stated(key, result.metrics[key])}" for key in known[:1])
        elif result and result.cause:
            text += f": {result.cause.text}"
        if self._tail and not is_accepted and self.outcome != Outcome.INTERRUPTED:
            if (failure := f"{self.name}: {without_figures(text, AMOUNT)}") not in self.failures:
                console.show("\n".join(f"  | {one_line(t[:_MAX_TAIL_WIDTH])}" for t in self._tail))
                self.failures.add(failure)
            text += f". For the whole log, run `mltrace logs {run_id}`."
        console.say(f"{self.label}: {text}")

    def cells(self) -> list[str]:
        seconds = f"{time.monotonic() - self.started:.0f}"
        latest = _last_frame(self._unfinished_line) or (self._tail[-1] if self._tail else "")
        if not (self.progress or self.observed_steps):
            return [self.label, "-", "-", seconds, latest]
        logged_step, loss = self.progress or (0, None)
        of_total = f"/{self.total_steps}" if self.total_steps else ""
        step = f"{self.observed_steps or logged_step}{of_total}"
        return [self.label, step, "-" if loss is None else f"{loss:.4g}", seconds, latest]


class Board(ExitStack):
    """The live table. It is shown for the length of a `with` block, and only on a terminal."""

    def __init__(self, total: int, done_before: int) -> None:
        """`total` counts all the sweep's points, and `done_before` those that ran earlier."""
        super().__init__()
        self._total = total
        self._done_before = done_before
        self._rows: list[ProgressLine] = []
        self._failures: set[str] = set()

    def row(self, name: str, gpus: str | None, steps: int | None, verbose: bool) -> ProgressLine:
        """Add a row for a point that is starting, and return it."""
        row = ProgressLine(name, gpus, steps, on_terminal() and not verbose, self._failures)
        self._rows.append(row)
        return row

    def _text(self) -> str:
        running = [row.cells() for row in self._rows if not row.outcome]
        done = self._done_before + len(self._rows) - len(running)
        table = aligned([["running", "step", "loss", "seconds", "output"], *running])
        hint = ". verbose=true shows all output" * any(row.is_quiet for row in self._rows[-1:])
        return f"\n{table}\n{done} of {self._total} points done{hint}"

    def __enter__(self) -> Self:
        if on_terminal():
            from rich.console import Console
            from rich.live import Live
            from rich.text import Text

            terminal = Console(highlight=False)
            # Drawing takes CPU time beside a job that is being timed, so it is done seldom.
            view = Live(
                console=terminal,
                get_renderable=lambda: Text(self._text(), no_wrap=True, overflow="ellipsis"),
                transient=True,
                refresh_per_second=1,
            )
            # Closing the view fails if the terminal has gone by then.
            self.enter_context(suppress(OSError))
            self.enter_context(view)
            console.live_printers.append(lambda text: terminal.print(Text(text), soft_wrap=True))
            self.callback(console.live_printers.pop)
        return self
