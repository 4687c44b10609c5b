"""mltrace's side of a keeper: start a command, ask it to stop, learn how it ended."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil

from mltrace.process import descriptors
from mltrace.process.command import Command, Stop
from mltrace.record import clock
from mltrace.record.journal import Ended
from mltrace.record.rundir import RunDir

# Set for the keeper and the job, whose processes it identifies if the keeper is killed.
RUN_DIR_VARIABLE = "MLTRACE_RUN_DIR"


def own_module(name: str) -> list[str]:
    """The command for a helper process. -P keeps the user's files from shadowing our imports."""
    return [sys.executable, "-P", "-m", f"mltrace.{name}"]


def own_environment() -> dict[str, str]:
    """Lets a helper find this copy of mltrace, and spares it a pool of BLAS threads."""
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), env.get("PYTHONPATH")]))
    return env


class StartError(Exception):
    """The command could not be started."""


class Supervised:
    _running: ClassVar[set["Supervised"]] = set()

    def __init__(
        self, command: Command, run: RunDir, log_path: Path, takes_user_signals: bool = True
    ) -> None:
        self.takes_user_signals = takes_user_signals
        # When each suspension began and ended. One that still lasts has no end.
        self._suspensions: list[tuple[float, float | None]] = []
        self._run = run
        self._ended: Ended | None = None
        self._grace_s = command.stop.grace_s
        self._channel, theirs = socket.socketpair()
        self._replies = self._channel.makefile("rb", buffering=0)
        marker = {RUN_DIR_VARIABLE: str(run.path)}
        log_path.touch()
        inherited = descriptors.inherited()
        with theirs:
            self._keeper = subprocess.Popen(
                [*own_module("process.keeper"), str(theirs.fileno())],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=own_environment() | marker,
                pass_fds=[theirs.fileno(), *inherited],
                start_new_session=True,
            )
        spec = {
            "argv": descriptors.reachable_by_workers(command.argv, self._keeper.pid),
            "cwd": str(command.cwd),
            "env": command.environment(os.environ) | marker,
            "descriptors": inherited,
            "timeout_s": command.timeout_s,
            "signals": command.stop.signals,
            "grace_s": command.stop.grace_s,
            "main_only": command.stop.main_only,
            "wrapper_word": command.wrapper_word,
            "log": str(log_path),
            "arrivals": str(run.arrivals_of(log_path)),
            "clock_offset_s": clock.OFFSET_S,
        }
        self._channel.sendall(json.dumps(spec).encode() + b"\n")
        self._running.add(self)
        reply = self._reply()
        if "started" not in reply:
            self._close()
            raise StartError(reply.get("error", "its keeper process died"))
        self.started: float = reply["started"]
        # What went amiss, beside how the command ended.
        self.notes = [
            f"{path} is a pipe that an earlier run was given too, so this run got only what was "
            "left in it. Give a file instead."
            for path in descriptors.pipes_given_again(command.argv)
        ]

    @classmethod
    def running(cls) -> list["Supervised"]:
        """Return this process's commands that have not ended."""
        return list(cls._running)

    @property
    def keeper_pid(self) -> int:
        return self._keeper.pid

    def stop(self, because_of: int) -> None:
        """Begin the ladder because of that signal. SIGKILL skips the ladder."""
        self._request(because_of)

    def pass_on(self, user_signal: int) -> None:
        self._request(user_signal)

    def suspend(self) -> None:
        self._suspensions.append((clock.now(), None))
        self._request(signal.SIGTSTP)

    def resume(self) -> None:
        self._suspensions[-1] = (self._suspensions[-1][0], clock.now())
        self._request(signal.SIGCONT)

    @property
    def suspensions(self) -> list[tuple[float, float]]:
        """Return the start and the end of each time that the command stood still."""
        last = self._ended.time if self._ended else clock.now()
        spans = ((max(a, self.started), min(b or last, last)) for a, b in self._suspensions)
        return [(start, end) for start, end in spans if start < end]

    @property
    def suspended_s(self) -> float:
        return sum(end - start for start, end in self.suspensions)

    def _request(self, number: int) -> None:
        with suppress(OSError):
            self._channel.sendall(bytes([number]))

    def wait(self, timeout_s: float) -> Ended | None:
        """How the command ended, once all its descendants have too."""
        if self._ended is None and select.select([self._channel], [], [], timeout_s)[0]:
            self._ended = self._collect()
        return self._ended

    def _collect(self) -> Ended:
        reply = self._reply()
        self._close()
        if not reply:
            stop_strays(self._run, self._grace_s)
            return Ended(clock.now(), None, "error", "its keeper process was killed")
        if reply["left_behind"]:
            self.notes.append(_note_on_left_behind(reply["left_behind"]))
        for number in reply["undelivered"]:
            name = signal.Signals(number).name
            self.notes.append(f"{name} was not passed on, as the launcher had no worker then.")
        if survivors := reply["survivors"]:
            self.notes.append(f"Processes {survivors} outlived SIGKILL; a driver may hold them.")
        if dropped := reply["dropped_bytes"]:
            self.notes.append(f"The log lacks {dropped:,} bytes of output, as the disk was full.")
        return Ended(reply["time"], reply.get("exit_code"), reply["stopped"])

    def _reply(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._replies.readline()))
        except (ValueError, OSError):
            return {}

    def _close(self) -> None:
        self._running.discard(self)
        self._replies.close()
        self._channel.close()
        self._keeper.wait()


def _note_on_left_behind(names: list[str]) -> str:
    counts = Counter(names).most_common()
    listed = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts)
    return (
        f"The command ended and left background processes running, which mltrace killed: {listed}. "
        "If their work matters, wait for them in the command."
    )


def strays(run: RunDir) -> list[psutil.Process]:
    """The living processes, other than this one's ancestry, that were started for a run."""
    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(RUN_DIR_VARIABLE) == str(run.path)
        and process.pid not in ours
    ]


def stop_strays(run: RunDir, grace_s: float) -> None:
    """For a job that has lost its keeper."""
    for number, patience_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, 5)):
        left = strays(run)
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(number)
                process.resume()
        deadline = time.monotonic() + patience_s
        while any(map(_alive, left)) and time.monotonic() < deadline:
            time.sleep(0.05)


def await_abandoned(run: RunDir) -> None:
    """After mltrace's death: let the keeper finish its ladder, or do its work if it died too."""
    keepers = []
    for process in strays(run):
        with suppress(psutil.Error):
            if "mltrace.process.keeper" in process.cmdline():
                keepers.append(process)
    while any(map(_alive, keepers)):
        time.sleep(0.05)
    stop_strays(run, Stop().grace_s)


def _alive(process: psutil.Process) -> bool:
    # Where pid 1 reaps nobody, as in many containers, a dead orphan stays a zombie for good.
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
