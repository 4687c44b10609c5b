"""Whether a run without a result is still alive, here or on another host."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import Timeout

from mltrace.probes import slurm
from mltrace.process.supervised import await_abandoned
from mltrace.record import owner
from mltrace.record.journal import Ended, read_history
from mltrace.record.model import Outcome
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir


class AliveError(Exception):
    """The message completes "The run is ..."."""


def _ended_jobs(record: owner.Owner, jobs: list[str]) -> dict[str, str]:
    # Another cluster would know nothing of these ids, or have other jobs under them.
    same_cluster = jobs and record.cluster and record.cluster == slurm.cluster()
    return slurm.ended(jobs) if same_cluster else {}


def _check_elsewhere(run: RunDir) -> None:
    """A lock proves nothing between hosts: many shared file systems keep it to each one."""
    record = owner.read(run.owner)
    me = owner.current()
    requeued = (me.job, me.cluster) == (
        record.job,
        record.cluster,
    ) and me.restarts != record.restarts
    if not (record.is_here or requeued or _ended_jobs(record, [record.job] if record.job else [])):
        raise AliveError(f"perhaps still running on {record.host} (if not: `mltrace sync --dead`)")
    points = run.points() if run.header.is_sweep else []
    finished = {point.header.id for point in points if point.result()}
    queued = len(_ended_jobs(record, record.submitted)) < len(record.submitted)
    if queued and not finished.issuperset(record.points):
        raise AliveError("still in Slurm's hands")


@contextmanager
def abandoned(run: RunDir, known_dead: bool = False) -> Iterator[None]:
    """Hold a dead or final run as its owner would. Raises AliveError for one that may be alive."""
    lock = run.lock("owner")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise AliveError("still running") from None
    try:
        if not (known_dead or run.result()):
            _check_elsewhere(run)
        await_abandoned(run)
        yield
    finally:
        lock.release()


def slurm_ending(run: RunDir, state: str | None = None) -> Ended | None:
    """The end of a run that was killed before it could note one, if Slurm knows why."""
    if read_history(run.journal).ended:
        return None
    record = owner.read(run.owner)
    if record.submitted:
        return _of_submitted(run, record)
    if state is None and record.job:
        state = _ended_jobs(record, [record.job]).get(record.job)
    if state not in slurm.ENDINGS:
        return None
    return Ended(run.last_sign_of_life(), None, *slurm.ENDINGS[state])


def _of_submitted(sweep: RunDir, record: owner.Owner) -> Ended:
    """A sweep needs its submitter for nothing but its upload."""
    runs = [Run.of(run, run.result()) for run in sweep.points() if run.header.id in record.points]
    time = max(run.last_sign_of_life() for run in (sweep, *sweep.points()))
    bad = [
        f"{r.name}: {r.outcome}"
        for r in runs
        if r.outcome not in ("ok", *re.findall(r"\w+", r.params["allow"]))
    ]
    return sweep_ending(time, bad, (len(runs), record.total) if len(runs) < record.total else None)


def sweep_ending(time: float, bad: list[str], stopped_after: tuple[int, int] | None) -> Ended:
    if stopped_after:
        detail = "stopped after {} of {} points".format(*stopped_after)
        return Ended(time, None, Outcome.INTERRUPTED, detail)
    return Ended(time, None, "error", ", ".join(bad)) if bad else Ended(time, 0)
