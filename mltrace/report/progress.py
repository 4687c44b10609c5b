"""The output of points that run side by side: labelled lines, over one view of their progress."""

import os
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Self

from mltrace.report import console
from mltrace.report.layout import columns

_MAX_LINE_BYTES = 1 << 16
# Cursor movements would wreck the other points' lines.
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(eq=False)
class ProgressLine:
    """One point."""

    name: str
    gpus: str | None
    steps: int | None
    progress: tuple[int, float] | None = None
    outcome: str | None = None
    began: float = field(default_factory=time.monotonic)
    _unfinished: bytes = b""

    @property
    def label(self) -> str:
        return " ".join(self.name.split()) + (f" on GPU {self.gpus}" if self.gpus else "")

    def write(self, data: bytes) -> None:
        """Whole lines only. Of a progress bar's frames, that is the last."""
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[-_MAX_LINE_BYTES:]
        last_frames = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
        texts = [_ESCAPES.sub("", frame.decode(errors="replace")) for frame in last_frames]
        if texts:
            console.show("\n".join(f"[{self.label}] {text}" for text in texts))

    def close(self, outcome: str) -> None:
        self.outcome = outcome
        console.say(f"{self.label}: {outcome}")

    def cells(self) -> list[str]:
        step = loss = "-"
        if self.progress:
            step = f"{self.progress[0]}{f'/{self.steps}' if self.steps else ''}"
            loss = f"{self.progress[1]:.4g}"
        return [self.label, step, loss, f"{time.monotonic() - self.began:.0f}"]


class Board(ExitStack):
    """The view is drawn only on a terminal."""

    def __init__(self, total: int, done_before: int) -> None:
        super().__init__()
        self._total, self._done_before = total, done_before
        self._rows: list[ProgressLine] = []

    def row(self, name: str, gpus: str | None, steps: int | None) -> ProgressLine:
        self._rows.append(row := ProgressLine(name, gpus, steps))
        return row

    def _text(self) -> str:
        running = [row.cells() for row in self._rows if not row.outcome]
        done = self._done_before + len(self._rows) - len(running)
        table = columns(["running", "step", "loss", "seconds"], running, left=1)
        return f"\n{table}\n{done} of {self._total} points done"

    def __enter__(self) -> Self:
        if os.isatty(1) and os.isatty(2):
            from rich.console import Console
            from rich.live import Live
            from rich.text import Text

            terminal = Console(highlight=False, soft_wrap=True)
            # The terminal may have gone by the end.
            self.enter_context(suppress(OSError))
            self.enter_context(
                Live(console=terminal, get_renderable=lambda: Text(self._text()), transient=True)
            )
            console.diversions.append(lambda text: terminal.print(Text(text)))
            self.callback(console.diversions.pop)
        return self
