"""The descriptors that mltrace's caller opened for the job, as with `3>file` or `<(command)`."""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path

from mltrace.process.tree import TORCHRUN


def _inheritable() -> set[int]:
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        # The listing includes its own descriptor, which is closed by now.
        with suppress(OSError):
            if int(entry.name) > 2 and os.get_inheritable(int(entry.name)):
                found.add(int(entry.name))
    return found


# Python's own descriptors are never inheritable, but those that NVML opens later may be.
_AT_START = _inheritable()
_given_before: set[int] = set()


def inherited() -> list[int]:
    return sorted(_AT_START & _inheritable())


def reachable_by_workers(argv: tuple[str, ...], holder_pid: int) -> tuple[str, ...]:
    """torchrun closes descriptors for its workers, so name them through a process that has them."""
    numbers = "|".join(map(str, inherited()))
    if not numbers or not any(TORCHRUN.fullmatch(Path(word).name) for word in argv):
        return argv
    own = re.compile(rf"(?:/dev|/proc/self)/fd/({numbers})$")
    return tuple(own.sub(rf"/proc/{holder_pid}/fd/\1", word) for word in argv)


def pipes_given_again(argv: tuple[str, ...]) -> list[str]:
    """Return the pipes that this command is to read, and that an earlier one was given too."""
    again = []
    for number in inherited():
        path = Path(f"/dev/fd/{number}")
        is_named = any(word.endswith(str(path)) for word in argv)
        is_for_reading = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_named and is_for_reading and path.is_fifo():
            if number in _given_before:
                again.append(str(path))
            _given_before.add(number)
    return again
