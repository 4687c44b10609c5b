"""Reserve a port or a GPU for one job, among all the mltrace processes on this machine.

A port or a GPU looks free until the job begins to use it, so a check alone is not enough. A claim
is a name in Linux's abstract socket namespace. It needs no file, and it ends with its process.
"""

import errno
import socket
from collections.abc import Iterable
from contextlib import ExitStack


def claim(names: Iterable[str], resources: ExitStack) -> bool:
    """Claim all the names until `resources` is closed. If one is taken, claim none of them."""
    with ExitStack() as held:
        for name in names:
            try:
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0mltrace/{name}")
            except OSError as error:
                # Other errors mean that claims do not work here, which must not stop a job.
                if error.errno == errno.EADDRINUSE:
                    return False
        resources.push(held.pop_all())
    return True
