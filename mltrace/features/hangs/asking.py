"""Ask a job's processes where they are, without harming them.

There are three sources. Each one is for the processes that the one before it cannot reach:

1. The observer's thread (inside/responder.py), in a process that has imported torch.
2. py-spy, if it is installed and may trace the process. It also gives the frames in C.
3. faulthandler, which inside/site/sitecustomize.py registers for SIGURG in every Python process.
"""

import ctypes
import os
import platform
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from mltrace.features.hangs.stacks import ProcessState, Trigger, read_faulthandler, read_py_spy
from mltrace.runner.observer import socket_address

_ANSWER_S = 1.5
_PY_SPY_S = 2.5
_DUMP_S = 1.0
# A process's use of the CPU is measured for at least this long.
_CPU_S = 0.2
_PAUSE_S = 0.02
_MAX_THREADS, _MAX_PY_SPIES = 256, 8
# The number of the system call that signals one thread. Older C libraries have no function for it.
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}


def _ask_thread(run_name: str, state: ProcessState, deadline: float) -> None:
    answer = b""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(_ANSWER_S)
            connection.connect(socket_address(state.pid, run_name))
            connection.sendall(b"{}\n")
            state.has_torch = True
            while True:
                # A process that has begun to answer gets more time, as it may have much to say.
                connection.settimeout(_ANSWER_S if answer else max(deadline - time.monotonic(), 0))
                data = connection.recv(1 << 20)
                if not data:
                    break
                answer += data
        except (TimeoutError, BlockingIOError):
            state.is_silent = not answer
        except OSError:
            # The process has no such thread, or has just ended.
            pass
    state.add_answer(answer, time.time())


def _ask_py_spy(program: str, state: ProcessState, deadline: float) -> None:
    # py-spy pauses a process to read its frames in C, and cannot pause one that is stopped already.
    mode = "--nonblocking" if state.status == psutil.STATUS_STOPPED else "--native"
    command = [program, "dump", "--json", mode, "--pid", str(state.pid)]
    left_s = deadline - time.monotonic()
    if left_s > 0:
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            done = subprocess.run(command, capture_output=True, timeout=left_s, check=True)
            threads, state.native = read_py_spy(done.stdout, state.pid)
            state.threads = state.threads or threads


def _dump_file(pid: int) -> Path | None:
    """Return the file that faulthandler writes to, if the process still has it open."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if link.readlink().name.startswith(f"mltrace-stacks-{pid}-"):
                    return link
    return None


def _ask_faulthandler(state: ProcessState, deadline: float) -> None:
    path = _dump_file(state.pid)
    if path is None or platform.machine() not in _TGKILL:
        return
    is_stopped = state.status == psutil.STATUS_STOPPED
    with suppress(OSError), path.open("rb") as file:
        file.seek(0, os.SEEK_END)
        # The main thread itself must take the signal, so that it stands still during the dump.
        ctypes.CDLL(None).syscall(_TGKILL[platform.machine()], state.pid, state.pid, signal.SIGURG)
        if is_stopped:
            os.kill(state.pid, signal.SIGCONT)
        dump = b""
        # The dump has no mark at its end. It is complete once it no longer grows.
        while time.monotonic() < deadline:
            time.sleep(_PAUSE_S * 5 if dump else _PAUSE_S)
            data = file.read()
            if dump and not data:
                break
            dump += data
        state.threads = read_faulthandler(dump.decode(errors="replace"))
        if is_stopped:
            os.kill(state.pid, signal.SIGSTOP)


def _may_signal(state: ProcessState, trigger: Trigger) -> bool:
    """Return whether to use faulthandler on a process.

    It can crash on a stack that is changing. So while the job is meant to go on, it is used only
    on a process that sleeps or never releases the GIL. A stopped process is left alone then too,
    because it would have to be continued.
    """
    if trigger.ends_job:
        return True
    if state.status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return False
    is_waiting = state.status == psutil.STATUS_SLEEPING and not state.cpu_pct
    return state.is_silent or (is_waiting and not trigger.is_routine)


def _for_each(
    states: list[ProcessState],
    ask: Callable[[ProcessState, float], None],
    limit_s: float,
    at_once: int = _MAX_THREADS,
) -> None:
    deadline = time.monotonic() + limit_s
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(lambda state: ask(state, deadline), states))


def _set_ranks(processes: dict[psutil.Process, ProcessState], known: dict[int, int]) -> None:
    """Mark each rank's main process. Its children have inherited the variable RANK."""
    taken = {known[process.pid] for process in processes if process.pid in known}
    for process, state in processes.items():
        with suppress(psutil.Error):
            variable = process.environ().get("RANK", "")
            is_new = variable.isdecimal() and int(variable) not in taken
            if state.pid in known:
                state.rank = known[state.pid]
            elif is_new and (state.name.startswith("python") or _dump_file(state.pid)):
                state.rank = int(variable)
                taken.add(state.rank)


def collect(
    keeper_pid: int, run_name: str, ranks: dict[int, int], trigger: Trigger
) -> list[ProcessState]:
    """Return the state of each of a job's processes. `ranks` has the known ranks, by pid."""
    began = time.monotonic()
    processes: dict[psutil.Process, ProcessState] = {}
    with suppress(psutil.Error):
        # Parents come before their children.
        for process in psutil.Process(keeper_pid).children(recursive=True):
            with suppress(psutil.Error):
                process.cpu_percent()
                state = ProcessState(process.pid, process.ppid(), process.name(), process.status())
                if state.status != psutil.STATUS_ZOMBIE:
                    processes[process] = state
    _set_ranks(processes, ranks)
    # The CPU is measured before any question, since answering takes CPU time too.
    time.sleep(max(began + _CPU_S - time.monotonic(), 0))
    for process, state in processes.items():
        with suppress(psutil.Error):
            state.cpu_pct = process.cpu_percent()
    states = sorted(processes.values(), key=lambda state: (state.rank is None, state.rank))
    _for_each(states, partial(_ask_thread, run_name), _ANSWER_S)
    py_spy = shutil.which("py-spy")
    if py_spy and not trigger.is_routine:
        # The processes that gave no answer come first, in case time runs out.
        silent_first = sorted(states, key=lambda state: not state.is_silent)
        _for_each(silent_first, partial(_ask_py_spy, py_spy), _PY_SPY_S, _MAX_PY_SPIES)
    # This is last, because the ranks that wait for a stopped process go on once that is continued.
    left = [state for state in states if not state.threads and _may_signal(state, trigger)]
    _for_each(left, _ask_faulthandler, _DUMP_S)
    return states
