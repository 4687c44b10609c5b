"""Write a running job's log, telemetry and summary so far, for MLflow to show until it ends."""

from collections import deque
from pathlib import Path

from mltrace.analysis.part import presentable
from mltrace.analysis.training.progress import Training
from mltrace.finalize.collectors import Stage, collect
from mltrace.finalize.evidence import Evidence
from mltrace.record import clock
from mltrace.record.arrivals import TimedLog
from mltrace.record.files import write_json, write_text
from mltrace.record.journal import read_history
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report.log_text import with_line_breaks

_LOG_TAIL_BYTES = 1 << 20
# Reading a longer log again would hold up the sync process, and so mltrace's exit.
_MAX_LOG_BYTES = 32 << 20


def _masked_tail(log: Path, size: int, redactor: Redactor) -> str:
    """Return the log's last whole lines. In a partial line, a secret would not be recognised."""
    with log.open("rb") as file:
        start = file.seek(max(0, size - _LOG_TAIL_BYTES))
        tail = redactor.data(file.read(_LOG_TAIL_BYTES))
    tail = tail[: max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1]
    if start:
        line_ends = [end for end in (tail.find(b"\n"), tail.find(b"\r")) if end >= 0]
        tail = b"[earlier output follows when the job ends]\n" + tail[min(line_ends, default=0) :]
    return with_line_breaks(tail).decode(errors="surrogateescape")


def refresh(run: RunDir) -> None:
    """Write the preview again.

    Its figures go to a file and not to MLflow's metrics, because a metric cannot be changed later.
    """
    history = read_history(run.journal)
    if history.started is None or history.ended:
        return
    redactor = run.redactor()
    size = run.log.stat().st_size
    write_text(run.preview.log(run.header.kind), _masked_tail(run.log, size, redactor))
    training = Training(run.header.hints, redactor)
    if size <= _MAX_LOG_BYTES:
        # This consumes the observations. Only what `training` learns from them is needed.
        deque(training.read(TimedLog(run.log, run.arrivals).read(size)), maxlen=0)
    evidence = Evidence(run, history, training, redactor, run.preview)
    collect(evidence, Stage.MEASURED)
    result = presentable(evidence.result, redactor)
    so_far = {"outcome": "running", "as_of": clock.now(), "metrics": result.metrics}
    write_json(run.preview.summary, so_far)
