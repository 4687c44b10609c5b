"""Name how a run ended, with one line of evidence."""

from mltrace.analysis.training import Training
from mltrace.record.journal import Ended
from mltrace.record.model import Outcome


def judge(ended: Ended | None, training: Training) -> tuple[Outcome, str | None]:
    if ended is None:
        return Outcome.LOST, "mltrace was killed, or the machine went down, before the job ended"
    diverged = training.divergence()
    if ended.stopped:
        outcome = Outcome.FAILED if ended.stopped == "error" else Outcome(ended.stopped)
        # One rank's OOM often leaves the others hanging until somebody stops them.
        earlier = training.log.failures.explain(None, "")
        also = earlier.cause if earlier and earlier.oom else diverged
        return outcome, f"{ended.detail}; before that, {also}" if also else ended.detail
    if ended.exit_code == 0:
        return (Outcome.DIVERGED, diverged) if diverged else (Outcome.OK, None)
    failure = training.log.failures.explain(ended.exit_code, training.log.last_line.strip())
    assert failure is not None
    if failure.oom:
        return Outcome.OOM, failure.cause
    if diverged:
        return Outcome.DIVERGED, f"{diverged}; then {failure.cause}"
    return Outcome.FAILED, failure.cause
