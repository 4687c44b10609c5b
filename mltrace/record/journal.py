"""The run's append-only journal: one JSON event a line."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from mltrace.record.files import LineFile, checked, read_lines

# MLflow's limit for one request.
MAX_POINTS = 1000


class MetricPoint(NamedTuple):
    key: str
    value: float
    time_ms: int
    step: int


@dataclass(frozen=True)
class Started:
    time: float
    # The capacity of each sampled GPU, by its name in the samples.
    gpu_memory_mib: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Points:
    points: list[MetricPoint]
    # How far each sample file has been turned into points, so that another process can go on.
    offsets: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Tags:
    tags: dict[str, str]


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Phase:
    """A moment in a serve job."""

    READY: ClassVar[str] = "ready"
    CLIENT_STARTED: ClassVar[str] = "client_started"
    CLIENT_ENDED: ClassVar[str] = "client_ended"

    name: str
    time: float


@dataclass(frozen=True)
class Ended:
    time: float
    # Negative for a signal. None if the command never ran, or its status was lost.
    exit_code: int | None
    # "timeout", "interrupted" or "error" where mltrace ended the job; `detail` says more.
    stopped: str | None = None
    detail: str = ""
    # In a serve job: "server" or "client", whichever decided the end.
    part: str | None = None


Event = Started | Points | Tags | Note | Phase | Ended
_EVENTS: dict[str, type[Event]] = {
    "started": Started,
    "points": Points,
    "tags": Tags,
    "note": Note,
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
    """Return None for a damaged line."""
    try:
        fields = json.loads(line)
        kind = _EVENTS[fields.pop("event")]
        if kind is not Points:
            return checked(kind(**fields))
        # Points are many, so they have a faster check of their own.
        points = [_point(*point) for point in fields["points"]]
        return replace(checked(Points(**fields | {"points": []})), points=points)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def read_events(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Each event from `offset` on, with the offset that follows it. Damaged lines are skipped."""
    for line, end in read_lines(path, offset):
        event = parse_event(line)
        if event:
            yield event, end


@dataclass
class History:
    """The journal at a glance."""

    started: Started | None = None
    ended: Ended | None = None
    notes: list[str] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)
    # The (key, step) of every point that came from the log.
    logged: set[tuple[str, int]] = field(default_factory=set)
    damaged_lines: int = 0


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
        elif isinstance(event, Note):
            history.notes.append(event.text)
        elif isinstance(event, Phase):
            history.phases[event.name] = event.time
        elif isinstance(event, Points):
            history.offsets.update(event.offsets)
            if not event.offsets:
                history.logged.update((point.key, point.step) for point in event.points)
    return history
