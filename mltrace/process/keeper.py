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

from mltrace.process import tree
from mltrace.process.spool import Spool
from mltrace.record import clock

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
# A process stuck in a driver does not die even of SIGKILL.
_KILL_PATIENCE_S = 10.0
# Helpers such as `tee` and multiprocessing's resource tracker end by themselves just after the job.
_LINGER_S = 0.5
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _prepare_job() -> None:
    # Should the keeper itself be killed, a launcher can still stop its workers.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, tree.USER_SIGNALS)


def _group(process: psutil.Process) -> int:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return 0


def _birth(process: psutil.Process) -> tuple[float, int]:
    return process.create_time(), process.pid


class Keeper:
    def __init__(self, channel: socket.socket) -> None:
        # Only those that mltrace sends over the channel are passed on.
        signal.pthread_sigmask(signal.SIG_BLOCK, tree.USER_SIGNALS)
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
        self._suspend = False
        self._suspended_s = 0.0
        self._undelivered: set[int] = set()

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
                pass_fds=spec["descriptors"],
                preexec_fn=_prepare_job,
            )
        except (OSError, ValueError) as error:
            self._tell(error=str(error))
            return
        self._root = job.pid
        spool.start()
        self._tell(started=started)
        deadline = self._running_s() + (spec["timeout_s"] or float("inf"))
        while self._reap() and not (self._exit or self._request) and self._running_s() < deadline:
            self._wait(min(deadline - self._running_s(), 3600))
        stopped = None if self._exit else "interrupted" if self._request else "timeout"
        left_behind = self._left_behind() if self._exit else []
        survivors = self._stop_tree()
        spool.move()
        self._tell(
            **{"time": self._now(), **self._exit},
            stopped=stopped,
            survivors=survivors,
            left_behind=left_behind,
            undelivered=sorted(self._undelivered),
            dropped_bytes=spool.dropped_bytes,
        )

    def _running_s(self) -> float:
        """Return the time on a clock that stands still while the job is suspended."""
        return time.monotonic() - self._suspended_s

    def _wait(self, timeout_s: float) -> None:
        """Sleep until a child ends or a request comes, and for as long as the job is suspended."""
        self._serve(max(timeout_s, 0))
        if self._suspend:
            began = time.monotonic()
            suspended = tree.suspend_descendants(psutil.Process())
            while self._suspend:
                self._serve(None)
            # Children go first, so that no parent sees a child that is still stopped.
            tree.send_signal(reversed(suspended), signal.SIGCONT)
            self._suspended_s += time.monotonic() - began

    def _serve(self, timeout_s: float | None) -> None:
        """Take the requests that come within the time. Each is a signal's number."""
        for source in select.select(self._sources, [], [], timeout_s)[0]:
            try:
                numbers = os.read(source, 256)
            except ConnectionError:
                numbers = b""
            if not numbers:
                self._sources.remove(source)
                numbers = bytes([signal.SIGTERM])
            for number in numbers:
                if number in tree.USER_SIGNALS:
                    self._pass_on(number)
                elif number in (signal.SIGTSTP, signal.SIGCONT):
                    self._suspend = number == signal.SIGTSTP
                elif number != signal.SIGCHLD:
                    self._request = self._request or number
                    self._hurry |= number == signal.SIGKILL
                    self._suspend = False

    def _pass_on(self, number: int) -> None:
        receivers = tree.receivers(psutil.Process(), self._root, number, self._is_wrapper)
        tree.send_signal(receivers, number)
        if not receivers and not self._exit:
            self._undelivered.add(number)

    def _left_behind(self) -> list[str]:
        """Return the names of the processes that go on after the command has ended."""
        deadline = self._running_s() + min(_LINGER_S, self._spec["grace_s"])
        while self._reap() and not self._request and self._running_s() < deadline:
            self._wait(_POLL_S)
        return tree.names_of_descendants(psutil.Process()) if self._reap() else []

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
        began = self._running_s()
        sent: set[tuple[int, int]] = set()
        while self._reap() and not self._hurry and (spent := self._running_s() - began) < grace_s:
            number = ladder[int(spent / grace_s * len(ladder))]
            if self._exit and not self._spec["signals"] and spent > min(1, grace_s / 2):
                # A shell starts its background children with SIGINT ignored.
                number = signal.SIGTERM
            self._signal(number, sent)
            self._wait(_POLL_S)
        patience = self._running_s() + _KILL_PATIENCE_S
        while self._reap():
            left = psutil.Process().children(recursive=True)
            if self._running_s() > patience:
                return [process.pid for process in left]
            tree.send_signal(left, signal.SIGKILL)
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
            family = psutil.Process().children(recursive=True) if groups else []
            members = [process for process in family if not self._is_wrapper(process)]
            targets = {group: [p for p in members if _group(p) == group] for group in groups}
        for key, processes in targets.items():
            if (key, number) not in sent:
                sent.add((key, number))
                tree.send_signal(processes, number)
                tree.send_signal(processes, signal.SIGCONT)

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
