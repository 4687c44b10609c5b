"""What torch itself counts for a process: the allocator's peaks and the work of torch.compile."""

from __future__ import annotations

import sys
from typing import Any

from . import records


def _compile_times() -> list[float]:
    """Return the seconds of each compilation so far."""
    utils = sys.modules.get("torch._dynamo.utils")
    times: dict[str, list[float]] = getattr(utils, "compilation_time_metrics", {})
    # The second name is that of older versions of torch.
    return times.get("_compile.compile_inner") or times.get("_compile.<locals>.compile_inner", [])


class Totals:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._compilations = 0
        self._peaks: dict[str, float] = {}
        self._recorded_peaks: dict[str, float] = {}

    def check_compilations(self) -> bool:
        """Record the compiler's totals, and return whether it has run since the last check."""
        times = _compile_times()
        has_run = len(times) != self._compilations
        self._compilations = len(times)
        if not (has_run and times):
            return False
        totals = {"compile_s": sum(times)}
        utils = sys.modules["torch._dynamo.utils"]
        if hasattr(utils, "cumulative_time_spent_ns"):
            # This includes the backward pass, which is compiled when it first runs.
            totals["compile_s"] = utils.calculate_time_spent()["total_wall_time"]
        counts = getattr(sys.modules["torch._dynamo.convert_frame"], "FRAME_COMPILE_COUNTER", None)
        if counts:
            totals["recompilations"] = sum(count - 1 for count in counts.values() if count)
        records.write("totals", values=totals)
        return True

    def read_peaks(self) -> None:
        """Take note of the allocator's peaks on the fullest GPU. The job may reset them."""
        cuda = self._torch.cuda
        for device in range(cuda.device_count() if cuda.is_initialized() else 0):
            stats = cuda.memory_stats_as_nested_dict(device)
            for name in ("allocated", "reserved"):
                key = f"peak_{name}_mib"
                peak = stats[f"{name}_bytes"]["all"]["peak"] / 2**20
                if peak > self._peaks.get(key, 0):
                    self._peaks[key] = peak

    def check_memory(self) -> None:
        """Record the allocator's peaks, if they have risen."""
        self.read_peaks()
        if self._peaks != self._recorded_peaks:
            self._recorded_peaks = dict(self._peaks)
            records.write("totals", values=self._peaks)
