"""Append records to this process's file in the run directory, one JSON object to a line."""

from __future__ import annotations

import json
import os
import sys
import time
from time import perf_counter

FOLDER = os.environ.get("MLTRACE_OBSERVER_DIR", "")
_UNIX_OFFSET = time.time() - perf_counter()


def now() -> float:
    """Return the Unix time, by a clock that never jumps."""
    return _UNIX_OFFSET + perf_counter()


def is_open(descriptor: int, identity: os.stat_result) -> bool:
    """Check a descriptor of ours, since the job may have closed it and reused its number."""
    try:
        return os.path.samestat(identity, os.fstat(descriptor))
    except OSError:
        return False


class _RecordFile:
    def __init__(self) -> None:
        # The start time tells apart two processes that had the same id.
        name = f"{os.uname().nodename}-{os.getpid()}-{now():.3f}.jsonl"
        self._path = os.path.join(FOLDER, name)
        self._file: tuple[int, os.stat_result] | None = None

    def append(self, line: str) -> None:
        if self._file is None or not is_open(*self._file):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            self._file = descriptor, os.fstat(descriptor)
        # Nothing is buffered, so a kill loses nothing and a fork repeats nothing.
        os.write(self._file[0], line.encode())


_files: dict[int, _RecordFile] = {}


def write(record_type: str, **fields: object) -> None:
    """Append a record. A process gets its file with its first record."""
    if not FOLDER:
        return
    pid = os.getpid()
    if pid not in _files:
        # Two threads may get here at once, and must end up with one file.
        _files.setdefault(pid, _RecordFile())
    _files[pid].append(json.dumps({"type": record_type, **fields}) + "\n")


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's place in a distributed job, or (0, 1)."""
    if has_process_group():
        distributed = sys.modules["torch.distributed"]
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdigit() and world_size.isdigit() else (0, 1)
