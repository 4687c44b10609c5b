"""Find the job's own code in a stack."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_OBSERVER = os.path.dirname(__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_TRAINING_NAMES = {"backward", "fit", "optim", "train"}


def outwards(frame: Any) -> Iterator[tuple[str, int]]:
    """Yield the file and line of a frame, and then those of its callers."""
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def own_line(stack: Iterable[tuple[str, int]]) -> str:
    """Return the innermost line of the job's own code, with the library's line that it led to."""
    in_library = ""
    for path, number in stack:
        installed = _INSTALLED.match(path)
        if path.startswith((_OBSERVER, "<frozen")):
            continue
        if installed:
            in_library = in_library or f"{installed[1]}:{number}"
        elif not path.startswith(_STANDARD_LIBRARY):
            own = f"{os.path.basename(path)}:{number}"
            return f"{own} (in {in_library})" if in_library else own
    return in_library


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, type(code)):
            yield from _names(inner)


def mentions_training() -> bool:
    """Return whether the job's code on the stack has a name that shows that it can train."""
    frame: Any = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        is_own = not path.startswith((_OBSERVER, _STANDARD_LIBRARY)) and not _INSTALLED.match(path)
        if is_own and not _TRAINING_NAMES.isdisjoint(_names(frame.f_code)):
            return True
        frame = frame.f_back
    return False


def caller_of_module() -> str:
    """Return the name of the function that has called the module which the observer looks at."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OBSERVER):
        frame = frame.f_back
    return str(frame.f_code.co_name)
