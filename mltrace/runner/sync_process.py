"""The sync process: ships run directories while their jobs run, so that no job waits for a store.

Standard input brings JSON lines: {"run": PATH, "store": URI}, and at last {"finish": true}. If it
closes, mltrace has died. Standard output carries {} for progress, and {"problem": TEXT}.
"""

import json
import os
import queue
import shutil
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from mltrace.record.rundir import RunDir
from mltrace.runner import preview
from mltrace.tracking.faults import StoreError, classify
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment

# Each upload costs CPU whatever its size, so uploads grow rarer as a run grows older.
_FIRST_EVERY_S, _LAST_EVERY_S = 2.0, 15.0
_PREVIEW_EVERY_S = 20.0
# Previews take at most this share of a core.
_PREVIEW_SHARE = 0.001
_NICE = 10
_FINISH_RETRY_S = (0.5, 1.0, 2.0, 3.0)


@dataclass
class _Task:
    run: RunDir
    uri: str
    preview_due: float = 0.0


class _Syncer:
    def __init__(self) -> None:
        self._messages: queue.Queue[dict[str, Any]] = queue.Queue()
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._tasks: list[_Task] = []
        self._stores: dict[str, Store] = {}
        self._newest = time.monotonic()
        self._finishing = False
        self._progressed = False

    def listen(self) -> None:
        with suppress(ValueError):
            for line in sys.stdin:
                self._messages.put(json.loads(line))
        os._exit(0)

    def _reply(self, **message: str) -> None:
        print(json.dumps(message), file=self._replies)

    def work(self) -> None:
        pause_s = _LAST_EVERY_S
        retries = iter(_FINISH_RETRY_S)
        while True:
            self._receive(pause_s)
            problem = self._ship_all()
            if problem:
                self._reply(problem=str(problem))
            age_s = time.monotonic() - self._newest
            pause_s = min(max(age_s / 4, _FIRST_EVERY_S), _LAST_EVERY_S)
            if self._finishing:
                if not self._tasks or (problem and not problem.transient):
                    return
                if self._progressed:
                    retries = iter(_FINISH_RETRY_S)
                if not (pause_s := next(retries, 0)):
                    return

    def _receive(self, timeout_s: float) -> None:
        with suppress(queue.Empty):
            message = self._messages.get(timeout=timeout_s)
            while True:
                if "run" in message:
                    self._tasks.append(_Task(RunDir(Path(message["run"])), message["store"]))
                    self._newest = time.monotonic()
                self._finishing |= "finish" in message
                message = self._messages.get_nowait()

    def _progress(self) -> None:
        self._progressed = True
        self._reply()

    def _ship_all(self) -> StoreError | None:
        self._progressed = False
        problems: list[StoreError] = []
        failing: set[str] = set()
        for task in list(self._tasks):
            if task.uri not in self._stores:
                self._stores[task.uri] = Store(task.uri)
                self._reply()
            if task.uri in failing:
                continue
            self._preview(task)
            try:
                with task.run.lock("sync").acquire(timeout=0):
                    shipment = Shipment(task.run, self._stores[task.uri], self._progress)
                    shipment.ship()
            except Timeout:
                continue  # `mltrace sync` is at it.
            except (StoreError, OSError) as error:
                problem = (
                    error if isinstance(error, StoreError) else classify(error, str(task.run.path))
                )
                problems.append(problem)
                if problem.transient:
                    failing.add(task.uri)
                    # It goes last next time, in case the trouble is this run's alone.
                    self._tasks.remove(task)
                    self._tasks.append(task)
            else:
                if shipment.cursor.done:
                    self._tasks.remove(task)
                    shutil.rmtree(task.run.preview.root, ignore_errors=True)
        return min(problems, key=lambda problem: not problem.transient, default=None)

    def _preview(self, task: _Task) -> None:
        if self._finishing or time.monotonic() < task.preview_due:
            return
        age_s = time.time() - task.run.header.created
        if age_s < _FIRST_EVERY_S:
            return
        cpu_s = time.process_time()
        # The run may be finalized at any moment, and a preview is worth no complaint.
        with suppress(Exception):
            preview.refresh(task.run)
        cost_s = time.process_time() - cpu_s
        rest_s = max(_PREVIEW_EVERY_S, cost_s / _PREVIEW_SHARE)
        task.preview_due = time.monotonic() + min(rest_s, age_s)


def _give_way_to_the_job() -> None:
    os.nice(_NICE)
    if os.getsid(0) == os.getpid():
        # Where Linux shares the CPU between sessions first, only the session's value counts.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICE))


if __name__ == "__main__":
    _give_way_to_the_job()
    syncer = _Syncer()
    threading.Thread(target=syncer.listen, daemon=True).start()
    syncer.work()
    os._exit(0)
