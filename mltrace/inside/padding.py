"""Count the padding in a model's inputs on their own device, without waiting for it.

The masks of a span are kept and counted together at its end, because each launch of a kernel costs
the host some microseconds. The count is read once the GPU has reached it.
"""

from __future__ import annotations

import os
from collections import deque
from typing import Any

from . import records, torch_internals

# The masks are counted early if there are this many, or if they have this many positions.
_MAX_TENSORS, _MAX_POSITIONS = 512, 1 << 21
# Nsight Compute would capture the kernels that count, in place of the job's.
_IS_UNDER_NCU = "NV_COMPUTE_PROFILER_PERFWORKS_DIR" in os.environ


class PaddingCounter:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # The tensors that can be counted together, by their model, value, type and device.
        self._held: dict[tuple[Any, ...], list[Any]] = {}
        self._addresses: set[int] = set()
        self._positions = 0
        # The job fills the same memory again, so its tensors must be copied.
        self._copies = False
        # The counts that the GPU may not have reached yet, each with its event and its record.
        self._pending: deque[tuple[Any, Any, dict[str, Any]]] = deque()

    def add(self, model: str, tensor: Any, value: int | None, ends_text: bool) -> None:
        """The last three are the fields of a models.Padding."""
        is_readable = tensor.is_cpu or (tensor.is_cuda and not _IS_UNDER_NCU)
        if type(tensor) is not self._torch.Tensor or not is_readable or self._would_show():
            return
        address = tensor.data_ptr()
        self._copies = self._copies or address in self._addresses
        self._addresses.add(address)
        if self._copies:
            tensor = tensor.clone()
        key = (model, value, ends_text, tensor.dtype, tensor.device)
        held = self._held.setdefault(key, [])
        held.append(tensor)
        self._positions += tensor.numel()
        if len(held) >= _MAX_TENSORS or self._positions >= _MAX_POSITIONS:
            self.count(records.now())

    def _would_show(self) -> bool:
        """Return whether the job's own tracer or profiler would record what is computed now."""
        return torch_internals.is_tracing(self._torch) or torch_internals.is_profiling(self._torch)

    def count(self, time: float) -> None:
        """Start to count what has been added up to this time, and record the finished counts."""
        held, self._held, self._addresses, self._positions = self._held, {}, set(), 0
        for (model, value, ends_text, _, device), tensors in (
            held.items() if held and not self._would_show() else ()
        ):
            flat = torch_internals.flattened(self._torch, tensors)
            if value is None:
                repeats = flat[1:] == flat[:-1]
                is_padding = repeats[2:] & repeats[1:-1] & repeats[:-2]
            else:
                is_padding = flat == value
            positions, event = is_padding.numel(), None
            count = (is_padding[1:] & is_padding[:-1] if ends_text else is_padding).sum()
            if device.type == "cuda":
                count, event = count.to("cpu", non_blocking=True), self._torch.cuda.Event()
                event.record(self._torch.cuda.current_stream(device))
            fields = {"model": model, "time": time, "positions": positions}
            self._pending.append((event, count, fields | {"is_declared": value is not None}))
        self.write_finished()

    def write_finished(self) -> None:
        while self._pending and (self._pending[0][0] is None or self._pending[0][0].query()):
            _, count, fields = self._pending.popleft()
            records.write("padding", padding=int(count), **fields)
