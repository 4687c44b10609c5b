"""Pass requests for snapshots, and the snapshots, through the run directories of a job's nodes.

A request is the empty file NAME.request in a node's raw/stacks/. The mltrace of that node answers
with NAME.NODE.json. So a request can come from any machine that shares the folder.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from mltrace.features.hangs.stacks import Snapshot
from mltrace.record import clock
from mltrace.record.files import write_text
from mltrace.record.journal import read_history
from mltrace.record.peers import peers
from mltrace.record.rundir import RunDir

# How the report of a fault names this work.
ACTIVITY = "collecting the job's stacks"
# A node looks for requests every 2 s, and needs up to 6 s for a snapshot.
_ANSWER_S = 9.0
_POLL_S = 0.1


def new_name(purpose: str) -> str:
    return f"{purpose}-{secrets.token_hex(4)}"


def running_nodes(run: RunDir) -> list[RunDir]:
    """Return the run, and those of the job's other nodes that have not ended."""
    return [run, *(other for _, other in peers(run) if not read_history(other.journal).ended)]


def read(nodes: list[RunDir], name: str) -> list[Snapshot]:
    """Return the snapshots of this name that the nodes have stored so far."""
    paths = [path for node in nodes for path in node.snapshots(name)]
    return sorted((Snapshot.parse(path.read_bytes()) for path in paths), key=lambda one: one.node)


def take_requests(run: RunDir) -> list[str]:
    """Remove this node's requests, and return the names of those that have no snapshot yet."""
    names = []
    for path in sorted(run.stacks.glob("*.request")):
        path.unlink(missing_ok=True)
        if not run.snapshots(path.stem):
            names.append(path.stem)
    return names


def gather(
    nodes: list[RunDir], name: str, meanwhile: Callable[[], object] = lambda: None
) -> list[Snapshot]:
    """Ask the nodes for a snapshot, and return those that come in time. Raises OSError."""
    for node in nodes:
        write_text(node.stacks / f"{name}.request", "")
    deadline = time.monotonic() + _ANSWER_S
    while True:
        meanwhile()
        answers = sum(len(node.snapshots(name)) for node in nodes)
        if answers >= len(nodes) or time.monotonic() > deadline:
            return read(nodes, name)
        time.sleep(_POLL_S)


def discard(nodes: list[RunDir], name: str) -> None:
    for node in nodes:
        for path in node.stacks.glob(f"{name}.*"):
            path.unlink(missing_ok=True)


def publish_progress(run: RunDir) -> None:
    """Tell the other nodes that this one has just made progress."""
    write_text(run.last_progress, str(clock.now()))


def idle_s(run: RunDir) -> float:
    """Return for how long another node has made no progress."""
    with suppress(OSError, ValueError):
        return clock.now() - float(run.last_progress.read_text())
    return float("inf")
