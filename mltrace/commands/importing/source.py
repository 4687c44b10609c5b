"""What a layout says of one old run: its files by their role, and what they state."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

from mltrace.commands.importing import content
from mltrace.record.model import Attention, Capture, Outcome

# A script whose job failed leaves its monitor running, so a trace may still be growing.
_TRACE_HEAD_CHARS = 4096
ID_PREFIX = "imported-"


def sweep_of(run_id: str) -> str:
    return run_id.partition(".")[0]


@dataclass(frozen=True)
class Monitor:
    """The trace that nvidia-smi wrote beside a job."""

    path: Path
    # How long the script sleeps between samples that have no times.
    sleep_s: int | None = None
    # It starts and stops with the job, to within a sample.
    spans_job: bool = False
    # The script stops the monitor only after a job that succeeded.
    outlives_failure: bool = False
    # It ran for only a part of the job.
    partial: bool = False
    # The job's GPUs by nvidia-smi's index, where the machine had others.
    gpus: tuple[int, ...] | None = None
    # The time zone that its times are in, if known.
    zone: tzinfo | None = None


@dataclass(frozen=True)
class Source:
    name: str
    kind: str
    # What the tag mltrace.imported names.
    path: Path
    # Its place in its sweep.
    number: int = 0
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    log: Path | None = None
    # Where attempts were appended to one log: the word that each begins with.
    attempt_mark: str | None = None
    client_log: Path | None = None
    monitor: Monitor | None = None
    # What a new job would have written to @OUT@, by its name there.
    out: dict[str, Path] = field(default_factory=dict)
    # Artifacts that new runs have too, by their entry in NAMES.
    artifacts: dict[Path, Path] = field(default_factory=dict)
    # Its other files.
    rest: list[Path] = field(default_factory=list)
    capture: Capture | None = None
    attention: Attention | None = None
    gpu_memory_mib: dict[str, float | None] = field(default_factory=dict)
    # Unix times, where the files state them.
    started: float | None = None
    ended: float | None = None
    # The two are the job's own start and end, so that they give wall_s.
    times_job: bool = False
    # By the files other than the log.
    outcome: Outcome | None = None
    cause: str | None = None
    # Outcomes that are no failure of its sweep.
    allow: tuple[Outcome, ...] = (Outcome.OK,)

    @property
    def evidence(self) -> list[Path]:
        """The files that its figures come from, the main one first."""
        trace = self.monitor.path if self.monitor else None
        return list(filter(None, [self.log, self.client_log, *self.out.values(), trace]))

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys([*self.evidence, *self.artifacts.values(), *self.rest]))

    def digest(self) -> str:
        """Of its content alone, so that a folder that was moved or compressed has the same."""
        whole = hashlib.sha256(f"{self.kind} {self.number} {self.params.get('name')}".encode())
        for path in self.evidence:
            grows = self.monitor and path == self.monitor.path and self.log
            whole.update(content.digest(path, _TRACE_HEAD_CHARS if grows else None).encode())
        return whole.hexdigest()


@dataclass(frozen=True)
class Find:
    """One run, or the runs of one sweep."""

    layout: str
    # The names of the kept files are relative to it.
    folder: Path
    sources: list[Source]
    is_sweep: bool = False
    # Of a sweep: the files that belong to none of its runs.
    shared: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return [*self.shared, *(path for source in self.sources for path in source.files)]

    def ids(self, ending_in: Callable[[str], str | None]) -> tuple[str, list[str]]:
        """Its own, and its runs'. `ending_in` finds the id of an earlier import by its end.

        A run that was imported before keeps its id, and the others join its sweep. So a series
        may gain or lose any of its arms.
        """
        digests = [source.digest() for source in self.sources]
        own = f"{ID_PREFIX}{digests[0][:16]}"
        if not self.is_sweep:
            return own, [own]
        numbered = zip(self.sources, digests, strict=True)
        ends = [f".{source.number:03}-{digest[:12]}" for source, digest in numbered]
        earlier = list(map(ending_in, ends))
        own = sweep_of(next(filter(None, earlier), own))
        return own, [known or own + end for known, end in zip(earlier, ends, strict=True)]


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str
    # It holds results, which could not be read.
    is_failure: bool = False

    @classmethod
    def of(cls, path: Path, error: Exception) -> "Skipped":
        if isinstance(error, OSError):
            return cls(Path(error.filename or path), f"{error.strerror}; make it readable", True)
        return cls(path, str(error), True)
