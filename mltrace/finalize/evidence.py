"""The input of every collector: one run's files, and what has been derived from them so far."""

import math
from collections.abc import Callable

from mltrace.analysis.outcome import initial_result
from mltrace.analysis.part import Interval
from mltrace.analysis.training import Training
from mltrace.formats.observer_files import ProcessReader
from mltrace.record.artifacts import Artifacts
from mltrace.record.journal import History, MetricPoint, Started
from mltrace.record.model import Header
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor


def uses_running_server(header: Header) -> bool:
    """Return whether the run has a `server.url`. Its job is then the client, and not the server."""
    return header.params.get("server.url", "null") != "null"


class Evidence:
    """What a collector may read. It returns its figures as a Part, and leaves `result` alone.

    The steps in `training` and `processes` end at `measured_until`: a job's stop is not measured.
    """

    def __init__(
        self,
        run: RunDir,
        history: History,
        redactor: Redactor,
        artifacts: Artifacts,
        read_log: Callable[[Training], object],
        own_log: Training | None = None,
    ) -> None:
        """`read_log` must have the Training that it is given read the job's log.

        On several nodes that may be another node's log. Then `own_log` decides the outcome.
        """
        self.run, self.history = run, history
        # Where collectors write their files: the run's artifacts, or its preview while it runs.
        # Everything that is written there must pass through the redactor.
        self.artifacts, self.redactor = artifacts, redactor
        self.measured_until = history.measured_until
        self.training = Training(run.header.hints, redactor, self.measured_until)
        read_log(self.training)
        self.processes = ProcessReader(run.observer).read()
        if math.isfinite(self.measured_until):
            # The stop is decided a moment after the N steps of until=N.
            until = run.header.params.get("until", "")
            last_step = int(until) if until.isdecimal() else math.inf
            self.processes = [p.cut(self.measured_until, last_step) for p in self.processes]
        # The outcome, the points and the steady phase, with the parts of all earlier collectors.
        self.result = initial_result(run, history, own_log or self.training)
        self.points: list[MetricPoint] = []
        self.steady: list[Interval] = []

    @property
    def started(self) -> Started:
        """Return the job's start. A collector of Stage.FINAL must first check that there is one."""
        assert self.history.started is not None
        return self.history.started
