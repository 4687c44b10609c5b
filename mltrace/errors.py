"""The error and the warning that are shown to users as plain messages, without a traceback."""

import errno
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class UsageError(Exception):
    """Bad usage, config or input. The message is one line: the cause, then the next step."""


class DamageWarning(UserWarning):
    """A damaged run or file was left out, so that it does not block the others."""


def describe(error: Exception) -> str:
    """Return a few words on an unexpected error, for use inside a sentence."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full"
    if isinstance(error, UsageError):
        return str(error).rstrip(".")
    return f"{type(error).__name__}: {error}"


@contextmanager
def damage_warnings(tell: Callable[[str], object] = lambda _: None) -> Iterator[list[str]]:
    """Yield a list that collects the text of each DamageWarning in the block, without repeats.

    Each new text is also passed to `tell` at once. Other warnings are shown as usual.
    """
    texts: list[str] = []
    with warnings.catch_warnings(action="always", category=DamageWarning):
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if category is not DamageWarning:
                show_others(message, category, *where)
            elif str(message) not in texts:
                texts.append(str(message))
                tell(str(message))

        warnings.showwarning = show  # type: ignore[assignment]
        yield texts
