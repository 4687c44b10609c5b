"""Promise a port or a GPU to one job, among all mltrace processes of this machine.

Either looks free until the job gets round to using it. A claim is a name in Linux's abstract
socket namespace, which needs no file and ends with its process.
"""

import errno
import socket
from collections.abc import Iterable
from contextlib import ExitStack


def claim(names: Iterable[str], owning: ExitStack) -> bool:
    """All or none. They are held until `owning` is closed."""
    with ExitStack() as held:
        for name in names:
            try:
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0mltrace/{name}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return False
        owning.push(held.pop_all())
    return True
