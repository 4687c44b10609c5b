"""Time the GPU with CUDA events, without ever waiting for it."""

from __future__ import annotations

from collections import deque
from typing import Any

from . import records


class GpuClock:
    """The host runs ahead of the GPU, so only events tell when the GPU reached a point."""

    def __init__(self, torch: Any, device: Any, fields: dict[str, str]) -> None:
        """Each record also gets the `fields`."""
        self._fields = fields
        self._cuda = torch.cuda
        self._device = device
        self._span_start: Any = None
        # Each measurement that the GPU may not have reached yet: its type, step and two events.
        self._pending: deque[tuple[str, int, Any, Any]] = deque()

    def measure(self, record_type: str, step: int) -> Any:
        """Record the GPU's time from the start of the span to here, once that is known."""
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        if self._span_start is not None:
            self._pending.append((record_type, step, self._span_start, event))
        return event

    def end_span(self, step: int) -> None:
        self._span_start = self.measure("gpu_span", step)
        self.write_finished()

    def write_finished(self) -> None:
        while self._pending:
            record_type, step, start, end = self._pending[0]
            if not (end.query() and start.query()):
                return
            self._pending.popleft()
            seconds = start.elapsed_time(end) / 1000
            records.write(record_type, step=step, seconds=seconds, **self._fields)
