"""Derive series while the job runs. Finalizing goes on from wherever this has got to."""

from collections.abc import Callable, Iterator

from mltrace.analysis.series import StepSeries, in_batches, time_series
from mltrace.formats.logs.job_log import TrainLog
from mltrace.record.arrivals import TimedLog
from mltrace.record.journal import History, Points, Started
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.runner.recorder import Recorder

# A job that prints faster than this is caught up with afterwards, not at the job's expense.
_LOG_BYTES_AT_ONCE = 1 << 20


class LiveSeries:
    def __init__(
        self, run: RunDir, started: Started, redactor: Redactor, recorder: Recorder
    ) -> None:
        history = History(started)
        self._recorder = recorder
        # The latest step that has a loss, and that loss.
        self.loss: tuple[int, float] | None = None
        self._pieces = TimedLog(run.log, run.arrivals)
        self._log = TrainLog(run.header.hints, redactor.text)
        self._steps = StepSeries(history, started.time)
        self._sources: list[Callable[[], Iterator[Points]]] = [
            self._from_log,
            *(series.advance for series in time_series(run, history)),
        ]

    def advance(self) -> None:
        for source in list(self._sources):
            try:
                for event in source():
                    self._recorder.write(event)
                    for point in (p for p in event.points if p.key == "train/loss"):
                        self.loss = point.step, point.value
            except Exception as error:
                # Going on would leave a gap, which finalizing could not see.
                self._sources.remove(source)
                self._recorder.fault("deriving live series", error)

    def _from_log(self) -> Iterator[Points]:
        pieces = self._pieces.read(_LOG_BYTES_AT_ONCE)
        observations = (seen for data, time in pieces for seen in self._log.feed(data, time))
        return in_batches(self._steps.points(observations))
