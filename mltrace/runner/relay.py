"""Pass on to the running jobs the signals that are meant for them: USR1, USR2 and Ctrl-Z."""

import functools
import os
import signal
import threading
from types import FrameType

from mltrace.process.supervised import Supervised
from mltrace.process.tree import USER_SIGNALS
from mltrace.report.console import say


@functools.cache
def install() -> None:
    """Call this on the main thread. A second call does nothing.

    The user signals are blocked, and one thread waits for them. Every helper process inherits the
    block, so it survives from its first instant if a scheduler signals all of a job's processes.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, USER_SIGNALS)
    for number in USER_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            # A thread that a library started earlier has not blocked it, and may receive it.
            signal.signal(number, _pass_on)
    threading.Thread(target=_await_user_signals, name="relay", daemon=True).start()
    if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
        signal.signal(signal.SIGTSTP, _suspend)


def _await_user_signals() -> None:
    while True:
        _pass_on(signal.sigwait(USER_SIGNALS))


def _pass_on(number: int, _frame: FrameType | None = None) -> None:
    jobs = [job for job in Supervised.running() if job.takes_user_signals]
    for job in jobs:
        job.pass_on(number)
    if not jobs:
        # It is not kept for the next job, which would get it before it had a handler.
        say(f"{signal.Signals(number).name} was not passed on, as no job is running here now.")


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _suspend(_number: int, _frame: FrameType | None) -> None:
    has_terminal = _has_terminal()
    if has_terminal and os.getpgrp() == os.getsid(0):
        # No shell stands above mltrace to continue it, as under `docker run -it` or `ssh -t`.
        # The kernel ignores Ctrl-Z for any program there.
        return
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    jobs = Supervised.running()
    try:
        for job in jobs:
            job.suspend()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        # This returns once mltrace is continued. A shell expects SIGTSTP, which the kernel may
        # discard where there is no terminal.
        signal.raise_signal(signal.SIGTSTP if has_terminal else signal.SIGSTOP)
    finally:
        for job in jobs:
            job.resume()
        signal.signal(signal.SIGTSTP, _suspend)
