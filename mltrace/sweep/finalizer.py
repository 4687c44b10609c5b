"""Finalize runs in another process, which is kept for the next run.

Importing its libraries takes several times as long as summarising a short run. Between two runs it
only waits for its input, so it takes no CPU time from a job. It ends when that input is closed.
"""

import json
import os
import re
import subprocess
from contextlib import suppress
from queue import Empty, Full, Queue

from mltrace.process.supervised import helper_command, helper_environment
from mltrace.record.rundir import RunDir

# A process that has grown beyond this is not kept, so that the next job has that memory.
_MAX_KEPT_MIB = 250
# What the process prints when a run is final, with its peak of memory in MiB.
_REPLY = re.compile(rb"finalized (\d+)\n")
_Process = subprocess.Popen[bytes]


class Finalizer:
    """Any thread may use it. Runs that end at the same time each get a process."""

    def __init__(self) -> None:
        self._idle: Queue[_Process] = Queue(1)

    def _process(self) -> _Process:
        with suppress(Empty):
            idle = self._idle.get_nowait()
            if idle.poll() is None:
                return idle
        return subprocess.Popen(
            helper_command("finalize.steps"),
            env=helper_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def finalize(self, run: RunDir) -> str | None:
        """Make a run final. Return why that failed, or None."""
        process, last_words = self._process(), b""
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{json.dumps(str(run.path))}\n".encode())
        for line in process.stdout:
            if reply := _REPLY.search(line):
                is_needed = bool(run.header.sweep) and not run.header.is_sweep
                self._put_aside(process, keep=is_needed and int(reply[1]) < _MAX_KEPT_MIB)
                return None
            last_words = line.strip() or last_words
        process.communicate()
        return last_words.decode(errors="replace") or f"status {process.returncode}"

    def _put_aside(self, process: _Process, keep: bool) -> None:
        with suppress(Full):
            if keep:
                self._idle.put_nowait(process)
                return
        process.communicate()
