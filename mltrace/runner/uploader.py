"""mltrace's side of the sync process: hand it runs, restart it, and wait for it boundedly."""

import json
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from mltrace.probes import slurm
from mltrace.process.supervised import own_environment, own_module
from mltrace.record.rundir import RunDir
from mltrace.report.console import say
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor

_MAX_STARTS = 5
# A local database does not hang, but other processes can keep it busy for a while.
_LOCAL_PATIENCE = 6


class Uploader:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._told: list[dict[str, object]] = []
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._local = True
        self._last_progress = 0.0
        self._thread = threading.Thread(target=self._attend, name="uploader", daemon=True)

    def add(self, run: RunDir, uri: str) -> None:
        self._local &= address.sqlite_path(uri) is not None
        self._tell({"run": str(run.path), "store": uri})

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
        self.start()
        if self._thread.ident is None:
            return
        self._tell({"finish": True})
        self._last_progress = time.monotonic()
        patience_s = wait_s * (_LOCAL_PATIENCE if self._local else 1)
        while self._thread.is_alive() and not cancelled():
            if time.monotonic() - self._last_progress > patience_s:
                self.problem = self.problem or f"the store did not answer within {patience_s:g} s"
                break
            self._thread.join(0.05)
        with self._lock:
            self._closed = True
            if self._process:
                self._process.kill()
        self._thread.join()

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
                process = self._process = subprocess.Popen(
                    own_module("runner.sync_process"),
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
                    self._hear(json.loads(line).get("problem"))
            if process.returncode == 0 or self._closed:
                return
        self.problem = "the sync process keeps dying"

    def _hear(self, problem: str | None) -> None:
        if problem is None:
            self._last_progress = time.monotonic()
        elif problem != self.problem:
            if self.problem is None and {"finish": True} not in self._told:
                say(f"Cannot upload for now: {problem}. The job goes on, and nothing is lost.")
            self.problem = problem


def may_write(uri: str) -> bool:
    """SQLite's locks do not hold between the nodes of a cluster."""
    return not (address.sqlite_path(uri) and slurm.on_compute_node())


def report_rejected(run: RunDir, cursor: Cursor) -> None:
    if cursor.rejected:
        say(
            f"MLflow rejected {cursor.rejected} of {run.header.name}'s records; see {run.rejected}."
        )
