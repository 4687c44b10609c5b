"""Record a trace of some steps with torch.profiler."""

from __future__ import annotations

import os
from typing import Any

from .hooks import part
from .module_marks import ModuleMarks

_MODULES = part("modules")
# A step with this many calls of modules, such as a long generation, takes about 100 MB of a trace.
_HUGE_STEP_CALLS = 10_000


class Trace:
    """torch.profiler, with a mark for each step and for each call of a module."""

    def __init__(self, torch: Any, path: str, shapes: bool) -> None:
        self._torch = torch
        self._path = path
        self._mark: Any = None
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=shapes)
        self.modules = ModuleMarks(torch)
        self._profiler.start()
        _MODULES.run(self.modules.start)

    @property
    def is_full(self) -> bool:
        """Return whether the last step was so large that no other should follow it."""
        return self.modules.calls >= _HUGE_STEP_CALLS

    def _end_mark(self) -> None:
        if self._mark:
            self._mark.__exit__(None, None, None)

    def begin_step(self, step: int) -> None:
        self._end_mark()
        self.modules.calls = 0
        self._mark = self._torch.profiler.record_function(f"ProfilerStep#{step}")
        self._mark.__enter__()

    def stop(self, keep: bool) -> None:
        self.modules.close()
        self._end_mark()
        self._profiler.stop()
        if keep:
            self._profiler.export_chrome_trace(f"{self._path}.partial")
            os.replace(f"{self._path}.partial", self._path)
