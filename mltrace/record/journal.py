"""The journal: an append-only record of what happened during a run, with one JSON event per line.

The sync process uploads the journal while it grows. The fields of the event classes are the stored
format, so they must not be renamed.
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, NamedTuple

from mltrace.record.files import LineFile, checked, read_lines
from mltrace.record.notes import Note

# The most metric points that MLflow accepts in one request.
MAX_POINTS = 1000


class MetricPoint(NamedTuple):
    key: str
    value: float
    time_ms: int
    step: int


@dataclass(frozen=True)
class Started:
    """The job was started."""

    time: float
    # The total memory of each sampled GPU, by its device name in the samples.
    gpu_memory_mib: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Points:
    """New points of the run's metric series."""

    points: list[MetricPoint]
    # The byte offset up to which each sample file has been turned into points, so that another
    # process can continue from there. It is empty if the points came from the log.
    offsets: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Tags:
    """Tags that became known after the header was written."""

    tags: dict[str, str]


@dataclass(frozen=True)
class Noted:
    """A remark for the user, which becomes one of the result's notes."""

    text: str
    # The metrics whose absence it explains.
    metrics: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Phase:
    """The job reached one of these moments."""

    # The job has run as far as `until` asks. What follows is not measured.
    STOPPING: ClassVar[str] = "stopping"
    # These are a serve job's.
    READY: ClassVar[str] = "ready"
    CLIENT_STARTED: ClassVar[str] = "client_started"
    CLIENT_ENDED: ClassVar[str] = "client_ended"
    PROFILING: ClassVar[str] = "profiling"
    NOT_PROFILED: ClassVar[str] = "not_profiled"

    name: str
    time: float


class StopReason(StrEnum):
    """Why mltrace ended a job. The journal stores the value as Ended.stopped.

    ERROR gives the outcome `failed`, and UNTIL gives `ok`. Every other value is also an Outcome.
    """

    TIMEOUT = "timeout"
    HUNG = "hung"
    INTERRUPTED = "interrupted"
    # The job ran, but its measurements cannot be trusted.
    INVALID = "invalid"
    ERROR = "error"
    UNTIL = "until"


@dataclass(frozen=True)
class Ended:
    """The job ended."""

    time: float
    # Negative for a signal. None if the command never ran, or its status was lost.
    exit_code: int | None
    # If mltrace stopped the job: the value of a StopReason. `detail` explains it.
    stopped: str | None = None
    detail: str = ""
    # In a serve job: "server" or "client", whichever caused the job to end.
    part: str | None = None
    # In a sweep that was cut short: how many of its points never started.
    not_started: int | None = None
    # Whether the scheduler ended the job because it had run out of host memory.
    is_host_oom: bool = False


Event = Started | Points | Tags | Noted | Phase | Ended
_EVENTS: dict[str, type[Event]] = {
    "started": Started,
    "points": Points,
    "tags": Tags,
    "note": Noted,
    "phase": Phase,
    "ended": Ended,
}
_NAMES = {kind: name for name, kind in _EVENTS.items()}


class Journal(LineFile):
    def write(self, event: Event) -> None:
        self.append(json.dumps({"event": _NAMES[type(event)], **vars(event)}) + "\n")


def append_events(path: Path, events: Iterable[Event]) -> None:
    with closing(Journal(path)) as journal:
        for event in events:
            journal.write(event)


def _point(key: object, value: object, time_ms: object, step: object) -> MetricPoint:
    if not (
        isinstance(key, str)
        and isinstance(value, int | float)
        and isinstance(time_ms, int)
        and isinstance(step, int)
    ):
        raise TypeError("a point has the wrong type")
    return MetricPoint(key, value, time_ms, step)


def parse_event(line: bytes) -> Event | None:
    """Return the event on one line of the journal, or None if the line is damaged."""
    try:
        fields = json.loads(line)
        kind = _EVENTS[fields.pop("event")]
        if kind is not Points:
            return checked(kind(**fields))
        # There are many points, so they get a faster type check than `checked`.
        points = [_point(*point) for point in fields["points"]]
        return replace(checked(Points(**fields | {"points": []})), points=points)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def read_events(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Yield each event from `offset` on, with the offset that follows it. Skip damaged lines."""
    for line, end in read_lines(path, offset):
        event = parse_event(line)
        if event:
            yield event, end


@dataclass
class History:
    """A summary of a whole journal, without the values of its points."""

    started: Started | None = None
    ended: Ended | None = None
    notes: list[str] = field(default_factory=list)
    # The time of each Phase event, by its name.
    phases: dict[str, float] = field(default_factory=dict)
    # The latest of `Points.offsets` for each sample file.
    offsets: dict[str, int] = field(default_factory=dict)
    # The (key, step) of every point that came from the log.
    logged: set[tuple[str, int]] = field(default_factory=set)
    damaged_lines: int = 0

    @property
    def measured_until(self) -> float:
        """Return when the job reached `until` or a server's profiling began, or infinity."""
        ended = self.ended
        went_well = ended and (ended.stopped or ended.exit_code) in (StopReason.UNTIL, 0)
        if went_well and Phase.STOPPING in self.phases:
            return self.phases[Phase.STOPPING]
        return self.phases.get(Phase.PROFILING, math.inf)


def read_history(path: Path) -> History:
    history = History()
    for line, _ in read_lines(path):
        event = parse_event(line)
        if event is None:
            history.damaged_lines += 1
        elif isinstance(event, Started):
            history.started = event
        elif isinstance(event, Ended):
            history.ended = event
        elif isinstance(event, Noted):
            history.notes.append(Note(event.text, metrics=tuple(event.metrics)))
        elif isinstance(event, Phase):
            history.phases[event.name] = event.time
        elif isinstance(event, Points):
            history.offsets.update(event.offsets)
            if not event.offsets:
                history.logged.update((point.key, point.step) for point in event.points)
    return history
