"""Tell mltrace where this process is, or start a profiler, when it asks.

A thread sleeps on a socket until mltrace connects. It reads the stacks while it holds the GIL, so
no other thread changes them meanwhile. If another thread never releases the GIL, mltrace uses the
signal that start.py has registered. features/hangs/asking.py is the other end of both.
A request is one line of JSON. runner/observer.py sends those for a profiler.
"""

from __future__ import annotations

import _thread
import json
import os
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

from . import records, torch_internals
from .calls import CALLS
from .hooks import Call
from .loop import Loop

_RUN = os.path.basename(os.environ.get("MLTRACE_RUN_DIR", ""))
_SEND_TIMEOUT_S = 10.0


class _Listener(socket.socket):
    def __del__(self) -> None:
        """Leave the descriptor alone. By now, its number may belong to a file of the job's."""


def _threads(first: int | None) -> list[dict[str, Any]]:
    """Return each thread's frames from the innermost on. `first` is the first thread's id."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    return [
        {
            "name": names.get(ident, ""),
            "frames": [
                (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
                for frame, line in traceback.walk_stack(frames[ident])
            ],
        }
        for ident in sorted(frames, key=lambda ident: ident != first)
    ]


class Responder:
    def __init__(self) -> None:
        # There is no loop while torch is still being imported.
        self.loop: Loop | None = None
        self._listener: _Listener | None = None
        # A forked process only has a copy of its parent's process groups, and must not use them.
        self._has_group = False

    def start(self) -> None:
        # After gevent's patches, a thread that waits on a socket could block the whole job.
        if _RUN and isinstance(_thread.start_new_thread, BuiltinFunctionType):
            listener = _Listener(socket.AF_UNIX)
            self._listener, self._identity = listener, os.fstat(listener.fileno())
            listener.setblocking(True)
            listener.bind(f"\0mltrace-{os.getpid()}-{_RUN}")
            listener.listen()
            # `threading` does not list such a thread, so a job that joins all threads still ends.
            _thread.start_new_thread(self._serve, (listener,))

    def close(self) -> None:
        """Close the socket that a forked process has inherited."""
        if self._listener and records.is_open(self._listener.fileno(), self._identity):
            self._listener.close()

    def group_created(self, call: Call) -> None:
        """Record the process's rank, and after how long the group's collectives time out."""
        self._has_group = True
        is_default = not call.argument(2, "global_ranks_in_group")
        timeout = call.argument(7, "timeout")
        records.write(
            "group",
            rank=call.argument(1, "group_rank") if is_default else None,
            timeout_s=timeout.total_seconds() if timeout else None,
        )

    def _serve(self, listener: socket.socket) -> None:
        # The job's signals must go to the job's own threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with suppress(OSError):
            while records.is_open(listener.fileno(), self._identity):
                with listener.accept()[0] as connection, suppress(Exception):
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, user, _ = struct.unpack("iII", credentials)
        if user == os.geteuid():
            connection.settimeout(_SEND_TIMEOUT_S)
            with connection.makefile("rb") as file:
                request = json.loads(file.readline())
            for line in [self._profile(request).encode()] if request else self._lines():
                connection.sendall(line + b"\n")

    def _profile(self, request: dict[str, Any]) -> str:
        """Pass a request on to the window. The answer is empty if it is not for this process."""
        loop = self.loop
        if loop is None:
            return ""
        if request["action"] == "end":
            return loop.window.end_period()
        torch, (rank, _) = sys.modules["torch"], records.rank_and_world_size()
        if torch.utils.data.get_worker_info() or rank not in (request["ranks"] or [rank]):
            return ""
        if request["action"] == "steps":
            loop.window.request_steps(request)
        elif torch.cuda.is_initialized() or not request["needs_gpu"]:
            return loop.window.request_period(request, lambda: loop.captured is not None)
        return ""

    def _lines(self) -> Iterator[bytes]:
        """Yield lines of JSON. The stacks come first, in case torch cannot give the rest."""
        loop = self.loop
        first_thread = CALLS.thread if loop else threading.main_thread().ident
        yield json.dumps({"threads": _threads(first_thread)}).encode()
        if loop is None:
            return
        state = {"step": loop.steps, "is_evaluating": loop.is_evaluating()}
        yield json.dumps(state).encode()
        if self._has_group:
            yield json.dumps({"groups": torch_internals.process_groups()}).encode()
        # NCCL's recorder queries CUDA events, which is not allowed while a graph is captured.
        if self._has_group and loop.captured is None:
            for recorded in torch_internals.flight_records():
                yield b'{"recorder": %s}' % recorded
        if loop.gpu is not None:
            properties = sys.modules["torch"].cuda.get_device_properties(loop.gpu)
            yield json.dumps({"gpu_uuid": str(properties.uuid)}).encode()
