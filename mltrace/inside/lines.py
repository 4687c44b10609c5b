"""Find the innermost line of the job's own code in a stack."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

_OBSERVER = os.path.dirname(__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")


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
