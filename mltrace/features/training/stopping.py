"""Find the moment at which a job that has run far enough can be stopped without harm.

That is never during a save, nor before the save that follows the job's last step. So the job must
first show that it goes on training: a job that takes no further step is left to end by itself.
Where the observer sees the steps, it holds each process in one. See inside/stop.py.
"""

import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

import psutil

from mltrace.features.training.open_files import LOG_AFTER_S, Saves, sizes_being_written
from mltrace.formats.observer import LATEST_SPANS, ObserverPart, Process
from mltrace.process import tree
from mltrace.process.supervised import Supervised
from mltrace.record import clock
from mltrace.record.files import write_text
from mltrace.record.peers import peers
from mltrace.record.rundir import RunDir

# How long the processes that are held wait for one that is not. It may be waiting for them.
_OTHERS_S = 5.0
# A job that goes on saving for this long after its signal is ignoring it.
_LONGEST_SAVE_S = 600.0
# A job that has saved after this many of its logged steps may do so after every one.
_SAVES_AT_EVERY_STEP = 3
# A job that is not held is suspended for this long, so that its signal finds it where it was.
_SUSPENDED_S = 0.5


def _last_step(trainers: Sequence[Process]) -> int:
    """Return a step that no rank will have passed before it has read the request.

    The records are up to a span behind, and a process reads the request at the end of a span.
    """
    if len(trainers) == 1 and trainers[0].identity.world_size == 1:
        return 0
    spans = (pairwise(process.spans[-LATEST_SPANS:]) for process in trainers)
    longest = max((b.step - a.step for pairs in spans for a, b in pairs), default=1)
    return max((process.steps for process in trainers), default=0) + 2 * longest


def _trainers(processes: Sequence[Process]) -> list[Process]:
    """Return the processes that the observer can still hold."""
    counting = (p for p in processes if p.steps and ObserverPart.STEPS not in p.faults)
    return [process for process in counting if psutil.pid_exists(process.pid)]


class SafeStop:
    def __init__(self, run: RunDir, job: Supervised, read_steps: Callable[[], int]) -> None:
        """`read_steps` returns how many steps the log shows now."""
        self._read_steps = read_steps
        self.held_since: float | None = None
        self._run, self._job = run, job
        self._keeper = psutil.Process(job.keeper_pid)
        self._other_nodes = [other for _, other in peers(run)]
        self._saves = Saves()
        self._signalled_at = 0.0
        self._decided_at, self._decided_time = read_steps(), clock.now()
        # The job's count of changes to files, and the logged step and the time of the last one.
        self._changes, self._busy_step, self._quiet_since = 0, 0, 0.0
        # When a save was first seen after each logged step.
        self._saved_at: dict[int, float] = {}

    def request(self, processes: Sequence[Process]) -> None:
        """Ask the observer to hold the job, at the same step on all nodes."""
        step = _last_step(_trainers(processes))
        for node in (self._run, *self._other_nodes):
            if node.observer.is_dir() and not node.stop_request.exists():
                write_text(node.stop_request, str(step))

    def is_due(self, processes: Sequence[Process], logged_steps: int) -> bool:
        """Return whether to signal the job now. Call this until the job has ended."""
        if self._job.is_stopping:
            # The job may answer the signal with a save, which SIGKILL must not cut short.
            self._signalled_at = self._signalled_at or clock.now()
            if self._is_saving(-1) and clock.now() - self._signalled_at < _LONGEST_SAVE_S:
                self._job.extend_grace()
            return False
        trainers = _trainers(processes) if self._run.stop_request.exists() else []
        if any(node.stop_signalled.exists() for node in self._other_nodes):
            is_due = not self._is_saving(None)
        elif any(process.is_held for process in trainers):
            is_due = self._all_are_held(trainers)
        elif any(process.is_countable for process in trainers):
            is_due = False
        else:
            is_due = self._is_between_saves(logged_steps)
        if is_due:
            with suppress(OSError):
                self._run.stop_signalled.touch()
        return is_due

    def _is_saving(self, steps: int | None) -> bool:
        try:
            sizes = sizes_being_written(self._keeper, self._run.observer)
        except psutil.Error:
            return False
        return self._saves.in_progress(sizes, clock.now(), steps)

    def _all_are_held(self, trainers: Sequence[Process]) -> bool:
        self.held_since = self.held_since or clock.now()
        has_waited = clock.now() - self.held_since >= _OTHERS_S
        return not self._is_saving(None) and (has_waited or all(p.is_held for p in trainers))

    def _changes_files(self, logged_steps: int) -> bool:
        """Return whether the job is saving, or has changed a file since the last look."""
        counter, before = self._run.file_changes, self._changes
        self._changes = counter.stat().st_size if counter.exists() else 0
        if not self._is_saving(logged_steps) and self._changes == before:
            return False
        # The job may have logged a step and begun its save since the log was read. That step must
        # not pass for the end of the save.
        logged_steps = self._read_steps()
        self._busy_step, self._quiet_since = logged_steps, clock.now()
        # At first, a log cannot be told from a save.
        if self._changes != before or self._quiet_since > self._decided_time + 2 * LOG_AFTER_S:
            self._saved_at.setdefault(logged_steps, clock.now())
        return True

    def _is_between_saves(self, logged_steps: int) -> bool:
        """Go by the log and by the job's use of files."""
        if self._changes_files(logged_steps) or logged_steps <= self._decided_at:
            return False
        if logged_steps == self._busy_step:
            # A save may have more to write. Only if the job saves after every logged step, take
            # a pause for its end: first one of half the time between two saves, then shorter ones.
            times = list(self._saved_at.values())
            if len(times) < _SAVES_AT_EVERY_STEP:
                return False
            longest_s = max(later - earlier for earlier, later in pairwise(times))
            pause_s = longest_s / max(len(times) / _SAVES_AT_EVERY_STEP, 2)
            if clock.now() - self._quiet_since < pause_s:
                return False
        # No save may begin between the last look and the signal.
        suspended = tree.suspend_descendants(self._keeper)[::-1]
        is_due = not self._changes_files(logged_steps)
        delay_s = _SUSPENDED_S if is_due else 0
        threading.Timer(delay_s, tree.send_signal, (suspended, signal.SIGCONT)).start()
        return is_due
