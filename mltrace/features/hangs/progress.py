"""Follow one node's progress: steps and batches if the observer sees any, or else output."""

import math
from collections.abc import Callable

import psutil

from mltrace.formats.observer import ObserverPart, Process
from mltrace.runner.live_job import LiveJob

# A pause is a stall once it is this many times as long as any earlier one, and at least this long.
_STALL_FACTOR, _SHORTEST_STALL_S = 3.0, 2.0


class Progress:
    def __init__(self, live: LiveJob, job_clock: Callable[[], float]) -> None:
        """`job_clock` gives the seconds for which the job has run, without its suspensions."""
        self._live, self._clock = live, job_clock
        self._logs = (live.records.log, live.records.client_log)
        self.processes: list[Process] = []
        # Whether progress means steps and batches at present.
        self.is_observed = False
        # The longest pause that the job has come back from. Start-up is not one.
        self.longest_pause_s = 0.0
        self._count = (False, 0)
        self._steps = 0
        self._progress_time = self._step_time = 0.0

    def update(self) -> bool:
        """Look at the job again, and return whether it has made progress."""
        now = self._clock()
        self.processes = self._live.read_processes()
        # A script may go on to other work after the process that trained has ended.
        is_observed = any(
            process.progress
            and ObserverPart.STEPS not in process.faults
            and psutil.pid_exists(process.pid)
            for process in self.processes
        )
        steps = sum(process.steps for process in self.processes)
        if is_observed:
            count = (True, sum(process.progress for process in self.processes))
        else:
            # After a loop that only calls a model, the job may go on to other work.
            count = (False, steps + sum(log.stat().st_size for log in self._logs if log.exists()))
        if steps != self._steps:
            self._steps, self._step_time = steps, now
        if count == self._count:
            return False
        if is_observed != self.is_observed:
            self.longest_pause_s = 0.0
        elif self._progress_time:
            self.longest_pause_s = max(self.longest_pause_s, now - self._progress_time)
        self.is_observed, self._count, self._progress_time = is_observed, count, now
        return True

    def restart_pause(self) -> None:
        """Leave the time so far out of the current pause."""
        self._progress_time = self._clock()

    @property
    def idle_s(self) -> float:
        return self._clock() - self._progress_time

    @property
    def since_step_s(self) -> float:
        return self._clock() - self._step_time

    @property
    def awaits_first_step(self) -> bool:
        """Return whether the job's loop is yet to begin. An evaluation may come before it."""
        if any(process.steps and not process.identity.is_chosen for process in self.processes):
            return False
        has_begun = self.is_observed or self._steps
        return not has_begun or any(process.awaits_training for process in self.processes)

    @property
    def is_stalled(self) -> bool:
        """Return whether the current pause is unusually long, even if it is far below stall_s."""
        return self.idle_s >= max(_SHORTEST_STALL_S, _STALL_FACTOR * self.longest_pause_s)

    @property
    def collective_timeout_s(self) -> float:
        return min((process.collective_timeout_s for process in self.processes), default=math.inf)
