"""The input of every collector: one run's files, and what has been derived from them so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from mltrace.analysis.outcome import initial_result
from mltrace.analysis.training.intervals import Interval
from mltrace.analysis.training.progress import Training
from mltrace.record import tag_names
from mltrace.record.journal import History, Started
from mltrace.record.model import Header
from mltrace.record.rundir import Artifacts, RunDir
from mltrace.record.secrets.redact import Redactor


def profiler_of(header: Header) -> str | None:
    """Return the name of the run's profiler. Old and imported runs have only ncu's hints."""
    return "ncu" if header.hints.capture else header.tags.get(tag_names.PROFILER)


def distorting_profiler_of(header: Header) -> str | None:
    """Return the name of the run's profiler if it distorts timings."""
    return "ncu" if header.hints.capture else header.tags.get(tag_names.TIMED_UNDER)


@dataclass
class Evidence:
    """What a collector may read. It returns its figures as a Part, and leaves `result` alone."""

    run: RunDir
    history: History
    # It has read the whole log already.
    training: Training
    # Everything that is written to `artifacts` must pass through this.
    redactor: Redactor
    # Where collectors write their files: the run's artifacts, or its preview while it runs.
    artifacts: Artifacts
    # The collector that times the job sets this, so that later ones know the steady phase.
    steady: Sequence[Interval] = ()

    def __post_init__(self) -> None:
        # The outcome, with the parts of all earlier collectors added; and their curves.
        self.result = initial_result(self.run, self.history, self.training)
        self.curves: list[tuple[str, int, float]] = []

    @property
    def started(self) -> Started:
        """Return the job's start. A collector of Stage.FINAL must first check that there is one."""
        assert self.history.started is not None
        return self.history.started
