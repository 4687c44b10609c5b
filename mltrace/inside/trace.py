"""Record a trace of some steps with torch.profiler."""

from __future__ import annotations

import os
from typing import Any

from .hooks import part
from .module_marks import ModuleMarks

_MODULES = part("modules")


class Trace:
    """torch.profiler, with a mark for each step and for each call of a module."""

    def __init__(self, torch: Any, path: str, shapes: bool) -> None:
        self._torch = torch
        self._path = path
        self._mark: Any = None
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
            # Otherwise CUPTI stays attached, and slows a host-bound job by 20% until it ends.
            os.environ.setdefault("TEARDOWN_CUPTI", "1")
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=shapes)
        self._modules = ModuleMarks(torch)
        self._profiler.start()
        _MODULES.run(self._modules.start)

    def _end_mark(self) -> None:
        if self._mark:
            self._mark.__exit__(None, None, None)

    def begin_step(self, step: int) -> None:
        self._end_mark()
        self._mark = self._torch.profiler.record_function(f"ProfilerStep#{step}")
        self._mark.__enter__()

    def stop(self, keep: bool) -> None:
        self._modules.close()
        self._end_mark()
        self._profiler.stop()
        if keep:
            self._profiler.export_chrome_trace(f"{self._path}.partial")
            os.replace(f"{self._path}.partial", self._path)
