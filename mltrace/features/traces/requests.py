"""Pass the requests of `mltrace trace` on to the observer, and find the traces that answer them.

A request is the file NAME.request in a node's raw/traces/, so it can come from any machine that
shares the folder. The observer answers in its records.
"""

import json
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mltrace.formats.observer import Process
from mltrace.jobs.common import JobConfig
from mltrace.record.rundir import RunDir
from mltrace.runner import observer
from mltrace.runner.live_job import LiveJob
from mltrace.runner.plan import Plan
from mltrace.runner.watchers import Watcher

# A process whose trace is under this share of the largest does not run the model.
_HELPERS_SHARE = 0.2


@dataclass(frozen=True)
class Request:
    steps: int
    # If this is given, all threads are traced for so long, whatever their steps.
    seconds: float | None
    # An empty tuple means every rank.
    ranks: tuple[int, ...]
    shapes: bool = True


def path_of(run: RunDir, name: str) -> Path:
    return run.traces / f"{name}.request"


def answers(processes: Sequence[Process], name: str) -> list[Process]:
    """Return the processes that have taken up a request, each with that window as its own.

    The lowest rank comes first, and within a rank the process that trains.
    """
    found = [replace(p, window=p.requested[name]) for p in processes if name in p.requested]
    return sorted(found, key=lambda p: (p.group_rank or p.identity.rank, not p.has_optimizer))


def model_first(paths: Iterable[Path]) -> list[Path]:
    """Put the traces of a server's helpers, such as its tokenizer, after those of its model."""
    sizes = {path: path.stat().st_size for path in paths}
    return sorted(sizes, key=lambda path: sizes[path] < _HELPERS_SHARE * max(sizes.values()))


def files_of(answered: Sequence[Process], nodes: Sequence[RunDir]) -> dict[Path, Process]:
    """Return the traces that answer one request, with their processes. The first is analysed."""
    found = {node.traces / p.window.file: p for p in answered for node in nodes}
    return {path: found[path] for path in model_first(filter(Path.is_file, found))}


def traces(run: RunDir, processes: Sequence[Process]) -> dict[Path, Process]:
    """Return the requested traces with their processes, from the latest request on."""
    names = sorted({name for process in processes for name in process.requested}, reverse=True)
    by_request = (files_of(answers(processes, name), [run]) for name in names)
    return {path: process for files in by_request for path, process in files.items()}


class _Requests(Watcher):
    """Sends each request again and again, as a process may still be starting."""

    def __init__(self, live: LiveJob) -> None:
        self._live = live
        self._sender: threading.Thread | None = None

    def check(self) -> None:
        paths = sorted(self._live.run.traces.glob("*.request"))
        if paths and not (self._sender and self._sender.is_alive()):
            # A process answers only once it gets the GIL, and the other watchers must not wait.
            self._sender = threading.Thread(target=self._send, args=[paths], daemon=True)
            self._sender.start()

    def _send(self, paths: list[Path]) -> None:
        with self._live.recorder.guard("passing on a request for a trace"):
            for path in paths:
                try:
                    request = json.loads(path.read_bytes())
                except FileNotFoundError:
                    continue
                request |= {"name": path.stem, "folder": str(path.parent), "for_ncu": False}
                if request["seconds"]:
                    observer.begin_period(self._live, request)
                else:
                    observer.send(self._live, request | {"action": "steps"})


def _add_watcher(plan: Plan, _: JobConfig) -> Plan:
    return plan.with_watcher(_Requests)


WATCHERS = [_add_watcher]
