"""Name how a run ended, with one line of evidence."""

from collections import deque

from mltrace.analysis.training.progress import Training
from mltrace.formats.logs.job_log import TrainLog
from mltrace.formats.logs.lines import file_lines
from mltrace.record.journal import Ended
from mltrace.record.model import Hints, Imported, Outcome
from mltrace.record.rundir import RunDir


def shows_end(training: Training) -> bool:
    # A line such as `Steps: 100` is as likely a setting, printed before the first of them.
    return bool(training.log.reported.keys() - {"reported/steps"})


def notes_on_log(training: Training) -> list[str]:
    """Say why a log that shows the training's end has no outcome."""
    failures = training.log.failures
    failure = failures.explain(None, "")
    if not (failure and failures.has_only_a_status and shows_end(training)):
        return []
    return [f"The training finished and the log shows no error, but then {failure.cause}."]


def judge_log(training: Training) -> tuple[Outcome | None, str | None]:
    """From a log alone. None if it shows neither a failure nor an end."""
    failure = training.log.failures.explain(None, "")
    if failure and failure.oom:
        return Outcome.OOM, failure.cause
    if diverged := training.divergence():
        return Outcome.DIVERGED, diverged
    if notes_on_log(training):
        return None, None
    if failure:
        return failure.outcome, failure.cause
    return Outcome.OK if shows_end(training) else None, None


def _of_client(run: RunDir) -> TrainLog:
    log = TrainLog(Hints())
    for line in file_lines(run.client_log, last_bytes=1 << 20):
        deque(log.feed(f"{line}\n".encode(), None), maxlen=0)
    return log


def judge_imported(run: RunDir, told: Imported, training: Training) -> tuple[Outcome, str | None]:
    """No exit status is known: it takes evidence in the log or in the other files."""
    stated = Outcome(told.outcome) if told.outcome else None
    logged, cause = judge_log(training)
    # A server is stopped by a signal however well it did, and says so in its log.
    serves = run.header.kind == "serve"
    if stated == Outcome.OK and (serves or run.header.kind == "attention"):
        return stated, None
    if logged == Outcome.OOM:
        return logged, f"server: {cause}" if serves else cause
    if run.client_log.exists() and (failure := _of_client(run).failures.explain(None, "")):
        return Outcome.FAILED, f"the client failed: {failure.cause}"
    if logged in (Outcome.FAILED, Outcome.DIVERGED, Outcome.TIMEOUT):
        return logged, cause
    if stated:
        return stated, told.cause
    if logged and not serves:
        return logged, cause
    return Outcome.LOST, told.cause or "its files do not say how the job ended"


def _of_serving(run: RunDir, ended: Ended, server: TrainLog) -> tuple[Outcome, str | None]:
    if ended.part == "client" and ended.exit_code == 0:
        return Outcome.OK, None
    # A server often outlives the worker that ran out of memory, so it is the client that fails.
    evidence = server.failures.first_error()
    if evidence and evidence.oom:
        return Outcome.OOM, f"server: {evidence.cause}"
    log = _of_client(run) if ended.part == "client" else server
    failure = log.failures.explain(ended.exit_code, log.last_line.strip())
    assert failure is not None
    what = f"the server ended {ended.detail}" if ended.part == "server" else "the client failed"
    return Outcome.FAILED, f"{what}: {failure.cause.replace('the command', 'it', 1)}"


def judge(run: RunDir, ended: Ended | None, training: Training) -> tuple[Outcome, str | None]:
    if ended is None:
        return Outcome.LOST, "mltrace was killed, or the machine went down, before the job ended"
    diverged = training.divergence()
    if ended.stopped:
        outcome = Outcome.FAILED if ended.stopped == "error" else Outcome(ended.stopped)
        # One rank's OOM often leaves the others hanging until somebody stops them.
        earlier = training.log.failures.explain(None, "")
        also = earlier.cause if earlier and earlier.oom else diverged
        return outcome, f"{ended.detail}; before that, {also}" if also else ended.detail
    if ended.part:
        return _of_serving(run, ended, training.log)
    failure = training.log.failures.explain(ended.exit_code, training.log.last_line.strip())
    if failure is None:
        return (Outcome.DIVERGED, diverged) if diverged else (Outcome.OK, None)
    if failure.oom:
        return Outcome.OOM, failure.cause
    if diverged:
        return Outcome.DIVERGED, f"{diverged}; then {failure.cause}"
    # Only a signal to mltrace interrupts a run. A job that is stopped behind its back has failed.
    return Outcome.TIMEOUT if failure.outcome == Outcome.TIMEOUT else Outcome.FAILED, failure.cause


def notes_on_status(ended: Ended | None, training: Training) -> list[str]:
    """Say where a status of 0 and the log disagree."""
    if ended is None or ended.exit_code != 0 or ended.stopped or ended.part:
        return []
    if training.log.failures.explain(0, ""):
        return [
            "The command exited with status 0, but its log ends with a fatal error. A shell hides "
            "the status of a command before a pipe, unless it has `set -o pipefail`."
        ]
    if error := training.log.failures.explain(None, ""):
        return [f"The command exited with status 0, but its log holds an error: {error.cause}"]
    return []
