"""Put the observer into a job, and follow the job's steps while it runs."""

import os
from collections import deque
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.training import ranks
from mltrace.analysis.training.phases import Phases
from mltrace.analysis.training.progress import Training
from mltrace.formats.observer import ProcessReader
from mltrace.process.command import Command
from mltrace.record import clock
from mltrace.record.arrivals import TimedLog
from mltrace.record.journal import Phase, StopReason
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report.progress import ProgressLine
from mltrace.runner.recorder import Recorder
from mltrace.runner.watchers import Watcher

_SITE = Path(__file__).parents[1] / "inside" / "site"
_LOG_BYTES_AT_ONCE = 1 << 20
# until=steady stops a job whose step time is known to this share, from this much steady training.
_STEADY_UNCERTAINTY = 0.01
_STEADY_S = 3.0
# Timing a long job again and again may take at most this share of a core.
_CHECK_SHARE = 0.02


def with_observer(command: Command, run: RunDir) -> Command:
    """Return the command with the variables that load the observer into its Python processes."""
    run.observer.mkdir(exist_ok=True)
    paths = [str(_SITE), command.environment(os.environ).get("PYTHONPATH")]
    last_step = run.header.hints.until_step
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "MLTRACE_OBSERVER_DIR": str(run.observer),
        "MLTRACE_OBSERVER_STEPS": str(last_step) if last_step else None,
    }
    return replace(command, env={**command.env, **variables})


class LiveSteps(Watcher):
    """Shows the observer's count of steps in the job's line on the terminal."""

    def __init__(self, run: RunDir, row: ProgressLine) -> None:
        self._reader = ProcessReader(run.observer)
        self._row = row

    def check(self) -> None:
        self._row.observed_steps = max((p.steps for p in self._reader.read()), default=0)


class Until(Watcher):
    """Stops the job after a number of steps, or else once its step time is known."""

    def __init__(self, run: RunDir, started: float, redactor: Redactor, recorder: Recorder) -> None:
        self._last_step = run.header.hints.until_step
        self._started = started
        self._recorder = recorder
        self._reader = ProcessReader(run.observer)
        self._log = TimedLog(run.log, run.arrivals)
        self._training = Training(run.header.hints, redactor)
        self._due = 0.0

    def check(self) -> tuple[StopReason, str] | None:
        began = clock.now()
        if began < self._due:
            return None
        deque(self._training.read_on(self._log.read(_LOG_BYTES_AT_ONCE)), maxlen=0)
        is_done = self._has_enough_steps(self._last_step) if self._last_step else self._is_steady()
        if not is_done:
            self._due = began + (clock.now() - began) / _CHECK_SHARE
            return None
        self._due = float("inf")
        self._recorder.write(Phase(Phase.STOPPING, clock.now()))
        return StopReason.UNTIL, f"stopped at until={self._last_step or 'steady'}"

    def _has_enough_steps(self, wanted: int) -> bool:
        counts = [process.steps for process in self._reader.read() if process.is_countable]
        # The slowest rank must get there too. A log may count the batches of an accumulation.
        return (min(counts) if counts else self._training.steps_taken()) >= wanted

    def _is_steady(self) -> bool:
        observed = ranks.combine(self._reader.read(), self._started)
        phases: Phases = observed.phases
        if not (observed.steps or phases.steady):
            phases = self._training.speed(self._started).phases
        is_long_enough = phases.metrics.get("steady_s", 0) >= _STEADY_S
        return is_long_enough and phases.uncertainty <= _STEADY_UNCERTAINTY
