"""A running job's log, telemetry and summary so far, for MLflow to show until it ends."""

from collections import deque

from mltrace.analysis.summary import presentable, summarise
from mltrace.analysis.training.progress import Training
from mltrace.record import clock
from mltrace.record.arrivals import TimedLog
from mltrace.record.files import write_json, write_text
from mltrace.record.journal import read_history
from mltrace.record.rundir import RunDir

_LOG_TAIL_BYTES = 1 << 20
# Beyond this, reading the log again would hold up the sync process, and so mltrace's exit.
_MAX_LOG_BYTES = 32 << 20


def refresh(run: RunDir) -> None:
    """Summary figures stay out of MLflow's metrics until they are final: those never change."""
    history = read_history(run.journal)
    if history.started is None or history.ended:
        return
    redactor = run.redactor()
    size = run.log.stat().st_size
    with run.log.open("rb") as log:
        start = log.seek(max(0, size - _LOG_TAIL_BYTES))
        tail = redactor.data(log.read(_LOG_TAIL_BYTES))
    # Whole lines only: part of a secret would not be recognised.
    tail = tail[: max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1]
    if start:
        ends = [end for end in (tail.find(b"\n"), tail.find(b"\r")) if end >= 0]
        tail = b"[earlier output follows when the job ends]\n" + tail[min(ends, default=0) :]
    write_text(run.preview.log(run.header.kind), tail.decode(errors="surrogateescape"))

    training = Training(run.header.hints, redactor)
    if size <= _MAX_LOG_BYTES:
        deque(training.read(TimedLog(run.log, run.arrivals).read(size)), maxlen=0)
    result = presentable(summarise(run, history, training, run.preview.telemetry), redactor)
    so_far = {"outcome": "running", "as_of": clock.now(), "metrics": result.metrics}
    write_json(run.preview.summary, so_far)
