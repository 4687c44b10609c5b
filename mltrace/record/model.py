"""What a run directory says of itself before the job (Header) and after it (Result)."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from enum import StrEnum
from typing import Any

from mltrace.record import tag_names

FORMAT_VERSION = 1
# The kind of the run that stands for a whole sweep. Every other kind is a job's.
SWEEP_KIND = "sweep"
# The smallest difference between two arms that matters, unless the user says otherwise.
MIN_EFFECT_PCT = 2.0
# The built-in model's size on a CPU. A run that does not record the size had this one.
CPU_MODEL_SHAPE = {"layers": 2, "width": 128, "heads": 4, "seq_len": 64}


class Outcome(StrEnum):
    OK = "ok"
    OOM = "oom"
    DIVERGED = "diverged"
    TIMEOUT = "timeout"
    INVALID = "invalid"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    LOST = "lost"


@dataclass(frozen=True)
class Capture:
    """What ncu was asked for, and so what its report must hold."""

    # Empty in an imported run, whose ncu is on another machine.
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
    """What an attention engine was asked for, and so what its tables must hold."""

    # Empty if that is not known.
    engine: str
    # Of its tables, within @OUT@.
    folder: str
    # None if that is not known.
    grid: AttentionGrid | None


@dataclass(frozen=True)
class Imported:
    """What the files of an old run can support. Its log has no arrival times."""

    # How the files other than the log say that the job ended, and the evidence.
    outcome: str | None = None
    cause: str | None = None
    # False if the samples have no times.
    timed_samples: bool = True
    # Prefixes of metrics that would mislead; and of those that would unless the job ended well.
    withheld: list[str] = field(default_factory=list)
    withheld_on_failure: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """What the config tells the analysis. None is "not known"."""

    patterns: dict[str, str] = field(default_factory=dict)
    steps: int | None = None
    log_steps: int | None = None
    samples_per_step: float | None = None
    # bs times the processes, or else why that product would not be the samples of a step.
    global_batch: int | None = None
    no_global_batch: str = "the batch size is not known"
    # False where the job was free to use any of the sampled GPUs, or only some.
    gpus_assigned: bool = True
    capture: Capture | None = None
    attention: Attention | None = None
    imported: Imported | None = None
    # For the comparison that ends a sweep.
    metric: str | None = None
    min_effect_pct: float = MIN_EFFECT_PCT

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Hints":
        parts: dict[str, Any] = {}
        if capture := fields.get("capture"):
            parts["capture"] = Capture(**capture)
        if attention := fields.get("attention"):
            grid = attention["grid"] and AttentionGrid(**attention["grid"])
            parts["attention"] = Attention(**attention | {"grid": grid})
        if imported := fields.get("imported"):
            parts["imported"] = Imported(**imported)
        return cls(**fields | parts)


@dataclass(frozen=True)
class Header:
    """Written once, before anything starts. It holds no secret."""

    id: str
    kind: str
    name: str
    created: float
    experiment: str
    # Without its password. None is mlflow.db beside the outputs folder.
    store: str | None
    sweep: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    hints: Hints = field(default_factory=Hints)
    format: int = FORMAT_VERSION

    @property
    def is_sweep(self) -> bool:
        return self.kind == SWEEP_KIND


@dataclass(frozen=True)
class Result:
    """Written last: a run that has one is final."""

    outcome: Outcome
    ended: float
    cause: str | None = None
    exit_code: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    # Why a figure is absent, or how it was obtained.
    notes: list[str] = field(default_factory=list)


_TAGS = (tag_names.NODES, tag_names.NODE_RANK, tag_names.RENDEZVOUS)


@dataclass(frozen=True)
class Place:
    count: int
    rank: int
    # HOST:PORT, which no other job can have at the same time.
    rendezvous: str

    @property
    def port(self) -> int:
        return int(self.rendezvous.rpartition(":")[2])

    @property
    def tags(self) -> dict[str, str]:
        return dict(zip(_TAGS, map(str, astuple(self)), strict=True))

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> "Place | None":
        if _TAGS[0] not in tags:
            return None
        count, rank, rendezvous = (tags[name] for name in _TAGS)
        return cls(int(count), int(rank), rendezvous)
