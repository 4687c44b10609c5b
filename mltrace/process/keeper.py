"""The keeper: a small process between mltrace and a job, which lets no descendant outlive it.

The keeper is a subreaper (see prctl(2)). Every orphan of the job becomes its child, even one that
has started a session of its own, so the keeper's descendants are exactly the job's processes.

It talks to mltrace over a socket:

1. mltrace sends the spec, a line of JSON that says what to run. `Supervised` builds it.
2. The keeper answers with a line of JSON that has either "started" or "error".
3. mltrace sends requests. Each is one byte: the number of a signal. SIGALRM extends the grace
   period, for a job that is saving.
4. If the spec says so, the keeper announces the time-out with a line that has "overdue". It holds
   its signals back until mltrace, which collects evidence meanwhile, requests the stop.
5. Once all the job's processes have ended, the keeper puts back the files that a trial has changed,
   and sends a line of JSON that says how the job ended. It then waits for another spec.

If the socket closes, mltrace has died, perhaps by SIGKILL. The keeper then stops the job. While it
has a job, its working directory is the run directory, by which `mltrace sync` finds it.
"""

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

from mltrace.process import originals, tree
from mltrace.process.spool import Spool
from mltrace.record import clock

_POLL_S = 0.05
# How long to keep sending SIGKILL. A process that is stuck in a driver does not die even of that.
_KILL_TIMEOUT_S = 10.0
# How long to wait for helpers that end by themselves just after the job, such as `tee` and
# multiprocessing's resource tracker.
_LINGER_S = 0.5
# The longest that a job runs past its time-out while mltrace collects evidence.
_EVIDENCE_S = 20.0
# The grace period stands still for this long after each request to extend it.
_EXTENSION_S = 2.0
_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _prepare_job() -> None:
    """Set up the job's process, between fork and exec."""
    # If the keeper itself is killed, a launcher gets SIGTERM and can still stop its workers.
    tree.signal_when_parent_dies(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, tree.USER_SIGNALS)


def _group_of(process: psutil.Process) -> int:
    """Return the id of a process's group, or 0 if the process has ended."""
    try:
        return os.getpgid(process.pid)
    except OSError:
        return 0


