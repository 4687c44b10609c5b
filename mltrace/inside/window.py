"""Open a window of a few steady steps for a profiler: for torch.profiler, or for ncu's capture."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

from . import records, torch_internals
from .sync_lines import SyncLines
from .trace import Trace

# The fields of runner.plan.Window, and the folder for traces. It is empty if none is asked for.
SETTINGS: dict[str, Any] = json.loads(os.environ.get("MLTRACE_OBSERVER_WINDOW") or "{}")
# The pace is steady after this many steps and seconds, once it has stopped getting faster.
_MIN_STEPS, _MIN_SECONDS, _SPEEDING_UP = 10, 0.25, 0.9
# After the window, the profiler shuts down and the GPU's queue fills up again.
_SETTLING_STEPS = 2


class _Capture:
    """The range in which `ncu --profile-from-start off` captures kernels."""

    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        self._cuda.profiler.start()

    def begin_step(self, step: int) -> None:
        pass

    def stop(self, keep: bool) -> None:
        self._cuda.synchronize()
        self._cuda.profiler.stop()


class Window:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._step = self._first_step = 0
        self._profiler: Trace | _Capture | None = None
        self._lines: SyncLines | None = None
        self._is_opening = self._job_profiles = self._was_profiling = False
        self._schedule = self._run()

    def step_ended(self, step: int) -> bool:
        """Move the window on, and return whether a profiler disturbs the next step."""
        self._step = step
        is_disturbed = next(self._schedule, False)
        if not self._job_profiles:
            return is_disturbed
        # The job's profiler exports its trace in the step after its last.
        was_profiling = self._was_profiling
        self._was_profiling = torch_internals.is_profiling(self._torch)
        return is_disturbed or was_profiling or self._was_profiling

    def give_way(self) -> bool:
        """Make room for a profiler that is about to start, and return whether it is the job's."""
        if self._is_opening:
            return False
        self._job_profiles = self._was_profiling = True
        self.close()
        return True

    def close(self) -> None:
        """Close the window if it is open, with the steps that it has so far."""
        profiler, self._profiler = self._profiler, None
        if profiler:
            # A trace without a whole step is dropped, so that a later process can be traced.
            has_step = self._step >= self._first_step
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                profiler.stop(keep=has_step)
            untraced = "own_profiler" if self._job_profiles else "waiting"
            records.write("window", state="closed" if has_step else untraced, last_step=self._step)
        lines, self._lines = self._lines, None
        if lines:
            records.write("window", sync_lines=lines.close())

    def _run(self) -> Iterator[bool]:
        """Yield at the end of each step whether the next one is disturbed."""
        rank, _ = records.rank_and_world_size()
        path = os.path.join(SETTINGS["folder"], f"rank{rank}.json")
        # An earlier process of this rank may have been traced already.
        if (SETTINGS["ranks"] and rank not in SETTINGS["ranks"]) or os.path.exists(path):
            return
        records.write("window", state="waiting")
        yield from self._wait_for_start()
        if self._job_profiles or torch_internals.is_profiling(self._torch):
            self._job_profiles = True
            records.write("window", state="own_profiler")
            return
        self._open(path)
        for _ in range(SETTINGS["steps"]):
            if self._profiler:
                self._profiler.begin_step(self._step + 1)
            yield True
        self.close()
        if self._torch.cuda.is_initialized() and not SETTINGS["for_ncu"]:
            self._lines = SyncLines(self._torch)
        yield True
        self.close()
        yield from [True] * _SETTLING_STEPS

    def _wait_for_start(self) -> Iterator[bool]:
        if SETTINGS["start"]:
            while self._step < SETTINGS["start"] - 1:
                yield False
            return
        # The pace is checked only at certain steps, so that several ranks choose the same one.
        began = checked = records.now()
        checked_step, last_pace = self._step, 0.0
        while True:
            while self._step < max(checked_step * 3 // 2, checked_step + 3):
                yield False
            time = records.now()
            pace = (time - checked) / (self._step - checked_step)
            is_long_enough = self._step >= _MIN_STEPS and time - began >= _MIN_SECONDS
            if is_long_enough and pace >= _SPEEDING_UP * last_pace:
                return
            checked, checked_step, last_pace = time, self._step, pace

    def _open(self, path: str) -> None:
        torch = self._torch
        if torch.cuda.is_initialized():
            # The window must not hold the kernels of earlier steps.
            torch.cuda.synchronize()
        os.makedirs(SETTINGS["folder"], exist_ok=True)
        self._is_opening = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for_ncu, shapes = SETTINGS["for_ncu"], SETTINGS["shapes"]
            self._profiler = _Capture(torch) if for_ncu else Trace(torch, path, shapes)
        self._is_opening = False
        self._first_step, name = self._step + 1, os.path.basename(path)
        records.write("window", state="open", first_step=self._first_step, file=name)
