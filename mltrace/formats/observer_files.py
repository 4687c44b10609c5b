"""Read the observer's records: a JSON lines file for each process."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mltrace.formats.observer import LATEST_SPANS, Process, WindowState
from mltrace.record.files import read_lines

# HOST-PID-TIME.jsonl
_FILE_NAME = re.compile(r".*-(\d+)-[\d.]+\.jsonl")
_SCALARS = b'{"type": "scalars"'
# A line that a full disk cut short raises one of these, and is skipped.
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError)


def _with_the_jobs_steps(processes: list[Process]) -> list[Process]:
    """Drop the steps of the processes that only prepare or evaluate what another one trains."""

    def rank(process: Process) -> tuple[bool, bool]:
        return not process.identity.is_chosen, process.identity.is_training

    best = max((rank(process) for process in processes if process.spans), default=None)
    return [
        replace(one, spans=[], window=WindowState()) if one.spans and rank(one) != best else one
        for one in processes
    ]


class ProcessReader:
    """Reads a folder of records, which may still be growing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[Path, Process] = {}
        self._offsets: dict[Path, int] = {}

    def read(self, only_latest: bool = False) -> list[Process]:
        """Read what was added since the last call, and return all processes.

        With `only_latest`, earlier records are forgotten, so that memory use does not grow.
        """
        for path in sorted(self._folder.glob("*.jsonl")):
            if path not in self._processes:
                name = _FILE_NAME.fullmatch(path.name)
                self._processes[path] = Process(pid=int(name[1]) if name else 0)
            process = self._processes[path]
            for line, end in read_lines(path, self._offsets.get(path, 0)):
                self._offsets[path] = end
                if not line.startswith(_SCALARS):
                    with suppress(*_DAMAGE):
                        process.add(json.loads(line))
            if only_latest:
                for spans, gpu_seconds in process.series.values():
                    del spans[:-LATEST_SPANS]
                    gpu_seconds.clear()
                process.padding.clear()
                process.forward_seconds.clear()
                process.memory.clear()
        return _with_the_jobs_steps(list(self._processes.values()))


class Scalars(NamedTuple):
    """The values of one call of a logging library."""

    source: str
    rank: int
    step: int
    time: float
    values: dict[str, float]


def read_scalars(path: Path) -> Iterator[Scalars]:
    for line, _ in read_lines(path):
        if line.startswith(_SCALARS):
            with suppress(*_DAMAGE):
                record = json.loads(line)
                del record["type"]
                yield Scalars(**record)
