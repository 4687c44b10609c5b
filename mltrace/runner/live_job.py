"""The running job, as its watchers see it. They share one reader of each kind of evidence."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from mltrace.analysis.series import StepSeries
from mltrace.formats.observer import Process
from mltrace.formats.observer_files import ProcessReader
from mltrace.process.supervised import Supervised
from mltrace.record.arrivals import TimedLog
from mltrace.record.journal import History, MetricPoint
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.runner.plan import Plan
from mltrace.runner.recorder import Recorder

if TYPE_CHECKING:
    from mltrace.analysis.training import Training

# If a job prints more than this between two reads, finalizing catches up with it. Reading it all
# now would take CPU time from the job.
_LOG_BYTES_AT_ONCE = 1 << 20


@dataclass
class LiveJob:
    plan: Plan
    run: RunDir
    job: Supervised
    redactor: Redactor
    recorder: Recorder
    # The directory with the job's log and the observer's files. It is `run` for the main command.
    records: RunDir
    # Whether mltrace itself keeps the job waiting. That is no stall.
    is_held: bool = False
    # The log's ticks and the observer's older spans grow with the job, and so are dropped. A
    # watcher that needs them sets these when it is made.
    keeps_ticks: bool = False
    keeps_spans: bool = False

    def __post_init__(self) -> None:
        # The points of the log's series that have been read, and are not in the journal yet.
        self.points: list[MetricPoint] = []
        self._series = StepSeries(History(), self.job.started)
        self._log = TimedLog(self.records.log, self.records.arrivals)
        self._reader = ProcessReader(self.records.observer)

    @cached_property
    def training(self) -> "Training":
        """Return what the log has shown up to the last `read_log`."""
        # The log's readers are slow to import, and the job's start does not wait for them.
        from mltrace.analysis.training import Training

        return Training(self.run.header.hints, self.redactor)

    def read_log(self) -> None:
        for data, time in self._log.read(_LOG_BYTES_AT_ONCE):
            observations = self.training.log.feed(data, time)
            if self.keeps_ticks:
                observations = map(self.training.record, observations)
            self.points += self._series.points(observations)

    def read_processes(self) -> list[Process]:
        return self._reader.read(only_latest=not self.keeps_spans)
