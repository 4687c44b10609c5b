"""Record the rows of the training's first two epochs, if they are short, without training on them.

After the compared steps, the rest of the epoch is read here. The job finds its loader empty, ends
the epoch in its own way, and begins the next, which is read here too.
"""

from __future__ import annotations

import time
import weakref
import zlib
from contextlib import suppress
from typing import Any

from . import randomness, tensors
from .output import around, end, write

_EPOCHS = 2
_MAX_ROWS = 20_000
_MAX_READING_S = 5.0


class _Reading:
    """The job's passes over one data set."""

    def __init__(self) -> None:
        self.epochs: list[list[int]] = []
        self.rows: list[int] = []
        # A hash of the indices of each complete epoch, and of this one's so far.
        self.orders: list[int] = []
        self.order = 0
        # How many epochs the job has trained on, and the step at which this one began.
        self.epoch, self.began = 0, randomness.state.steps
        self.batches = 0
        self.rows_read = self.batch_size = 0
        self.length: int | None = None
        self.iterator: Any = lambda: None
        # The number of workers, if the data set is a stream, whose order depends on that.
        self.stream_workers: int | None = None

    def complete(self) -> None:
        if self.rows:
            self.epochs.append(self.rows)
            self.orders.append(self.order)
        self.rows, self.batches = [], 0

    def read_rest(self) -> bool:
        """Read to the end of the epoch, unless it is long. Return whether it has ended."""
        iterator, deadline = self.iterator(), time.monotonic() + _MAX_READING_S
        if (self.length or 0) * self.batch_size > _MAX_ROWS:
            return False
        while iterator is not None and self.rows:
            if time.monotonic() > deadline or len(self.rows) > _MAX_ROWS:
                return False
            next(iterator, None)
        return not self.rows


class Epochs:
    def __init__(self, torch: Any) -> None:
        self._stream = torch.utils.data.IterableDataset
        # By the id of the data set, which is kept alive so that no other gets that id.
        self._readings: dict[int, tuple[_Reading, Any]] = {}
        self.latest: _Reading | None = None
        # The data set that the compared steps came from, and whether those are over.
        self.compared: _Reading | None = None
        self._is_waiting = False
        # Whether a training has begun its second epoch since. It then goes on for one batch.
        self.is_in_second = False
        around(torch.utils.data.DataLoader, "__iter__", self._begin)
        around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next)
        around(torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index", self._next_index)

    def _begin(self, original: Any, loader: Any) -> Any:
        reading, _ = self._readings.setdefault(id(loader.dataset), (_Reading(), loader.dataset))
        reading.epoch += reading.began != randomness.state.steps
        reading.began = randomness.state.steps
        reading.rows, reading.batches, reading.order = [], 0, 0
        iterator = original(loader)
        reading.iterator = weakref.ref(iterator)
        if isinstance(loader.dataset, self._stream):
            reading.stream_workers = loader.num_workers
        else:
            with suppress(TypeError):
                reading.length = len(loader)
        iterator._mltrace_reading = reading
        return iterator

    def _next_index(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        reading, dataset = self._readings.get(id(iterator._dataset), (_Reading(), None))
        if type(indices) is not list or isinstance(dataset, self._stream):
            return indices
        reading.order = zlib.crc32(repr(indices).encode(), reading.order)
        seeding = randomness.SeedingIndices(indices)
        seeding.epoch = reading.epoch
        return seeding

    def _next(self, original: Any, iterator: Any) -> Any:
        reading = getattr(iterator, "_mltrace_reading", None) or _Reading()
        try:
            batch = original(iterator)
        except StopIteration:
            reading.complete()
            raise
        self.latest = reading
        tensor, mask = tensors.batch_in(batch)
        reading.rows_read += 0 if tensor is None else len(tensor)
        reading.batch_size = reading.batch_size or reading.rows_read
        if len(reading.rows) <= _MAX_ROWS and len(reading.epochs) < _EPOCHS:
            reading.rows += [] if tensor is None else tensors.row_hashes(tensor, mask)
            reading.batches += 1
            if reading.batches == reading.length:
                reading.complete()
        if self._is_waiting and reading is self.compared:
            self._is_waiting, self.is_in_second = False, bool(randomness.state.steps)
            self.finish()
        return batch

    def finish(self) -> None:
        """Read what is left, and end the pass unless the job has yet to begin its second epoch."""
        reading = self.compared
        if reading is None:
            end()
        has_ended = len(reading.epochs) >= _EPOCHS or reading.read_rest()
        self.record()
        self._is_waiting = has_ended and len(reading.epochs) == 1 and not self.is_in_second
        if not (self._is_waiting or self.is_in_second):
            end()

    def facts(self) -> dict[str, Any]:
        reading = self.compared or _Reading()
        return {
            "stream_workers": reading.stream_workers,
            "rows_read": reading.rows_read,
            "epoch_rows": (reading.length or 0) * reading.batch_size,
        }

    def record(self) -> None:
        if self.compared:
            write("epochs", rows=self.compared.epochs[:_EPOCHS], orders=self.compared.orders)
