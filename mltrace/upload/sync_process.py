"""The sync process: ships run directories while their jobs run, so that no job waits for a store.

Standard input brings JSON lines: {"run": PATH, "store": URI, "experiment": NAME}, and at last
{"finish": true}. If it closes, mltrace has died. Standard output carries {} for progress,
{"remark": TEXT} for the user, {"problem": TEXT, "command": COMMAND}, and
{"run": PATH, "fate": TEXT} for a run that needs no more work.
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

from mltrace.errors import describe
from mltrace.finalize import preview, repair
from mltrace.record.rundir import RunDir
from mltrace.tracking.faults import SYNC, StoreError, classify
from mltrace.tracking.store import Store
from mltrace.tracking.sync import Shipment, close_as_lost
from mltrace.upload.uploader import NORMAL_PRIORITY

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
    # With these the MLflow run can be found and closed after its run directory was deleted.
    experiment: str
    experiment_id: str | None = None
    preview_due: float = 0.0


def _as_problem(error: Exception, run: RunDir) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, OSError):
        return classify(error, str(run.path))
    return StoreError(f"{run.path.name} cannot be read: {describe(error)}", transient=False)


def _urgency(problem: StoreError) -> tuple[bool, bool]:
    """Sort first what is worth another try, and then what needs more than a plain sync."""
    return not problem.transient, problem.command == SYNC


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
                self._reply(problem=str(problem), command=problem.command)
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
                    run = RunDir(Path(message["run"]))
                    self._tasks.append(_Task(run, message["store"], message["experiment"]))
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
            try:
                self._ship(task)
            except Timeout:
                continue  # `mltrace sync` is at it.
            except Exception as error:
                if task.run.is_gone and not isinstance(error, StoreError):
                    continue  # It was deleted during this pass. The next one closes it.
                problem = _as_problem(error, task.run)
                problems.append(problem)
                if problem.transient:
                    failing.add(task.uri)
                    # It goes last next time, in case the trouble is this run's alone.
                    self._tasks.remove(task)
                    self._tasks.append(task)
        return min(problems, key=_urgency, default=None)

    def _ship(self, task: _Task) -> None:
        run, store = task.run, self._stores[task.uri]
        if run.is_gone:
            self._close_deleted(task, store)
            return
        self._preview(task)
        with run.lock("sync").acquire(timeout=0):
            note = repair.repair_final_journal(run)
            if note:
                self._reply(remark=f"{run.header.name}: {note}")
            shipment = Shipment(run, store, self._progress)
            try:
                shipment.ship()
            finally:
                task.experiment_id = shipment.cursor.experiment_id or task.experiment_id
        if shipment.cursor.done:
            self._settle(task, "MLflow has all of it.")
            shutil.rmtree(run.preview.root, ignore_errors=True)

    def _close_deleted(self, task: _Task, store: Store) -> None:
        experiment_id = task.experiment_id or store.experiment_id(task.experiment)
        fate = "None of it had been uploaded."
        for stored in store.runs_tagged([experiment_id], task.run.path.name):
            close_as_lost(store, stored, "its run directory was deleted while it ran")
            fate = "MLflow keeps what had been uploaded, and the run is closed there."
        self._settle(task, f"{fate} For a whole record, run the job again.")

    def _settle(self, task: _Task, fate: str) -> None:
        self._tasks.remove(task)
        self._reply(run=str(task.run.path), fate=fate)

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
    if NORMAL_PRIORITY not in sys.argv:
        _give_way_to_the_job()
    syncer = _Syncer()
    threading.Thread(target=syncer.listen, daemon=True).start()
    syncer.work()
    os._exit(0)
