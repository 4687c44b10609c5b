"""Build a run's Result from parts, one for each kind of evidence, and clean it for publishing."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from mltrace.record.causes import Cause, CauseKind
from mltrace.record.findings import with_figures
from mltrace.record.journal import MetricPoint
from mltrace.record.model import Outcome, Result
from mltrace.record.notes import Note
from mltrace.record.secrets.redact import Redactor

_Value = TypeVar("_Value")
_MAX_CAUSE_LENGTH = 300


class Interval(NamedTuple):
    """A span of time in which the job took `steps` training steps."""

    start: float
    end: float
    steps: int

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def pace(self) -> float:
        """The seconds per step."""
        return self.seconds / self.steps


@dataclass(frozen=True)
class Part:
    """What one collector adds to a run's Result."""

    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # If the evidence failed a check: the cause, in words that can follow "Also, ".
    invalid: str | None = None
    # Points of series for MLflow, each as its key, step and value.
    curves: list[tuple[str, int, float]] = field(default_factory=list)
    # Points that have a time of their own. Curves get the time of the job's end.
    points: list[MetricPoint] = field(default_factory=list)
    # If the evidence explains the job's end better than the cause so far: the new cause.
    cause: Cause | None = None
    # The steady phase, as unbroken stretches. Later collectors take their means within it.
    steady: list[Interval] = field(default_factory=list)

    def added_to(self, result: Result) -> Result:
        """Return the result with this part. A failed check does not hide the job's own failure."""
        notes = result.notes + self.notes
        result = replace(result, cause=self.cause or result.cause)
        if self.invalid and result.outcome == Outcome.OK:
            cause = Cause(CauseKind.FAILED_CHECK, self.invalid)
            result = replace(result, outcome=Outcome.INVALID, cause=cause)
        elif self.invalid:
            notes.append(f"Also, {self.invalid}.")
        metrics = result.metrics | self.metrics
        return replace(result, metrics=metrics, tags=result.tags | self.tags, notes=notes)


def without(values: dict[str, _Value], *prefixes: str) -> dict[str, _Value]:
    """Return the metrics or tags whose names start with none of the prefixes."""
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


def _one_line(text: str) -> str:
    return "".join(c for c in " ".join(text.split()) if c.isprintable())


def _shortened(cause: Cause, redactor: Redactor) -> Cause:
    # Mask first and shorten afterwards: a secret that was cut in two would not be recognised.
    text, detail = (_one_line(redactor.tree(words)) for words in (cause.text, cause.detail))
    line = f"{text} {detail}".rstrip()
    if len(line) > _MAX_CAUSE_LENGTH:
        line = line[: _MAX_CAUSE_LENGTH - 3] + "..."
    return replace(cause, text=line[: len(text)], detail=line[len(text) + 1 :]).with_headline()


def presentable(result: Result, redactor: Redactor) -> Result:
    """Return the result without secrets or values that are not finite, and with a short cause."""
    return replace(
        result,
        cause=result.cause and _shortened(result.cause, redactor),
        tags=with_figures(result.tags),
        metrics={k: float(v) for k, v in result.metrics.items() if math.isfinite(v)},
        notes=[Note.of(note).reworded(redactor.text(note)) for note in result.notes],
    )
