"""The keeper: a small process between mltrace and a job, which lets no descendant outlive it.

It is a subreaper, so every orphan of the job becomes its child, whatever session the orphan has
made: its descendants are exactly the job. It talks to mltrace in JSON lines over a socket, whose
closing tells it that mltrace has died, even by SIGKILL.
"""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mltrace.process.spool import Spool
from mltrace.record import clock

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
# A process stuck in a driver does not die even of SIGKILL.
_KILL_PATIENCE_S = 10.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _send_signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _group(process: psutil.Process) -> int:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return 0


def _birth(process: psutil.Process) -> tuple[float, int]:
    return process.create_time(), process.pid


class Keeper:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._spec: dict[str, Any] = json.loads(channel.makefile("rb", buffering=0).readline())
        self._wakeup, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._sources = [self._wakeup, channel.fileno()]
        signal.set_wakeup_fd(notify)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._root = 0
        self._main: psutil.Process | None = None
        self._exit: dict[str, Any] = {}
        self._request: int | None = None
        self._hurry = False

    def _now(self) -> float:
        return clock.now(self._spec["clock_offset_s"])

    def _tell(self, **message: object) -> None:
        with suppress(OSError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def run(self) -> None:
        spec = self._spec
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        started = self._now()
        try:
            spool = Spool(Path(spec["log"]), Path(spec["arrivals"]), spec["clock_offset_s"])
            job = subprocess.Popen(
                spec["argv"],
                cwd=spec["cwd"],
                env=spec["env"],
                stdout=spool.inlet,
                stderr=spool.inlet,
                process_group=0,
                # Should the keeper itself be killed, a launcher can still stop its workers.
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        except (OSError, ValueError) as error:
            self._tell(error=str(error))
            return
        self._root = job.pid
        spool.start()
        self._tell(started=started)
        deadline = started + (spec["timeout_s"] or float("inf"))
        while self._reap() and not self._exit and self._request is None and self._now() < deadline:
            self._wait(min(deadline - self._now(), 3600))
        stopped = None if self._exit else "interrupted" if self._request else "timeout"
        survivors = self._stop_tree()
        spool.move()
        self._tell(
            **{"time": self._now(), **self._exit},
            stopped=stopped,
            survivors=survivors,
            dropped_bytes=spool.dropped_bytes,
        )

    def _wait(self, timeout_s: float) -> None:
        """Sleep until a child ends or somebody asks for a stop. Requests are signal numbers."""
        for source in select.select(self._sources, [], [], max(timeout_s, 0))[0]:
            try:
                numbers = os.read(source, 256)
            except ConnectionError:
                numbers = b""
            if not numbers:
                self._sources.remove(source)
                numbers = bytes([signal.SIGTERM])
            for number in numbers:
                if number != signal.SIGCHLD:
                    self._request = self._request or number
                    self._hurry |= number == signal.SIGKILL

    def _reap(self) -> bool:
        """Collect the children that have ended. False once no descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._root and not self._exit:
                self._exit = {"time": self._now(), "exit_code": os.waitstatus_to_exitcode(status)}

    def _stop_tree(self) -> list[int]:
        """Climb the ladder, then kill. Returns the pids that even that did not end."""
        polite = signal.SIGINT if self._request == signal.SIGINT else signal.SIGTERM
        ladder, grace_s = self._spec["signals"] or [polite], self._spec["grace_s"]
        began = time.monotonic()
        sent: set[tuple[int, int]] = set()
        while self._reap() and not self._hurry and (spent := time.monotonic() - began) < grace_s:
            number = ladder[int(spent / grace_s * len(ladder))]
            if self._exit and not self._spec["signals"] and spent > min(1, grace_s / 2):
                # A shell starts its background children with SIGINT ignored.
                number = signal.SIGTERM
            self._signal(number, sent)
            self._wait(_POLL_S)
        patience = time.monotonic() + _KILL_PATIENCE_S
        while self._reap():
            left = psutil.Process().children(recursive=True)
            if time.monotonic() > patience:
                return [process.pid for process in left]
            _send_signal(left, signal.SIGKILL)
            self._wait(_POLL_S)
        return []

    def _signal(self, number: int, sent: set[tuple[int, int]]) -> None:
        """Signal each child's group once, or while the main process lives perhaps only that.

        The command's own processes hear first, so that a launcher can stop its workers its own
        way. A process in another group hears only once it is orphaned.
        """
        heads = self._heads(psutil.Process())
        self._main = self._main or min(heads, key=_birth, default=None)
        if self._spec["main_only"] and self._main and self._main in heads:
            targets = {-self._main.pid: [self._main]}
        else:
            groups = {_group(head) for head in heads if (_group(head), number) not in sent}
            tree = psutil.Process().children(recursive=True) if groups else []
            members = [process for process in tree if not self._is_wrapper(process)]
            targets = {group: [p for p in members if _group(p) == group] for group in groups}
        for key, processes in targets.items():
            if (key, number) not in sent:
                sent.add((key, number))
                _send_signal(processes, number)
                _send_signal(processes, signal.SIGCONT)

    def _heads(self, parent: psutil.Process) -> list[psutil.Process]:
        """A process's children, looking through those that are a profiler's."""
        heads = []
        with suppress(psutil.Error):
            for child in parent.children():
                heads += self._heads(child) if self._is_wrapper(child) else [child]
        return heads

    def _is_wrapper(self, process: psutil.Process) -> bool:
        word = self._spec["wrapper_word"]
        try:
            # ncu starts the program through a helper of this name.
            return bool(word) and (word in process.cmdline() or "TreeLauncher" in process.name())
        except psutil.Error:
            return False


if __name__ == "__main__":
    with suppress(json.JSONDecodeError):  # mltrace died before it had said what to run.
        Keeper(socket.socket(fileno=int(sys.argv[1]))).run()
    # The spool's thread may be in the middle of a call.
    os._exit(0)
