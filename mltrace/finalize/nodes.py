"""One run of a job's several nodes. Each records a directory, and node 0's takes in the others."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from mltrace.analysis.part import Part
from mltrace.errors import UsageError
from mltrace.formats.logs.evidence import is_echo
from mltrace.record import owner, tag_names
from mltrace.record.files import read_lines, replacing, write_text
from mltrace.record.journal import History, read_history
from mltrace.record.model import Outcome, Place, Result
from mltrace.record.rundir import RunDir

_T = TypeVar("_T")
_WAIT_S, _WAIT_WHEN_STOPPED_S = 120.0, 15.0
# Covers a difference between the nodes' clocks, and the pause between two samples.
_SLACK_S = 3.0
# The figures of node 0 hold for all only if these do.
_SAME_ON_ALL = ("bs", "nproc", "steps", "lr", "compile", "nodes.count")


def peers(run: RunDir) -> list[tuple[Place, RunDir]]:
    """The runs beside it that had the same rendezvous while it lived, the oldest first."""
    own, found = Place.of(run.header.tags), []
    for other in RunDir.all_under(run.path.parent) if own else ():
        with suppress(UsageError):
            place = Place.of(other.header.tags)
            if own and place and place.rendezvous == own.rendezvous and place.rank != own.rank:
                began = max(run.header.created, other.header.created)
                if began <= min(run.last_sign_of_life(), other.last_sign_of_life()) + _SLACK_S:
                    found.append((place, other))
    return sorted(found, key=lambda peer: peer[1].header.created)


def _unlike(run: RunDir, other: RunDir) -> list[str]:
    return [k for k in _SAME_ON_ALL if run.header.params.get(k) != other.header.params.get(k)]


def _others(run: RunDir) -> dict[int, RunDir]:
    """By rank: its first attempt, unless another run of node 0's has that."""
    found: dict[int, RunDir] = {}
    for place, other in sorted(peers(run), key=lambda peer: bool(_unlike(run, peer[1]))):
        if not other.joined.exists() or other.joined.read_text() == run.header.id:
            found.setdefault(place.rank, other)
    return dict(sorted(found.items()))


def await_others(run: RunDir, stopped: Callable[[], bool]) -> None:
    """On node 0, after its job. A node may hang, or be gone."""
    began, others = time.monotonic(), _others(run).values()
    while not all(other.result() for other in others):
        if time.monotonic() - began > (_WAIT_WHEN_STOPPED_S if stopped() else _WAIT_S):
            return
        time.sleep(0.2)


def _copy_samples(run: RunDir, rank: int, other: RunDir) -> None:
    for path in filter(lambda path: path.exists(), (other.gpu_samples, other.host_samples)):
        with replacing(run.samples_of_node(rank, path)) as scratch, scratch.open("wb") as copy:
            for number, (line, _) in enumerate(read_lines(path)):
                copy.write(line.replace(b",", b",node%d/" % rank, 1) if number else line)


def _copy_artifacts(run: RunDir, rank: int, other: RunDir) -> None:
    theirs, ours = other.artifacts, run.artifacts.of_node(rank)
    ours.root.mkdir(parents=True, exist_ok=True)
    for name in ("command", "snapshots", "provenance", "packages", "topology"):
        if (path := getattr(theirs, name)).exists():
            write_text(getattr(ours, name), path.read_text(errors="surrogateescape"))
    log = ours.log(run.header.kind)
    try:
        with other.log.open("rb") as source, replacing(log) as scratch, scratch.open("wb") as copy:
            other.redactor().copy(source, copy)
    except FileNotFoundError:
        # It is final, and has forgotten its secrets; or it never started.
        with suppress(FileNotFoundError):
            shutil.copyfile(theirs.log(run.header.kind), log)


def _without(values: dict[str, _T], *prefixes: str) -> dict[str, _T]:
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


@dataclass(frozen=True)
class _End:
    rank: int
    host: str
    outcome: Outcome
    cause: str
    time: float


class Others:
    """The other nodes of a run of node 0's."""

    def __init__(self, run: RunDir, place: Place) -> None:
        self._run, self._place, self._others = run, place, _others(run)

    def take_in(self, history: History) -> None:
        """Copy their evidence, and add their GPUs to the history's."""
        for rank, other in self._others.items():
            write_text(other.joined, self._run.header.id)
            _copy_samples(self._run, rank, other)
            _copy_artifacts(self._run, rank, other)
            theirs = read_history(other.journal).started
            if theirs and history.started:
                sizes = {f"node{rank}/{gpu}": mib for gpu, mib in theirs.gpu_memory_mib.items()}
                history.started.gpu_memory_mib.update(sizes)

    def with_steps(self) -> RunDir | None:
        """Megatron, for one, reports on its last rank."""
        results = ((other, other.result()) for other in self._others.values())
        return next(
            (other for other, result in results if result and "steps" in result.metrics), None
        )

    def _failures(self, own: Result) -> list[_End]:
        ends = []
        for rank, run in {0: self._run, **self._others}.items():
            host, result = owner.read(run.owner).host, run.result() if rank else own
            if result:
                ends.append(_End(rank, host, result.outcome, result.cause or "", result.ended))
            elif (silent := run.last_sign_of_life()) < time.time() - _WAIT_WHEN_STOPPED_S:
                cause = "it stopped recording, as when a machine goes down"
                ends.append(_End(rank, host, Outcome.LOST, cause, silent))
        return [end for end in ends if end.outcome != Outcome.OK]

    def conclude(self, result: Result) -> Result:
        """`result` has node 0's own outcome."""
        if failures := self._failures(result):
            first = min(failures, key=lambda end: (is_echo(end.cause), end.time))
            cause = f"node {first.rank} ({first.host}): {first.cause}"
            result = replace(result, outcome=first.outcome, cause=cause)
        for rank, other in self._others.items():
            if keys := ", ".join(_unlike(self._run, other)):
                result = Part(invalid=f"node {rank} has another {keys}").added_to(result)
                result = replace(
                    result, metrics=_without(result.metrics, "samples_per", "gpu/joules")
                )
        whole = {rank for rank, other in self._others.items() if read_history(other.journal).ended}
        if not (lacking := [str(n) for n in range(1, self._place.count) if n not in whole]):
            return result
        note = (
            f"The record of node {', '.join(lacking)} is missing or unfinished, so there are no "
            "gpu/ figures. All nodes must start mltrace in one shared folder."
        )
        return replace(
            result,
            metrics=_without(result.metrics, "gpu/"),
            tags=_without(result.tags, tag_names.FINDING_PREFIX),
            notes=[*result.notes, note],
        )
