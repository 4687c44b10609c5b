"""Pass on to the job the file descriptors that mltrace's caller opened for it.

A shell opens such descriptors for `3>file` and for `<(command)`. The job then finds them by their
numbers, or under paths such as /dev/fd/63.
"""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path

from mltrace.process.tree import TORCHRUN


def _inheritable() -> set[int]:
    """Return the descriptors that a child would inherit, apart from the standard streams."""
    numbers = set()
    for entry in Path("/proc/self/fd").iterdir():
        # The listing includes its own descriptor, which is closed by now.
        with suppress(OSError):
            if int(entry.name) > 2 and os.get_inheritable(int(entry.name)):
                numbers.add(int(entry.name))
    return numbers


# The caller's descriptors are those that are inheritable at the start. Python's own never are, but
# those that NVML opens later may be.
_AT_START = _inheritable()
# The pipes that a command has already been given to read.
_used_pipes: set[int] = set()


def inherited() -> list[int]:
    """Return the caller's descriptors that are still open."""
    return sorted(_AT_START & _inheritable())


def reachable_by_workers(argv: tuple[str, ...], holder_pid: int) -> tuple[str, ...]:
    """Rewrite each /dev/fd/N in a torchrun command, so that the workers can open it.

    torchrun closes these descriptors when it starts its workers. So the new path leads through
    another process, `holder_pid`, that keeps them open.
    """
    numbers = "|".join(map(str, inherited()))
    if not numbers or not any(TORCHRUN.fullmatch(Path(word).name) for word in argv):
        return argv
    own_path = re.compile(rf"(?:/dev|/proc/self)/fd/({numbers})$")
    return tuple(own_path.sub(rf"/proc/{holder_pid}/fd/\1", word) for word in argv)


def pipes_given_again(argv: tuple[str, ...]) -> list[str]:
    """Return the pipes that this command is to read, and that an earlier command was given too.

    A pipe can be read only once, so the second point of a sweep finds it empty.
    """
    reused = []
    for number in inherited():
        path = Path(f"/dev/fd/{number}")
        is_named = any(word.endswith(str(path)) for word in argv)
        is_for_reading = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_named and is_for_reading and path.is_fifo():
            if number in _used_pipes:
                reused.append(str(path))
            _used_pipes.add(number)
    return reused
