"""mltrace's side of the sync process: hand it runs, restart it, and wait for it boundedly."""

import json
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from mltrace.probes import slurm
from mltrace.process.supervised import own_environment, own_module
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor
from mltrace.tracking.faults import SYNC

_MAX_STARTS = 5
# A local database does not hang, but other processes can keep it busy for a while.
_LOCAL_PATIENCE = 6
# Tells the sync process that there is no job left to give way to.
NORMAL_PRIORITY = "--normal-priority"
# While mltrace waits, it looks this often at the share of a core that the sync process gets.
_LOOK_EVERY_S = 2.0
_STARVED_BELOW, _WORKING_ABOVE = 0.3, 0.02


class _CpuWatch:
    """Tells a sync process that waits for a core from one that waits for its store."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._time, self._cpu_s = time.monotonic(), self._look()[0]

    def _look(self) -> tuple[float, bool]:
        try:
            process = psutil.Process(self.pid)
            return sum(process.cpu_times()[:2]), process.status() == psutil.STATUS_RUNNING
        except psutil.Error:
            return 0.0, False

    def sample(self) -> tuple[float, bool] | None:
        """Return its share of a core since the last sample, and whether it wants a core now."""
        elapsed_s = time.monotonic() - self._time
        if elapsed_s < _LOOK_EVERY_S:
            return None
        cpu_s, is_runnable = self._look()
        share = (cpu_s - self._cpu_s) / elapsed_s
        self._time, self._cpu_s = time.monotonic(), cpu_s
        return share, is_runnable


class Uploader:
    def __init__(self) -> None:
        self.problem: str | None = None
        # What uploads the rest, once the problem is solved.
        self.command = SYNC
        self._fates: dict[str, str] = {}
        self._finishing = False
        self._gives_way = False
        self._has_loaded = False
        self._watch: _CpuWatch | None = None
        self._told: list[dict[str, object]] = []
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._local = True
        self._last_progress = 0.0
        self._thread = threading.Thread(target=self._attend, name="uploader", daemon=True)

    def add(self, run: RunDir, uri: str) -> None:
        self._local &= address.sqlite_path(uri) is not None
        self._tell({"run": str(run.path), "store": uri, "experiment": run.header.experiment})

    def start(self) -> None:
        with self._lock:
            if self._told and self._thread.ident is None:
                self._thread.start()

    def nudge(self) -> None:
        """There is news that should not wait for the next round."""
        with self._lock:
            self._write({})

    def finish(self, wait_s: float, cancelled: Callable[[], bool]) -> None:
        """Wait until all is shipped, the store gives up, or `wait_s` pass without progress."""
        self._finishing = True
        self.start()
        if self._thread.ident is None:
            return
        self._tell({"finish": True})
        self._last_progress = time.monotonic()
        patience_s = wait_s * (_LOCAL_PATIENCE if self._local else 1)
        while self._thread.is_alive() and not cancelled():
            self._look_at_cpu()
            if time.monotonic() - self._last_progress > patience_s:
                self.problem = self.problem or f"the store did not answer within {patience_s:g} s"
                break
            self._thread.join(0.05)
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
        self._thread.join()

    def fate_of(self, run: RunDir) -> str:
        """Say what the store has of a run whose directory was deleted."""
        unknown = "If MLflow has a part of it, that is still RUNNING there, and can be deleted."
        return self._fates.get(str(run.path), unknown)

    def _look_at_cpu(self) -> None:
        with self._lock:
            process = self._process
            if process is None:
                return
            if self._watch is None or self._watch.pid != process.pid:
                self._watch = _CpuWatch(process.pid)
            sample = self._watch.sample()
            if sample is None:
                return
            share, is_runnable = sample
            if self._gives_way and is_runnable and share < _STARVED_BELOW:
                # Only root can raise a priority again. The next sync process has the normal one.
                process.kill()
                self._last_progress = time.monotonic()
            elif share > _WORKING_ABOVE and (self._local or not self._has_loaded):
                # It is loading MLflow or working on a local database, so no store is at fault.
                self._last_progress = time.monotonic()

    def _tell(self, message: dict[str, object]) -> None:
        with self._lock:
            self._told.append(message)
            self._write(message)

    def _write(self, message: dict[str, object]) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):
                self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def _attend(self) -> None:
        for _ in range(_MAX_STARTS):
            with self._lock:
                if self._closed:
                    return
                self._gives_way, self._has_loaded = not self._finishing, False
                options = [] if self._gives_way else [NORMAL_PRIORITY]
                process = self._process = subprocess.Popen(
                    [*own_module("upload.sync_process"), *options],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=own_environment(),
                    # Ctrl-C must not end it: the interrupted run is yet to be shipped.
                    start_new_session=True,
                )
                for message in self._told:
                    self._write(message)
            with process:
                for line in process.stdout or ():
                    self._hear(json.loads(line))
            if process.returncode == 0 or self._closed:
                return
        self.problem = "the sync process keeps dying"

    def _hear(self, reply: dict[str, str]) -> None:
        self._has_loaded = True
        problem = reply.get("problem")
        if problem is None:
            self._last_progress = time.monotonic()
        elif problem != self.problem:
            if self.problem is None and not self._finishing:
                say(f"Cannot upload for now: {problem}. The job goes on.")
            self.problem, self.command = problem, reply["command"]
        if "remark" in reply:
            say(reply["remark"])
        if "fate" in reply:
            # A restarted sync process knows less about a run than the one that uploaded it.
            self._fates.setdefault(reply["run"], reply["fate"])


def may_write(uri: str) -> bool:
    """SQLite's locks do not hold between the nodes of a cluster."""
    return not (address.sqlite_path(uri) and slurm.on_compute_node())


def report_rejected(run: RunDir, cursor: Cursor) -> None:
    if cursor.rejected:
        say(
            f"MLflow rejected {cursor.rejected} of {run.header.name}'s records; see {run.rejected}."
        )
