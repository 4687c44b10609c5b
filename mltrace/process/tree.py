"""Work on a job's tree of processes: suspend it, or choose the processes that get a signal.

Any process can end at any moment, so one that has gone is skipped and is not an error.
"""

import ctypes
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from psutil import Process

# The keeper passes these on to the job. Slurm and people use them to ask for a checkpoint.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(run|launch)")
# Suspending gives up after this many rounds. A process that cannot be stopped, such as one of
# another user, may keep starting new ones.
_MAX_ROUNDS = 20
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


ProcessTest = Callable[[Process], bool]


def signal_when_parent_dies(number: int) -> None:
    """Have the kernel send this process a signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def adopt_orphans() -> None:
    """Make this process the parent of every descendant whose own parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def send_signal(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def children(parent: Process) -> list[Process]:
    try:
        return parent.children()
    except psutil.Error:
        return []


def without_launchers(processes: list[Process], is_launcher: ProcessTest) -> list[Process]:
    """Return the processes, with each launcher replaced by the programs that it has started."""
    programs = []
    for process in processes:
        if is_launcher(process):
            programs += without_launchers(children(process), is_launcher)
        else:
            programs.append(process)
    return programs


def names_of_descendants(root: Process) -> list[str]:
    """Return the names of the descendants that are alive."""
    names = []
    for process in root.children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                names.append(process.name())
    return names


def suspend_descendants(root: Process) -> list[Process]:
    """Stop every descendant that is running, and return them with parents before their children.

    This needs SIGSTOP. The kernel discards SIGTSTP for a process that leads a session of its own,
    as each of torchrun's workers does.
    """
    seen: set[Process] = set()
    suspended = []
    for _ in range(_MAX_ROUNDS):
        # A process may start another just before it stops, so look again until none is new.
        new = [process for process in root.children(recursive=True) if process not in seen]
        if not new:
            break
        seen.update(new)
        for process in new:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_STOPPED:
                    process.suspend()
                    suspended.append(process)
    return suspended


def _catches(process: Process, number: int) -> bool:
    """Return whether the kernel lists a signal among those that the process catches."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_bytes()
    except OSError:
        return False
    # The mask is hexadecimal, and its lowest bit stands for signal 1.
    mask = re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE)
    return bool(mask and int(mask[1], 16) & (1 << (number - 1)))


def _has_handler(process: Process, number: int) -> bool:
    """Return whether a process handles a signal, and so will not die of it."""
    if not _catches(process, number):
        return False
    # With a trap on EXIT, bash catches every fatal signal, runs that trap and dies. It then catches
    # even SIGVTALRM, which scripts do not use. In that case only the script's text shows whether it
    # has a trap for our signal too. bash keeps its script open as descriptor 255.
    with suppress(psutil.Error, OSError):
        if _catches(process, signal.SIGVTALRM) and Path(process.exe()).name == "bash":
            script = Path(f"/proc/{process.pid}/fd/255")
            text = script.read_text(errors="replace") if script.is_file() else ""
            name = signal.Signals(number).name.removeprefix("SIG")
            trap = rf"(?i){name}|\btrap\b.* {number}\b"
            return bool(re.search(trap, " ".join([*process.cmdline(), text])))
    return True


def _is_torchrun(process: Process) -> bool:
    """Return whether a process is a Python interpreter whose script or module is torchrun."""
    try:
        words = [Path(word).name for word in process.cmdline()]
    except psutil.Error:
        return False
    if not words or not words[0].startswith("python"):
        return False
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return bool(TORCHRUN.fullmatch(program))


def receivers(root: Process, main_pid: int, number: int, is_profiler: ProcessTest) -> list[Process]:
    """Return the descendants that should get a user signal.

    These are the highest in the tree that handle it. A shell or a launcher above them would
    die of the signal, and a data loader's processes below them have only inherited the handler. If
    none has a handler, the main process gets the signal, as it would without mltrace.

    torchrun and a profiler never get it, as they would end the job. Their children count instead.
    """

    def is_launcher(process: Process) -> bool:
        return is_profiler(process) or _is_torchrun(process)

    def handlers(parent: Process) -> list[Process]:
        found = []
        for process in without_launchers(children(parent), is_launcher):
            found += [process] if _has_handler(process, number) else handlers(process)
        return found

    return handlers(root) or without_launchers(
        [child for child in children(root) if child.pid == main_pid], is_launcher
    )
