"""mltrace's own words. Printing never fails: a terminal can vanish in mid-run."""

import os
from collections.abc import Callable
from contextlib import suppress

# While a live view is on the terminal, text must go through it.
diversions: list[Callable[[str], None]] = []


def _write(descriptor: int, text: str) -> None:
    # Unbuffered, as the job's output is, so that the two stay in order.
    data = f"{text}\n".encode(errors="surrogateescape")
    with suppress(OSError):
        if diversions:
            diversions[-1](text)
            return
        while data:
            data = data[os.write(descriptor, data) :]


def say(text: str) -> None:
    """A remark, on standard error."""
    _write(2, f"mltrace: {text}")


def show(text: str) -> None:
    """A result, on standard output."""
    _write(1, text)
