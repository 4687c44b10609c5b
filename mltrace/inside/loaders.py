"""Follow the DataLoaders that feed the loop: their batches, their samples and the wait for them."""

from __future__ import annotations

from typing import Any

from . import batches, records, replicas, torch_internals
from .hooks import Call

# Batches without a step, as in an evaluation, are recorded this often to show that the job goes on.
_RECORD_EVERY_S = 0.5


class Loaders:
    def __init__(self) -> None:
        # Running totals. The rows and the elements are those of each batch's first tensor.
        self.batches = self.samples = self.unsized_batches = self.rows = self.elements = 0
        self.wait_s = 0.0
        self.prefetched = 0
        # When the first batch was asked for, and the first with gradients on.
        self.first_time = 0.0
        self.first_training_time: float | None = None
        # Into how many parts the latest loader's sampler divides the data.
        self.replicas: int | None = None
        # The batches of the current step, and the most in any step in which no loader was started.
        self.in_step = self._usual = 0
        self._was_started = False
        self._last_sizes: batches.BatchSizes | None = None
        self._record_due = 0.0

    def started(self, call: Call) -> None:
        self._was_started = True
        self.wait_s += records.now() - call.started
        self.replicas = replicas.of_loader(call.args[0])
        self.prefetched = max(self.prefetched, torch_internals.queue_length(call.result))

    def add(self, sizes: batches.BatchSizes, samples: int | None, shape: Any, time: float) -> None:
        """Count a batch that was asked for at this time."""
        # Two loaders that feed one step may hold different samples, or inputs and their labels.
        if samples is None or (sizes is not self._last_sizes and self.in_step and sizes.count > 1):
            self.unsized_batches += 1
        else:
            self.samples += samples
        if shape:
            self.rows += shape[0]
            self.elements += shape.numel()
        self._last_sizes = sizes
        self.in_step += 1
        self.batches += 1
        if time >= self._record_due:
            self.first_time = self.first_time or time
            self.recorded(time)
            records.write("batch")

    def recorded(self, until: float) -> None:
        """Take note that the job's progress is on record up to this time."""
        self._record_due = until + _RECORD_EVERY_S if self.first_time else 0.0

    def end_step(self) -> bool:
        """Return whether the step's batches show a pass over another loader.

        One batch may have been fetched ahead.
        """
        count, was_started, self.in_step, self._was_started = (
            self.in_step,
            self._was_started,
            0,
            False,
        )
        if not was_started and count > self._usual:
            self._usual = count
        return was_started and count > self._usual + 1 > 1
