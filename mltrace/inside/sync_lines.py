"""Find the lines of the job's code at which the host waits for the GPU.

A trace has the waits, but not their lines. In its sync debug mode, torch raises a warning at each
wait, and a handler of that warning can look at the stack. The job never sees these warnings.
"""

from __future__ import annotations

import re
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

from .lines import outwards, own_line

_WARNING = re.compile("called a synchronizing CUDA operation|Synchronization debug mode")


class SyncLines:
    """Counts the waits by their lines, from its creation until `close`."""

    def __init__(self, torch: Any) -> None:
        self._counts: Counter[str] = Counter()
        self._undo = ExitStack()
        cuda, filters = torch.cuda, warnings.filters
        # If the job turns warnings into errors, ours could become one when it restores its filters.
        is_strict = any(rule[0] == "error" and issubclass(UserWarning, rule[2]) for rule in filters)
        if is_strict or cuda.get_sync_debug_mode():
            return
        show = warnings.showwarning

        def show_or_count(message: Any, *args: Any, **kwargs: Any) -> None:
            if not _WARNING.match(str(message)):
                show(message, *args, **kwargs)
            elif str(message).startswith("called"):
                self._counts[own_line(outwards(sys._getframe()))] += 1

        self._replace(warnings, "showwarning", show_or_count)
        warnings.filterwarnings("always", _WARNING.pattern, UserWarning)
        self._undo.callback(self._remove_filter, warnings.filters[0])
        # The debug mode does not report these two.
        self._count_calls(cuda, "synchronize")
        self._count_calls(cuda.Event, "synchronize")
        cuda.set_sync_debug_mode("warn")
        self._undo.callback(self._end_debug_mode, cuda)

    def _replace(self, owner: Any, name: str, function: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, function)

        def restore() -> None:
            if getattr(owner, name) is function:
                setattr(owner, name, original)

        self._undo.callback(restore)

    def _count_calls(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._counts[own_line(outwards(sys._getframe()))] += 1
            return original(*args, **kwargs)

        self._replace(owner, name, counted)

    @staticmethod
    def _remove_filter(rule: Any) -> None:
        filters: Any = warnings.filters
        with suppress(ValueError):
            filters.remove(rule)

    @staticmethod
    def _end_debug_mode(cuda: Any) -> None:
        # The job may have chosen a mode of its own in the meantime.
        if cuda.get_sync_debug_mode() == 1:
            cuda.set_sync_debug_mode(0)

    def close(self) -> dict[str, int]:
        """Undo every change, and return the commonest lines."""
        self._undo.close()
        return {line: count for line, count in self._counts.most_common(10) if line}
