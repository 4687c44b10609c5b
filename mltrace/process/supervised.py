"""Run a command under a keeper: start it, ask for it to be stopped, and learn how it ended.

This is mltrace's side of the protocol that keeper.py describes. The functions at the end clean up
after a keeper, or an mltrace, that was killed.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import psutil

from mltrace.process import descriptors, originals, tree
from mltrace.process.command import Command, Stop
from mltrace.record import clock
from mltrace.record.journal import Ended
from mltrace.record.rundir import RunDir

# The job gets this. If the keeper is killed, it identifies the job's processes.
RUN_DIR_VARIABLE = "MLTRACE_RUN_DIR"


def helper_command(name: str) -> list[str]:
    """Return the command that runs one of mltrace's modules as a helper process.

    -P keeps the files in the user's working directory from shadowing our imports.
    """
    return [sys.executable, "-P", "-m", f"mltrace.{name}"]


def helper_environment() -> dict[str, str]:
    """Return a helper's environment: it imports this copy of mltrace, and has no BLAS threads."""
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    package_parent = Path(__file__).parents[2]
    if package_parent.name not in ("site-packages", "dist-packages"):
        env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(package_parent), env.get("PYTHONPATH")])
        )
    return env


def run_helper(name: str, *arguments: str, **options: Any) -> str | None:
    """Run a helper to its end, with subprocess.run's `options`. Return why it failed, or None."""
    command = [*helper_command(name), *arguments]
    env = helper_environment()
    process = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    if process.returncode == 0:
        return None
    return process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"


class StartError(Exception):
    """The command could not be started."""


class _KeeperProcess:
    """A keeper, which waits for a spec. Starting one takes longer than a short job does."""

    # Within `keepers_reused`: those that have no job.
    idle: ClassVar[list["_KeeperProcess"] | None] = None

    def __init__(self) -> None:
        self.channel, keeper_end = socket.socketpair()
        # In a session of its own, the keeper gets no signal that is sent to mltrace's group.
        with keeper_end:
            self.process = subprocess.Popen(
                [*helper_command("process.keeper"), str(keeper_end.fileno())],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=helper_environment(),
                pass_fds=[keeper_end.fileno(), *descriptors.inherited()],
                start_new_session=True,
            )

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()

    @classmethod
    def take(cls) -> "_KeeperProcess":
        with suppress(IndexError):
            keeper = (cls.idle or []).pop()
            if keeper.process.poll() is None:
                return keeper
            keeper.end()
        return cls()


@contextmanager
def keepers_reused() -> Iterator[None]:
    """Start a keeper now for the first job, and let each keeper take a later job of the block."""
    if _KeeperProcess.idle is not None:
        yield
        return
    idle = _KeeperProcess.idle = [_KeeperProcess()]
    try:
        yield
    finally:
        _KeeperProcess.idle = None
        for keeper in idle:
            keeper.end()


