"""Profile all threads of a process for a period of time. This is for a job without steps.

No hook tells when a server works, or in which thread. So the profiler gets a thread of its own.
"""

from __future__ import annotations

import _thread
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import records, torch_internals
from .hooks import part

_POLL_S = 0.05
# The trace is kept in memory until it ends. It ends early if the process grows by this much.
_MAX_GROWTH_BYTES = 256 << 20


class Graphs:
    """What a profiler must know of the process's CUDA graphs."""

    # Waiting for the GPU in any thread would spoil a capture. None begins while this is held.
    lock = threading.Lock()
    exist = False


def choose_teardown(torch: Any) -> None:
    """Have CUPTI detach after a trace. Otherwise it slows a host-bound job by 20% until it ends.

    Before CUDA 12.6, attaching again can crash a process that has CUDA graphs.
    """
    version = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
    os.environ.setdefault("TEARDOWN_CUPTI", "0" if Graphs.exist and version < (12, 6) else "1")


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def _has_events(path: str, category: bytes) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return bool(re.search(rb'"cat": ?"%s"' % category, content))


class Period:
    """Runs torch.profiler, or opens ncu's capture, until `end` or the request's seconds."""

    def __init__(self, torch: Any, request: Any, is_capturing: Callable[[], bool]) -> None:
        # "open", and then "closed", "full" if it ended early, or "idle" if it saw no work.
        self.state = "failed"
        self.thread = 0
        self.has_ended = threading.Event()
        self._torch, self._request, self._is_capturing = torch, request, is_capturing
        self._has_begun, self._should_end = threading.Event(), threading.Event()

    def begin(self) -> None:
        _thread.start_new_thread(self._run, ())
        self._has_begun.wait()

    def end(self) -> None:
        self._should_end.set()
        # A capture that was never ended must not keep the job from exiting.
        while not self.has_ended.wait(_POLL_S) and not self._is_capturing():
            pass

    def _run(self) -> None:
        self.thread = threading.get_ident()
        part("profiler").run(self._capture if self._request["for_ncu"] else self._trace)
        self._has_begun.set()
        self.has_ended.set()

    @contextmanager
    def _between_captures(self) -> Iterator[None]:
        """Wait until no graph is captured, and choose the job's GPU for this thread."""
        while True:
            with Graphs.lock:
                if not self._is_capturing():
                    # The observer hears of a capture's end a moment before CUDA does.
                    time.sleep(_POLL_S)
                    for device in torch_internals.used_gpus(self._torch)[:1]:
                        self._torch.cuda.set_device(device)
                    yield
                    return
            time.sleep(_POLL_S)

    def _enter(self, state: str, **fields: str) -> None:
        self.state = state
        records.write("window", request=self._request["name"], state=state, **fields)
        self._has_begun.set()

    def _capture(self) -> None:
        cuda = self._torch.cuda
        with self._between_captures():
            cuda.synchronize()
            cuda.profiler.start()
        self._enter("open")
        self._should_end.wait()
        with self._between_captures():
            cuda.synchronize()
            cuda.profiler.stop()
        self._enter("closed")

    def _trace(self) -> None:
        torch, request = self._torch, self._request
        on_gpu = torch.cuda.is_initialized()
        activities = [torch.profiler.ProfilerActivity.CPU]
        if on_gpu:
            activities.append(torch.profiler.ProfilerActivity.CUDA)
            choose_teardown(torch)
        # Without a limit of time, this is the trace at the end of a server's run.
        is_last = not request["seconds"]
        with self._between_captures():
            profiler = torch_internals.profile_all_threads(
                torch, is_last, activities=activities, record_shapes=request["shapes"]
            )
        try:
            self._enter("open")
            is_full = self._wait(request["seconds"] or float("inf"))
            torch_internals.stop_recording_operators(torch)
        finally:
            with self._between_captures():
                profiler.stop_trace()
        name = f"{request['name']}.rank{records.rank_and_world_size()[0]}.{os.getpid()}.json"
        path = os.path.join(request["folder"], name)
        os.makedirs(request["folder"], exist_ok=True)
        profiler.export_chrome_trace(f"{path}.partial")
        if _has_events(f"{path}.partial", b"kernel" if on_gpu else b"cpu_op"):
            os.replace(f"{path}.partial", path)
            self._enter("full" if is_full else "closed", file=name)
        else:
            os.unlink(f"{path}.partial")
            self._enter("idle")

    def _wait(self, seconds: float) -> bool:
        """Wait for the period's end, and return whether the trace's size ended it."""
        deadline, limit = records.now() + seconds, _resident_bytes() + _MAX_GROWTH_BYTES
        while records.now() < deadline and not self._should_end.wait(_POLL_S):
            if _resident_bytes() > limit:
                return True
        return False
