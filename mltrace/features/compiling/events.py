"""Read the records of inside/compiler.py."""

import json
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from mltrace.record.files import read_lines
from mltrace.record.secrets.redact import Redactor

_PREFIX = b'{"type": "compile",'


class Kind(StrEnum):
    # A graph that reaches the end of its function.
    GRAPH = "graph"
    BREAK = "break"
    RECOMPILE = "recompile"
    # A function runs in eager mode: for a break, for its recompilations, or for an error.
    SKIPPED = "skipped"
    LIMIT = "limit"
    FAILED = "failed"
    CUDA_GRAPHS = "cuda_graphs"


class Event(NamedTuple):
    kind: Kind
    # The innermost PATH:NUMBER, and the user's own line that led there.
    place: str
    line: str
    function: str
    # torch's message. For a recompilation, the guard that failed in each graph, one to a line.
    text: str


def read(path: Path, redactor: Redactor) -> list[Event]:
    """Return one process's events, without secrets. A line that was cut short is skipped."""
    events = []
    for line, _ in read_lines(path):
        if line.startswith(_PREFIX):
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                texts = (redactor.text(record[field]) for field in Event._fields[1:])
                events.append(Event(Kind(record["kind"]), *texts))
    return events
