"""Print mltrace's own messages and results.

Printing never raises an error, because the terminal can disappear in the middle of a run.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# While a live view is on the terminal, it adds its print function here. All text then goes through
# that function, which prints it above the view.
live_printers: list[Callable[[str], None]] = []


def _write(descriptor: int, text: str) -> None:
    with suppress(OSError):
        if live_printers:
            live_printers[-1](text)
            return
        # This is unbuffered, like the echo of the job's output, so that the two stay in order.
        data = f"{text}\n".encode(errors="surrogateescape")
        while data:
            data = data[os.write(descriptor, data) :]


def say(text: str) -> None:
    """Print a message on standard error, after "mltrace: "."""
    _write(2, f"mltrace: {text}")


say_once = functools.cache(say)


def show(text: str) -> None:
    """Print a result on standard output."""
    _write(1, text)


@contextmanager
def stdout_to_stderr(is_on: bool = True) -> Iterator[None]:
    """Send what mltrace and its jobs print to standard error, as --json asks."""
    if not is_on:
        yield
        return
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
