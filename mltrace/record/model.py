"""The two records that describe a run: its Header, written before the job, and its Result.

Both are stored as JSON, so the fields of these dataclasses must not be renamed.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from enum import StrEnum
from typing import Any

from mltrace.record import tag_names
from mltrace.record.causes import Cause, CauseKind

# Format 2 added the kinds and fields of causes and notes to result.json. Format 1 is still read.
FORMAT_VERSION = 2
# The `kind` of the run that represents a whole sweep. All other kinds are kinds of job.
SWEEP_KIND = "sweep"
# The smallest difference between two arms that matters, unless the user says otherwise.
MIN_EFFECT_PCT = 2.0


class Outcome(StrEnum):
    OK = "ok"
    OOM = "oom"
    DIVERGED = "diverged"
    TIMEOUT = "timeout"
    HUNG = "hung"
    INVALID = "invalid"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    LOST = "lost"

    @property
    def cause_kind(self) -> CauseKind:
        """Return the kind of a cause of which only this outcome is known."""
        return _CAUSE_KINDS.get(self, CauseKind.STOPPED)


_CAUSE_KINDS = {
    Outcome.OOM: CauseKind.GPU_OOM,
    Outcome.DIVERGED: CauseKind.DIVERGENCE,
    Outcome.INVALID: CauseKind.FAILED_CHECK,
    Outcome.FAILED: CauseKind.ERROR,
    Outcome.LOST: CauseKind.UNKNOWN_END,
}


@dataclass(frozen=True)
class Capture:
    """What Nsight Compute (ncu) was asked to capture. Its report is checked against this."""

    # The ncu program. It is empty in an imported run, whose ncu is on another machine.
    ncu: str
    kernel: str
    grid: list[int] | None
    # "cold" or "warm"; empty if that is not known.
    cache: str
    survey: bool
    every_launch: bool


@dataclass(frozen=True)
class AttentionGrid:
    """The axes of an attention profile, and the limits beyond which a shape is skipped."""

    tp: list[int]
    max_seq_len: int
    prefill_lengths: list[int]
    decode_batches: list[int]
    decode_kv_lengths: list[int]
    mixed_prefill_batches: list[int]
    mixed_prefill_lengths: list[int]
    mixed_prefill_kv_length: int
    mixed_decode_batches: list[int]
    mixed_decode_kv_lengths: list[int]
    mixed_max_batch: int


@dataclass(frozen=True)
class Attention:
    """What an attention engine was asked to time. Its tables are checked against this."""

    # Empty if the engine is not known.
    engine: str
    # The folder of the engine's tables, relative to @OUT@.
    folder: str
    # None if the grid is not known.
    grid: AttentionGrid | None


@dataclass(frozen=True)
class Imported:
    """What is known about a run that was imported from old files. Its log has no arrival times."""

    # How the job ended according to the files other than the log, and the evidence for that.
    outcome: str | None = None
    cause: str | None = None
    # False if the samples have no times.
    timed_samples: bool = True
    # Metrics with these prefixes are left out, because they would mislead.
    withheld: list[str] = field(default_factory=list)
    # Metrics with these prefixes are left out unless the job ended well.
    withheld_on_failure: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """What the analysis needs to know from the job's config. None means "not known"."""

    patterns: dict[str, str] = field(default_factory=dict)
    steps: int | None = None
    log_steps: int | None = None
    samples_per_step: float | None = None
    tokens_per_step: float | None = None
    # The batch size times the number of processes, if that is the number of samples in a step.
    global_batch: int | None = None
    # If `global_batch` is None: the reason, to show to the user.
    no_global_batch: str = "the batch size is not known"
    # False if the job chose its own GPUs, and so may have used only some of the sampled ones.
    gpus_assigned: bool = True
    capture: Capture | None = None
    attention: Attention | None = None
    imported: Imported | None = None
    # The settings of the comparison at the end of a sweep.
    metric: str | None = None
    better: str | None = None
    min_effect_pct: float = MIN_EFFECT_PCT

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Hints":
        """Rebuild the hints, with their nested dataclasses, from a stored header."""
        nested: dict[str, Any] = {}
        if fields.get("capture"):
            nested["capture"] = Capture(**fields["capture"])
        if attention := fields.get("attention"):
            grid = AttentionGrid(**attention["grid"]) if attention["grid"] else None
            nested["attention"] = Attention(**attention | {"grid": grid})
        if fields.get("imported"):
            nested["imported"] = Imported(**fields["imported"])
        return cls(**fields | nested)


@dataclass(frozen=True)
class Header:
    """What a run is. It is written once, before anything starts, and holds no secret."""

    id: str
    kind: str
    name: str
    created: float
    experiment: str
    # The store's URI without its password. None means the default store beside the outputs folder.
    store: str | None
    sweep: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    hints: Hints = field(default_factory=Hints)
    format: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Header":
        hints, tags = Hints.from_json(fields["hints"]), fields.get("tags", {})
        if hints.capture:
            # The stored header of an old or an imported run has no tags for its profiler.
            tags = dict.fromkeys((tag_names.PROFILER, tag_names.TIMED_UNDER), "ncu") | tags
        return cls(**{**fields, "hints": hints, "tags": tags})

    @property
    def is_sweep(self) -> bool:
        return self.kind == SWEEP_KIND


@dataclass(frozen=True)
class Result:
    """How a run ended, and its metrics. It is written last: a run that has one is "final"."""

    outcome: Outcome
    ended: float
    cause: Cause | None = None
    exit_code: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    # Remarks for the user, such as why a metric is absent or how it was obtained. See notes.py.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Answer:
    """What a search found."""

    # The first is the headline.
    sentences: list[str]
    metrics: dict[str, float]
    succeeded: bool


_PLACE_TAGS = (tag_names.NODES, tag_names.NODE_RANK, tag_names.RENDEZVOUS)


@dataclass(frozen=True)
class Place:
    """The place of one node in a job that runs on several nodes. It is stored as tags."""

    # The number of nodes, and this node's rank among them.
    count: int
    rank: int
    # The HOST:PORT at which the nodes meet. No other job can have it at the same time.
    rendezvous: str

    @property
    def port(self) -> int:
        return int(self.rendezvous.rpartition(":")[2])

    @property
    def tags(self) -> dict[str, str]:
        return dict(zip(_PLACE_TAGS, map(str, astuple(self)), strict=True))

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Place | None":
        """Return the place that a run's tags record, or None for a job on one node."""
        if tag_names.NODES not in tags:
            return None
        count, rank, rendezvous = (tags[name] for name in _PLACE_TAGS)
        return cls(int(count), int(rank), rendezvous)
