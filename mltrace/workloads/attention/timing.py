"""Time a kernel, and measure the device's peak bandwidth and FLOP/s with the same timer."""

import statistics
import time
from collections.abc import Callable

import torch

# Writing this much empties the L2 cache, because it is several times the size of any.
_FLUSH_BYTES = 256 << 20
_WARM_UPS = 5
# How many repeats are queued at once. They must all fit in the driver's queue.
_AT_ONCE = 25
# The shortest and the longest head start, in GPU cycles. See `Timer._on_gpu`.
_MIN_HEAD_START, _MAX_HEAD_START = 1 << 21, 1 << 28


class Timer:
    """Times kernels. If `cold` is true, the cache is flushed before each call."""

    def __init__(self, device: str, cold: bool, repeats: int) -> None:
        self._device = device
        self._repeats = repeats
        elements = _FLUSH_BYTES // 4 if cold else 0
        self._flush_buffer = torch.empty(elements, dtype=torch.int32, device=device)
        self._head_start = _MIN_HEAD_START

    def times_ms(self, kernel: Callable[[], object], repeats: int | None = None) -> list[float]:
        """Warm the kernel up, and return the time of each repeat."""
        for _ in range(_WARM_UPS):
            kernel()
        measure = self._on_gpu if self._device == "cuda" else self._on_cpu
        times: list[float] = []
        while remaining := (repeats or self._repeats) - len(times):
            times += measure(kernel, min(remaining, _AT_ONCE))
        return times

    def _on_cpu(self, kernel: Callable[[], object], count: int) -> list[float]:
        times = []
        for _ in range(count):
            self._flush_buffer.zero_()
            start = time.perf_counter()
            kernel()
            times.append(1000 * (time.perf_counter() - start))
        return times

    def _on_gpu(self, kernel: Callable[[], object], count: int) -> list[float]:
        """Time `count` calls with CUDA events.

        A short kernel ends before Python can launch the next, so the events would measure Python.
        To prevent that, the host gets a head start: the GPU spins while the host queues all the
        calls. If the spin ended too early, the measurement is repeated with a longer one.
        """
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        cycles = self._head_start
        spin_ended = torch.cuda.Event()
        while True:
            torch.cuda._sleep(cycles)
            spin_ended.record()
            for start, end in events:
                self._flush_buffer.zero_()
                start.record()
                kernel()
                end.record()
            queued_in_time = not spin_ended.query()
            torch.cuda.synchronize()
            # If launches block, as they do under a profiler, no head start is long enough.
            if queued_in_time or cycles >= _MAX_HEAD_START:
                return [start.elapsed_time(end) for start, end in events]
            # The next kernel starts with a longer head start too, but only up to a point.
            self._head_start = min(2 * cycles, 8 * _MIN_HEAD_START)
            cycles *= 2


def ceilings(device: str, dtype: torch.dtype) -> dict[str, float]:
    """Measure the device's peak rates, which are the ceilings of its roofline.

    The bandwidth is that of a large copy, counting the bytes read and the bytes written. The FLOP/s
    are those of a large matrix product.
    """
    size, side = (1 << 30, 8192) if device == "cuda" else (1 << 26, 512)
    timer = Timer(device, cold=False, repeats=10)
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    # On a CPU, other programs can disturb most of the repeats, so only the best time is reliable.
    typical = statistics.median if device == "cuda" else min
    copy_ms = typical(timer.times_ms(lambda: target.copy_(source)))
    product_ms = typical(timer.times_ms(lambda: torch.mm(left, right, out=product)))
    return {"gb_per_s": 2 * size / copy_ms / 1e6, "tflop_per_s": 2 * side**3 / product_ms / 1e9}
