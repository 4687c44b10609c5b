"""Open a window of a few steps for a profiler: for torch.profiler, or for ncu's capture.

One window may be planned from the start. mltrace can request more while the job runs.
"""

from __future__ import annotations

import json
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import get_ident
from typing import Any

from . import records, torch_internals
from .period import Period, choose_teardown
from .sync_lines import SyncLines
from .trace import Trace

# The fields of traces.profiler.Window, and the folder for traces. It is empty if none is asked for.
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
    """Gives the process's one profiler to the job, the planned window and the requests in turn."""

    def __init__(self, torch: Any) -> None:
        # Until this is set, the loop need not call `step_ended`.
        self.is_armed = bool(SETTINGS)
        self._torch = torch
        self._step = self._first_step = 0
        self._profiler: Trace | _Capture | None = None
        self._period: Period | None = None
        self._lines: SyncLines | None = None
        # The requests for steps, the names of all requests so far, and that of the current one.
        self._requests: deque[dict[str, Any]] = deque()
        self._names: set[str] = set()
        self._name = ""
        # The thread that is opening the window.
        self._opener = 0
        self._jobs_profiler: Callable[[], Any] = lambda: None
        self._job_profiles = self._was_profiling = False
        # Whether the steps are a training's, and the trace of the planned window if it has one.
        self._is_training, self._path = True, ""
        self._schedule = self._run(bool(SETTINGS))
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        """Keep a DataLoader's worker, say, from recording into its copy of a trace for ever."""
        if isinstance(self._profiler, Trace):
            self._profiler.modules.close()
        if self._profiler or self._is_period_open():
            torch_internals.hide_thread_from_profiler(self._torch)

    def start_again(self, is_training: bool, awaits_training: bool) -> None:
        """Plan the window anew, because the loop has found what its steps are, or other ones.

        ncu cannot take a capture back, so it gets no steps that a training may yet follow.
        """
        if not self._is_period_open():
            self.close()
        with suppress(OSError):
            os.remove(self._path)
        self._is_training, self._path, self._name = is_training, "", ""
        is_planned = bool(SETTINGS) and not (SETTINGS["for_ncu"] and awaits_training)
        self._schedule = self._run(is_planned)

    def step_ended(self, step: int) -> bool:
        """Move the window on, and return whether a profiler disturbs the next step."""
        self._step = step
        is_disturbed = next(self._schedule, False)
        if not (self._job_profiles and SETTINGS):
            return is_disturbed
        # The job's profiler exports its trace in the step after its last.
        was_profiling = self._was_profiling
        self._was_profiling = torch_internals.is_profiling(self._torch)
        return is_disturbed or was_profiling or self._was_profiling

    def request_steps(self, request: dict[str, Any]) -> None:
        """Have the next steps traced. mltrace may repeat a request."""
        if request["name"] not in self._names:
            self._names.add(request["name"])
            self._requests.append(request)
            self.is_armed = True

    def request_period(self, request: dict[str, Any], is_capturing: Callable[[], bool]) -> str:
        """Start to profile all threads now, and return the state of the request."""
        if request["name"] in self._names:
            return "repeated"
        if self._opener or self._profiler or self._is_period_open():
            return "busy"
        self._names.add(request["name"])
        if torch_internals.is_unfinished(self._jobs_profiler()):
            records.write("window", request=request["name"], state="own_profiler")
            return "own_profiler"
        self._period = Period(self._torch, request, is_capturing)
        self._period.begin()
        return self._period.state

    def end_period(self) -> str:
        """Wait until the latest period has its trace, and return its state, or "" without one."""
        if self._period:
            self._period.end()
        return self._period.state if self._period else ""

    def _is_period_open(self) -> bool:
        return bool(self._period and not self._period.has_ended.is_set())

    def give_way(self, profiler: Any) -> bool:
        """Make room for a profiler that is about to start. Return whether its step is left out."""
        is_periods = self._period and self._period.thread == get_ident() and self._is_period_open()
        if is_periods or self._opener == get_ident():
            return False
        self._jobs_profiler = weakref.ref(profiler)
        self._job_profiles = self._was_profiling = True
        self.close()
        return bool(SETTINGS)

    def close(self) -> None:
        """Close the window if it is open, with the steps that it has so far."""
        self.end_period()
        profiler, self._profiler = self._profiler, None
        if profiler:
            # A trace without a whole step is dropped, so that a later process can be traced.
            has_step = self._step >= self._first_step
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                profiler.stop(keep=has_step)
            untraced = "own_profiler" if self._job_profiles else "waiting"
            self._record(state="closed" if has_step else untraced, last_step=self._step)
        lines, self._lines = self._lines, None
        if lines:
            self._record(sync_lines=lines.close())

    def _record(self, **fields: object) -> None:
        records.write("window", **({"request": self._name} if self._name else {}), **fields)

    def _run(self, is_planned: bool) -> Iterator[bool]:
        """Yield at the end of each step whether the next one is disturbed."""
        planned = self._planned() if is_planned else iter(())
        while True:
            is_disturbed = next(planned, False)
            while self._requests and not is_disturbed:
                yield from self._requested(self._requests.popleft())
                self._name = ""
            yield is_disturbed

    def _planned(self) -> Iterator[bool]:
        rank, _ = records.rank_and_world_size()
        path = os.path.join(SETTINGS["folder"], f"rank{rank}.json")
        # An earlier process of this rank may have been traced already. If it did not train, it has
        # left a mark, and a training's trace takes the place of its own.
        mark = f"{path}.untrained"
        is_traced = os.path.exists(path) and not (self._is_training and os.path.exists(mark))
        if (SETTINGS["ranks"] and rank not in SETTINGS["ranks"]) or is_traced:
            return
        if self._is_training:
            with suppress(FileNotFoundError):
                os.remove(mark)
        else:
            os.makedirs(SETTINGS["folder"], exist_ok=True)
            open(mark, "w").close()
        self._path = path
        self._record(state="waiting")
        yield from self._wait_for_start()
        if self._job_profiles or torch_internals.is_profiling(self._torch):
            self._job_profiles = True
            self._record(state="own_profiler")
        else:
            yield from self._profile(SETTINGS, path)

    def _requested(self, request: dict[str, Any]) -> Iterator[bool]:
        # The command takes its request back when it gives up.
        if not os.path.exists(os.path.join(request["folder"], f"{request['name']}.request")):
            return
        self._name = request["name"]
        name = f"{self._name}.rank{records.rank_and_world_size()[0]}.{os.getpid()}.json"
        is_prepared = torch_internals.is_unfinished(self._jobs_profiler())
        if is_prepared or torch_internals.is_profiling(self._torch):
            self._record(state="own_profiler")
        else:
            yield from self._profile(request, os.path.join(request["folder"], name))

    def _profile(self, settings: dict[str, Any], path: str) -> Iterator[bool]:
        while self._is_period_open():
            yield True
        self._open(settings, path)
        for _ in range(settings["steps"]):
            if self._profiler:
                self._profiler.begin_step(self._step + 1)
            yield True
            if isinstance(self._profiler, Trace) and self._profiler.is_full:
                break
        self.close()
        if self._torch.cuda.is_initialized() and not settings["for_ncu"]:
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

    def _open(self, settings: dict[str, Any], path: str) -> None:
        torch, self._opener = self._torch, get_ident()
        if torch.cuda.is_initialized():
            # The window must not hold the kernels of earlier steps.
            torch.cuda.synchronize()
            choose_teardown(torch)
        os.makedirs(settings["folder"], exist_ok=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for_ncu, shapes = settings["for_ncu"], settings["shapes"]
            self._profiler = _Capture(torch) if for_ncu else Trace(torch, path, shapes)
        self._opener = 0
        self._first_step = self._step + 1
        self._record(state="open", first_step=self._first_step, file=os.path.basename(path))