class Keeper:
    """Keeps one job. `signals` is a pipe that gets the number of each signal to this process."""

    def __init__(self, channel: socket.socket, signals: int, spec: dict[str, Any]) -> None:
        self._channel, self._spec = channel, spec
        self._request_sources = [signals, channel.fileno()]
        # The process that the keeper started, and its "time" and "exit_code" once it has ended.
        self._command_pid = 0
        self._exit: dict[str, Any] = {}
        # The job's main process. Under a profiler, that is not the one that the keeper started.
        self._main: psutil.Process | None = None
        # The first signal that asked for the job to be stopped.
        self._stop_request: int | None = None
        self._kill_requested = False
        self._suspend_requested = False
        self._suspended_s = self._extended_until = 0.0
        # The user signals for which there was no process to receive them.
        self._undelivered: set[int] = set()

    def _unix_time(self) -> float:
        return clock.now(self._spec["clock_offset_s"])

    def _job_clock(self) -> float:
        """Return the seconds on a clock that stands still while the job is suspended."""
        return time.monotonic() - self._suspended_s

    def _reply(self, **message: object) -> None:
        # mltrace may have died.
        with suppress(OSError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def run(self) -> None:
        """Start the job, wait for it, stop whatever is left of it, and report to mltrace."""
        spec = self._spec
        kept = spec["originals"] and Path(spec["originals"])
        try:
            os.chdir(spec["run"])
            claim = kept and originals.claim(kept)
            started = self._unix_time()
            spool = Spool(Path(spec["log"]), Path(spec["arrivals"]), spec["clock_offset_s"])
            # The variable keeps the Popen alive. Its finalizer could take the exit status.
            job = subprocess.Popen(
                spec["argv"],
                cwd=spec["cwd"],
                env=spec["env"],
                stdout=spool.write_end,
                stderr=spool.write_end,
                process_group=0,
                pass_fds=spec["descriptors"],
                preexec_fn=_prepare_job,
            )
        except (OSError, ValueError) as error:
            self._reply(error=str(error))
            return
        self._command_pid = job.pid
        spool.start()
        self._reply(started=started)
        stopped = self._wait_for_command()
        left_behind = self._names_left_behind() if self._exit else []
        survivors = self._stop_descendants()
        # The process is reaped already, so Popen must not wait for its pid later.
        job.returncode = 0
        spool.close()
        os.chdir("/")
        if claim:
            claim.close()
        self._reply(
            **(self._exit or {"time": self._unix_time()}),
            stopped=stopped,
            survivors=survivors,
            left_behind=left_behind,
            undelivered=sorted(self._undelivered),
            dropped_bytes=spool.dropped_bytes,
            on_files=originals.put_back(kept) if kept else [],
        )

    def _wait_for_command(self) -> str | None:
        """Return None once the command has ended by itself, or else why it must be stopped."""
        deadline = self._job_clock() + (self._spec["timeout_s"] or float("inf"))
        while self._reap() and not self._exit:
            if self._stop_request:
                return "interrupted"
            if self._job_clock() >= deadline:
                if self._spec["announces_timeout"]:
                    self._await_evidence()
                return "timeout"
            # select() cannot take an infinite time-out.
            self._wait(min(deadline - self._job_clock(), 3600))
        return None

    def _await_evidence(self) -> None:
        self._reply(overdue=True)
        deadline = self._job_clock() + _EVIDENCE_S
        while self._reap() and not (self._exit or self._stop_request):
            if self._job_clock() >= deadline:
                return
            self._wait(deadline - self._job_clock())

    def _wait(self, timeout_s: float) -> None:
        """Sleep until a child ends, a request comes or the time is up.

        If the request is to suspend the job, do that, and return only once the job runs again.
        """
        self._handle_requests(max(timeout_s, 0))
        if self._suspend_requested:
            began = time.monotonic()
            suspended = tree.suspend_descendants(psutil.Process())
            while self._suspend_requested:
                self._handle_requests(None)
            # Children go first, so that no parent sees a child that is still stopped.
            tree.send_signal(reversed(suspended), signal.SIGCONT)
            self._suspended_s += time.monotonic() - began

    def _handle_requests(self, timeout_s: float | None) -> None:
        """Wait for requests from mltrace or signals to the keeper, and handle those that came."""
        for source in select.select(self._request_sources, [], [], timeout_s)[0]:
            try:
                numbers = os.read(source, 256)
            except ConnectionError:
                numbers = b""
            if not numbers:
                # The socket has closed, so mltrace has died.
                self._request_sources.remove(source)
                numbers = bytes([signal.SIGTERM])
            for number in numbers:
                if number in tree.USER_SIGNALS:
                    self._pass_on(number)
                elif number in (signal.SIGTSTP, signal.SIGCONT):
                    self._suspend_requested = number == signal.SIGTSTP
                elif number == signal.SIGALRM:
                    self._extended_until = self._job_clock() + _EXTENSION_S
                # SIGCHLD only ends the sleep. Any other signal asks for the job to be stopped.
                elif number != signal.SIGCHLD:
                    self._stop_request = self._stop_request or number
                    self._kill_requested |= number == signal.SIGKILL
                    self._suspend_requested = False

    def _pass_on(self, number: int) -> None:
        """Send a user signal to the job's processes that it is meant for."""
        receivers = tree.receivers(psutil.Process(), self._command_pid, number, self._is_profiler)
        tree.send_signal(receivers, number)
        if not receivers and not self._exit:
            self._undelivered.add(number)

    def _names_left_behind(self) -> list[str]:
        """Return the names of the processes that keep running after the command has ended."""
        deadline = self._job_clock() + min(_LINGER_S, self._spec["grace_s"])
        while self._reap() and not self._stop_request and self._job_clock() < deadline:
            self._wait(_POLL_S)
        return tree.names_of_descendants(psutil.Process()) if self._reap() else []

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._command_pid and not self._exit:
                exit_code = os.waitstatus_to_exitcode(status)
                self._exit = {"time": self._unix_time(), "exit_code": exit_code}

    def _stop_descendants(self) -> list[int]:
        """Send the stop signals one after another over the grace period, and then SIGKILL.

        Return the pids of the processes that even SIGKILL did not end.
        """
        default = signal.SIGINT if self._stop_request == signal.SIGINT else signal.SIGTERM
        signals, grace_s = self._spec["signals"] or [default], self._spec["grace_s"]
        spent_s = 0.0
        sent: set[tuple[int, int]] = set()
        while self._reap() and not self._kill_requested and spent_s < grace_s:
            number = signals[int(spent_s / grace_s * len(signals))]
            if self._exit and not self._spec["signals"] and spent_s > min(1, grace_s / 2):
                # What outlives the command may ignore SIGINT, as a shell's background children do.
                number = signal.SIGTERM
            began = self._job_clock()
            self._send_stop_signal(number, sent)
            self._wait(_POLL_S)
            spent_s += max(self._job_clock() - max(began, self._extended_until), 0)
        deadline = self._job_clock() + _KILL_TIMEOUT_S
        while self._reap():
            remaining = psutil.Process().children(recursive=True)
            if self._job_clock() > deadline:
                return [process.pid for process in remaining]
            tree.send_signal(remaining, signal.SIGKILL)
            self._wait(_POLL_S)
        return []

    def _send_stop_signal(self, number: int, sent: set[tuple[int, int]]) -> None:
        """Send a signal to the process group of each of the keeper's children.

        So the command's own group gets it first, and a launcher can stop its workers in its own
        way. A process in another group gets it only once it is an orphan, and thus a child of the
        keeper. With "main_only", only the main process gets it for as long as that lives.

        `sent` holds the pairs of a group and a signal that are done, so that none is sent twice.
        """
        children = tree.without_launchers(tree.children(psutil.Process()), self._is_profiler)
        # The main process is the oldest child at the time of the first signal.
        if children and self._main is None:
            self._main = min(children, key=lambda child: (child.create_time(), child.pid))
        if self._spec["main_only"] and self._main and self._main in children:
            # The negative key cannot be confused with the id of the main process's group.
            targets = {-self._main.pid: [self._main]}
        else:
            groups = {group for group in map(_group_of, children) if (group, number) not in sent}
            descendants = psutil.Process().children(recursive=True) if groups else []
            members = [process for process in descendants if not self._is_profiler(process)]
            targets = {group: [p for p in members if _group_of(p) == group] for group in groups}
        for key, processes in targets.items():
            if (key, number) not in sent:
                sent.add((key, number))
                tree.send_signal(processes, number)
                # A stopped process handles the signal only once it runs again.
                tree.send_signal(processes, signal.SIGCONT)

    def _is_profiler(self, process: psutil.Process) -> bool:
        """Return whether a process belongs to a profiler. See `Command.profiler_argument`."""
        word = self._spec["profiler_argument"]
        try:
            # ncu starts the program through a helper process named TreeLauncher.
            return bool(word) and (word in process.cmdline() or "TreeLauncher" in process.name())
        except psutil.Error:
            return False


def _next_spec(channel: socket.socket) -> dict[str, Any] | None:
    """Wait for a spec, and leave the requests after it unread. Return None if mltrace has ended."""
    line = b""
    while not line.endswith(b"}\n"):
        if not (waiting := channel.recv(1 << 16, socket.MSG_PEEK)):
            return None
        line += channel.recv(waiting.find(b"\n") + 1 or len(waiting))
    # What comes before the spec are requests that were too late for the previous job.
    return dict(json.loads(line[line.index(b"{") :]))


def _serve(channel: socket.socket) -> None:
    # A scheduler may send a user signal to every process. The job must get it only once, so the
    # keeper passes on only those that mltrace sends as requests.
    signal.pthread_sigmask(signal.SIG_BLOCK, tree.USER_SIGNALS)
    tree.adopt_orphans()
    # Python writes the number of each signal that the keeper gets to this pipe. Signals then look
    # just like mltrace's requests, and their handlers have nothing to do.
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in _HANDLED_SIGNALS:
        signal.signal(number, lambda *_: None)
    while spec := _next_spec(channel):
        # The signals so far were not meant for this job.
        with suppress(BlockingIOError):
            os.read(signals, 1 << 16)
        Keeper(channel, signals, spec).run()


if __name__ == "__main__":
    with suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
