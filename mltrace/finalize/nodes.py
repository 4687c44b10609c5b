"""Join the nodes of one job into one run.

Each node records a run directory of its own. When node 0's is finalized, it copies the evidence of
the others and takes their outcomes into account.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mltrace.analysis.part import Part, without
from mltrace.analysis.training import Training
from mltrace.formats.logs.observations import Readings
from mltrace.record import owner, tag_names
from mltrace.record.arrivals import TimedLog
from mltrace.record.causes import Cause, CauseKind
from mltrace.record.files import read_lines, replacing, write_text
from mltrace.record.journal import History, read_history
from mltrace.record.model import Outcome, Place, Result
from mltrace.record.peers import WAIT_WHEN_STOPPED_S, differing_params, runs_by_rank
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.report.log_text import publish_log

# A job fails in these ways when another of its nodes has failed.
_CONSEQUENCES = (CauseKind.COLLECTIVE_TIMEOUT, CauseKind.DISCONNECTED)
_WENT_SILENT = Cause(CauseKind.UNKNOWN_END, "it stopped recording, as when a machine goes down")


def _copy_samples(source: Path, target: Path, rank: int) -> None:
    """Copy a sample file, and put `nodeN/` before each device's name, in the second column."""
    with replacing(target) as scratch, scratch.open("wb") as copy:
        for number, (line, _) in enumerate(read_lines(source)):
            copy.write(line.replace(b",", b",node%d/" % rank, 1) if number else line)


def _copy_artifacts(run: RunDir, rank: int, other: RunDir) -> None:
    theirs, ours = other.artifacts, run.artifacts.of_node(rank)
    ours.root.mkdir(parents=True, exist_ok=True)
    for name in ("command", "snapshots", "provenance", "packages", "topology"):
        path = getattr(theirs, name)
        if path.exists():
            write_text(getattr(ours, name), path.read_text(errors="surrogateescape"))
    kind = run.header.kind
    try:
        publish_log(other.log, ours.log(kind), other.redactor())
    except FileNotFoundError:
        # The run is final and has forgotten its secrets, so its log is masked already. If its job
        # never started, there is no log.
        with suppress(FileNotFoundError):
            shutil.copyfile(theirs.log(kind), ours.log(kind))


@dataclass(frozen=True)
class _NodeEnd:
    outcome: Outcome
    cause: Cause
    time: float


class OtherNodes:
    """The other nodes, as seen from node 0's run."""

    def __init__(self, run: RunDir, place: Place, redactor: Redactor) -> None:
        self._run = run
        self._node_count = place.count
        self._others = runs_by_rank(run)
        # Node 0's outcome comes from its own log, even if another node's log has the steps.
        self.own_log = Training(run.header.hints, redactor)
        observations = self.own_log.read(TimedLog(run.log, run.arrivals).read_rest())
        self._own_readings = sum(
            len(one.values) for one in observations if isinstance(one, Readings)
        )

    def copy_evidence(self, history: History) -> None:
        """Copy their records and artifacts into node 0's run, and add their GPUs to its history."""
        for rank, other in self._others.items():
            write_text(other.joined, self._run.header.id)
            for path in (other.gpu_samples, other.host_samples):
                if path.exists():
                    _copy_samples(path, self._run.samples_of_node(rank, path), rank)
            for theirs in filter(Path.exists, (other.observer, other.traces)):
                shutil.copytree(theirs, self._run.raw / theirs.name, dirs_exist_ok=True)
            for path in other.snapshots("*"):
                write_text(self._run.stacks / path.name, path.read_text())
            _copy_artifacts(self._run, rank, other)
            their_start = read_history(other.journal).started
            if their_start and history.started:
                for gpu, mib in their_start.gpu_memory_mib.items():
                    history.started.gpu_memory_mib[f"node{rank}/{gpu}"] = mib

    def reporting_node(self) -> RunDir:
        """Return the run whose log shows the steps. Megatron, for one, prints on its last rank."""
        if not self._own_readings:
            for other in self._others.values():
                result = other.result()
                if result and "steps" in result.metrics:
                    return other
        return self._run

    def _failures(self, own: Result) -> Iterator[_NodeEnd]:
        for rank, run in {0: self._run, **self._others}.items():
            result = own if rank == 0 else run.result()
            if result is None and run.last_sign_of_life() < time.time() - WAIT_WHEN_STOPPED_S:
                result = Result(Outcome.LOST, run.last_sign_of_life(), _WENT_SILENT)
            if result and result.cause:
                cause = result.cause.prefixed(f"node {rank} ({owner.read(run.owner).host}): ")
                yield _NodeEnd(result.outcome, replace(cause, node=rank), result.ended)

    def conclude(self, result: Result) -> Result:
        """Return the whole job's result: its first failure, and only the figures that hold."""
        failures = list(self._failures(result))
        if failures:
            # A failure that only follows from another node's is not the cause, however early.
            first = min(failures, key=lambda end: (end.cause.kind in _CONSEQUENCES, end.time))
            # All nodes stop together when a job hangs, and so the first to end is not to blame.
            if not first.outcome == result.outcome == Outcome.HUNG:
                result = replace(result, outcome=first.outcome, cause=first.cause)
        for rank, other in self._others.items():
            keys = ", ".join(differing_params(self._run, other))
            if keys:
                result = Part(invalid=f"node {rank} has a different {keys}").added_to(result)
                metrics = without(result.metrics, "samples_", "tokens_", "gpu/joules")
                result = replace(result, metrics=metrics)
        finished = {rank for rank, run in self._others.items() if read_history(run.journal).ended}
        missing = [str(rank) for rank in range(1, self._node_count) if rank not in finished]
        if not missing:
            return result
        note = (
            f"The record of node {', '.join(missing)} is missing or unfinished, so there are no "
            "gpu/ figures. All nodes must start mltrace in one shared folder."
        )
        metrics = without(result.metrics, "gpu/")
        tags = without(result.tags, tag_names.FINDING_PREFIX)
        return replace(result, metrics=metrics, tags=tags, notes=[*result.notes, note])
