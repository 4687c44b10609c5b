"""Find the run directories of the other nodes of a job, and wait for them."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.record.model import Place
from mltrace.record.rundir import RunDir

_WAIT_S = 120.0
WAIT_WHEN_STOPPED_S = 15.0
_WAIT_FOR_FIRST_S = 600.0
# This covers a difference between the nodes' clocks, and the pause between two samples.
_SLACK_S = 3.0
# Node 0's figures hold for the whole job only if these params are the same on all nodes.
_SHARED_PARAMS = ("bs", "nproc", "steps", "lr", "compile", "nodes.count")


def _overlap_in_time(run: RunDir, other: RunDir) -> bool:
    both_began = max(run.header.created, other.header.created)
    return both_began <= min(run.last_sign_of_life(), other.last_sign_of_life()) + _SLACK_S


def peers(run: RunDir) -> list[tuple[Place, RunDir]]:
    """Return the other nodes' runs, oldest first: those with this rendezvous at the same time."""
    own = Place.of(run.header.tags)
    if own is None:
        return []
    found = []
    for other in RunDir.all_under(run.path.parent):
        with suppress(UsageError):
            place = Place.of(other.header.tags)
            is_peer = place and place.rendezvous == own.rendezvous and place.rank != own.rank
            if place and is_peer and _overlap_in_time(run, other):
                found.append((place, other))
    return sorted(found, key=lambda peer: peer[1].header.created)


def differing_params(run: RunDir, other: RunDir) -> list[str]:
    return [k for k in _SHARED_PARAMS if run.header.params.get(k) != other.header.params.get(k)]


def runs_by_rank(run: RunDir) -> dict[int, RunDir]:
    """Return one run for each other rank: the oldest that no other run of node 0 has joined.

    A run with the same params as node 0 comes before one with different params.
    """
    found: dict[int, RunDir] = {}
    for place, other in sorted(peers(run), key=lambda peer: bool(differing_params(run, peer[1]))):
        if not other.joined.exists() or other.joined.read_text() == run.header.id:
            found.setdefault(place.rank, other)
    return dict(sorted(found.items()))


def await_others(run: RunDir, stopped: Callable[[], bool]) -> None:
    """On node 0, wait for the other nodes' results. The wait is limited, as a node may be gone."""
    began = time.monotonic()
    others = runs_by_rank(run).values()
    while not all(other.result() for other in others):
        if time.monotonic() - began > (WAIT_WHEN_STOPPED_S if stopped() else _WAIT_S):
            return
        time.sleep(0.2)


def await_first(place: Place, outputs: Path, stopped: Callable[[], bool]) -> RunDir:
    """On another node, return node 0's run of the job, which waits at the rendezvous.

    A run that crashed looks the same as that one, except that it records nothing more.
    """
    began = time.monotonic()
    first_seen: dict[str, float] = {}
    while not stopped() and time.monotonic() - began < _WAIT_FOR_FIRST_S:
        for run in RunDir.all_under(outputs):
            if Place.of(run.header.tags) == replace(place, rank=0) and not run.result():
                latest = run.last_sign_of_life()
                if latest > first_seen.setdefault(run.header.id, latest):
                    return run
        time.sleep(0.2)
    raise UsageError(
        f"Node 0's run, which names the job's output folder, did not appear in {outputs}/. Start "
        "mltrace on all nodes in one shared folder, or set shared_output=true."
    )
