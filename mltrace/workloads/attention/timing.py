"""Time a kernel, and measure the device's ceilings in the same way."""

import statistics
import time
from collections.abc import Callable

import torch

# Several times any L2 cache.
_FLUSH_BYTES = 256 << 20
_WARM_UPS = 5
# Few enough for the driver's queue to hold.
_AT_ONCE = 25
_FIRST_HEAD_START, _LAST_HEAD_START = 1 << 21, 1 << 28


class Timer:
    def __init__(self, device: str, cold: bool, repeats: int) -> None:
        self._device = device
        self._repeats = repeats
        self._flush = torch.empty(_FLUSH_BYTES // 4 * cold, dtype=torch.int32, device=device)
        self._head_start = _FIRST_HEAD_START

    def times_ms(self, kernel: Callable[[], object], repeats: int | None = None) -> list[float]:
        for _ in range(_WARM_UPS):
            kernel()
        measure = self._on_gpu if self._device == "cuda" else self._on_cpu
        times: list[float] = []
        while left := (repeats or self._repeats) - len(times):
            times += measure(kernel, min(left, _AT_ONCE))
        return times

    def _on_cpu(self, kernel: Callable[[], object], count: int) -> list[float]:
        times = []
        for _ in range(count):
            self._flush.zero_()
            start = time.perf_counter()
            kernel()
            times.append(1000 * (time.perf_counter() - start))
        return times

    def _on_gpu(self, kernel: Callable[[], object], count: int) -> list[float]:
        """The GPU spins until all calls are queued; else a short kernel would time Python."""
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        cycles, released = self._head_start, torch.cuda.Event()
        while True:
            torch.cuda._sleep(cycles)
            released.record()
            for start, end in events:
                self._flush.zero_()
                start.record()
                kernel()
                end.record()
            queued_in_time = not released.query()
            torch.cuda.synchronize()
            # No head start is enough where launches block, as they do under a profiler.
            if queued_in_time or cycles >= _LAST_HEAD_START:
                return [start.elapsed_time(end) for start, end in events]
            self._head_start = min(2 * cycles, 8 * _FIRST_HEAD_START)
            cycles *= 2


def ceilings(device: str, dtype: torch.dtype) -> dict[str, float]:
    """From a large copy, counting bytes read and written, and a large matrix product."""
    size, side = (1 << 30, 8192) if device == "cuda" else (1 << 26, 512)
    timer = Timer(device, cold=False, repeats=10)
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    # Other programs can take a CPU away in most of the repeats, so only its best time will do.
    typical = statistics.median if device == "cuda" else min
    copy_ms = typical(timer.times_ms(lambda: target.copy_(source)))
    product_ms = typical(timer.times_ms(lambda: torch.mm(left, right, out=product)))
    return {"gb_per_s": 2 * size / copy_ms / 1e6, "tflop_per_s": 2 * side**3 / product_ms / 1e9}