class Supervised:
    """A command that runs under a keeper. Creating one starts it, or raises StartError."""

    _running: ClassVar[set["Supervised"]] = set()

    def __init__(
        self,
        command: Command,
        run: RunDir,
        log_path: Path,
        takes_user_signals: bool = True,
        announces_timeout: bool = False,
        shares_keeper: bool = False,
    ) -> None:
        """With `announces_timeout`, the time-out sets `is_overdue`, and then waits for `stop`.

        With `shares_keeper`, the keeper outlives the command, and the caller must `release` it.
        """
        self.is_overdue = self.is_stopping = False
        self.takes_user_signals = takes_user_signals
        # When each suspension began and ended. The end is infinite while it lasts.
        self._suspensions: list[tuple[float, float]] = []
        self._run = run
        self._ended: Ended | None = None
        self._grace_s = command.stop.grace_s
        log_path.touch()
        self._shares_keeper = shares_keeper
        self._keeper = _KeeperProcess.take() if shares_keeper else _KeeperProcess()
        self.keeper_pid = self._keeper.process.pid
        # This copy is closed when the command has ended, so no request can reach a later one.
        self._channel = self._keeper.channel.dup()
        self._replies = self._channel.makefile("rb", buffering=0)
        spec = {
            "run": str(run.path),
            "argv": descriptors.reachable_by_workers(command.argv, self.keeper_pid),
            "cwd": str(command.cwd.absolute()),
            "env": command.environment(os.environ) | {RUN_DIR_VARIABLE: str(run.path)},
            "descriptors": descriptors.inherited(),
            "timeout_s": command.timeout_s,
            "announces_timeout": announces_timeout,
            # This adds "signals", "grace_s" and "main_only".
            **asdict(command.stop),
            "profiler_argument": command.profiler_argument,
            "originals": command.originals and str(command.originals),
            "log": str(log_path),
            "arrivals": str(run.arrivals_of(log_path)),
            "clock_offset_s": clock.OFFSET_S,
        }
        self._channel.sendall(json.dumps(spec).encode() + b"\n")
        self._running.add(self)
        reply = self._read_reply()
        if "started" not in reply:
            self._close(is_clean=False)
            raise StartError(reply.get("error", "its keeper process died"))
        self.started: float = reply["started"]
        # Problems to tell the user about, apart from how the command ended.
        self.notes = [
            f"{path} is a pipe that an earlier run was given too, so this run got only what was "
            "left in it. Give a file instead."
            for path in descriptors.pipes_given_again(command.argv)
        ]

    @classmethod
    def running(cls) -> list["Supervised"]:
        """Return this process's commands that have not ended."""
        return list(cls._running)

    def stop(self, because_of: int) -> None:
        """Have the keeper stop the command, because mltrace got that signal.

        The command gets the signals of its `Stop`. If the reason is SIGKILL, it is killed at once.
        """
        self.is_stopping = True
        self._request(because_of)

    def pass_on(self, user_signal: int) -> None:
        self._request(user_signal)

    def extend_grace(self) -> None:
        """Have the keeper send no further stop signal for the next seconds."""
        self._request(signal.SIGALRM)

    def suspend(self) -> None:
        self._suspensions.append((clock.now(), float("inf")))
        self._request(signal.SIGTSTP)

    def resume(self) -> None:
        start, _ = self._suspensions[-1]
        self._suspensions[-1] = (start, clock.now())
        self._request(signal.SIGCONT)

    @property
    def suspensions(self) -> list[tuple[float, float]]:
        """Return the start and the end of each suspension, cut to the command's lifetime."""
        last = self._ended.time if self._ended else clock.now()
        spans = [(max(start, self.started), min(end, last)) for start, end in self._suspensions]
        return [(start, end) for start, end in spans if start < end]

    @property
    def suspended_s(self) -> float:
        return sum(end - start for start, end in self.suspensions)

    def running_s(self) -> float:
        """Return the seconds since the command started, without its suspensions."""
        return clock.now() - self.started - self.suspended_s

    def _request(self, number: int) -> None:
        # The keeper may have ended already.
        with suppress(OSError):
            self._channel.sendall(bytes([number]))

    def wait(self, timeout_s: float) -> Ended | None:
        """Return how the command ended, or None if it or a descendant still runs after the wait."""
        if self._ended is None and select.select([self._channel], [], [], timeout_s)[0]:
            reply = self._read_reply()
            if "overdue" in reply:
                self.is_overdue = True
            else:
                self._ended = self._collect(reply)
        return self._ended

    def _collect(self, reply: dict[str, Any]) -> Ended:
        """Take the keeper's final report, and turn the problems in it into notes."""
        self._close(is_clean=bool(reply) and not reply["survivors"])
        if not reply:
            stop_strays(self._run, self._grace_s)
            self.notes += put_back_originals(self._run)
            return Ended(clock.now(), None, "error", "its keeper process was killed")
        counts = Counter(reply["left_behind"]).most_common()
        if counts:
            listed = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in counts)
            self.notes.append(
                "The command ended and left background processes running, which mltrace killed: "
                f"{listed}. If their work matters, wait for them in the command."
            )
        for number in reply["undelivered"]:
            name = signal.Signals(number).name
            self.notes.append(f"{name} was not passed on, as the launcher had no worker then.")
        if survivors := reply["survivors"]:
            self.notes.append(f"Processes {survivors} outlived SIGKILL; a driver may hold them.")
        if dropped := reply["dropped_bytes"]:
            self.notes.append(f"The log lacks {dropped:,} bytes of output, as the disk was full.")
        self.notes += reply["on_files"]
        return Ended(reply["time"], reply.get("exit_code"), reply["stopped"])

    def _read_reply(self) -> dict[str, Any]:
        """Read the keeper's next message. It is empty if the keeper has died."""
        try:
            return dict(json.loads(self._replies.readline()))
        except (ValueError, OSError):
            return {}

    def _close(self, is_clean: bool) -> None:
        self._running.discard(self)
        self._replies.close()
        self._channel.close()
        if not (is_clean and self._shares_keeper):
            self._keeper.end()

    def release(self) -> None:
        """Let another job have the keeper, once nothing looks at its descendants any more."""
        assert self._ended
        if _KeeperProcess.idle is None:
            self._keeper.end()
        else:
            _KeeperProcess.idle.append(self._keeper)


def strays(run: RunDir) -> list[psutil.Process]:
    """Return the living processes that were started for a run, except this one and its parents."""
    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(RUN_DIR_VARIABLE) == str(run.path)
        and process.pid not in ours
    ]


def stop_strays(run: RunDir, grace_s: float) -> None:
    """Stop a job that has lost its keeper: with SIGTERM, and after the grace period SIGKILL."""
    for number, timeout_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, 5)):
        left = strays(run)
        tree.send_signal(left, number)
        # A suspended process handles the signal only once it runs again.
        tree.send_signal(left, signal.SIGCONT)
        _wait_until_ended(left, timeout_s)


def put_back_originals(run: RunDir) -> list[str]:
    """Do for a keeper that was killed what it would have done last, and return the notes."""
    folders = dict.fromkeys([run.originals, run.sweep_or_self.originals])
    return [note for each in folders for note in originals.put_back(each, run.last_sign_of_life())]


def await_abandoned(run: RunDir) -> None:
    """Wait for the job of a dead mltrace to be stopped. If its keeper died too, stop it here."""
    while any(
        p.info["cwd"] == str(run.path) and "mltrace.process.keeper" in (p.info["cmdline"] or ())
        for p in psutil.process_iter(["cwd", "cmdline"])
    ):
        time.sleep(0.1)
    stop_strays(run, Stop().grace_s)


def _wait_until_ended(processes: list[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    # Where pid 1 reaps nobody, as in many containers, a dead orphan stays a zombie forever.
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
