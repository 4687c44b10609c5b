"""What one optional part of a run adds to its Result."""

from dataclasses import dataclass, field, replace

from mltrace.record.model import Outcome, Result


@dataclass(frozen=True)
class Part:
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The check that failed.
    invalid: str | None = None
    # Points of series, as key, step and value.
    curves: list[tuple[str, int, float]] = field(default_factory=list)

    def added_to(self, result: Result) -> Result:
        """A failed check does not hide that the job itself failed."""
        notes = result.notes + self.notes
        if self.invalid and result.outcome == Outcome.OK:
            result = replace(result, outcome=Outcome.INVALID, cause=self.invalid)
        elif self.invalid:
            notes.append(f"Also, {self.invalid}.")
        return replace(
            result, metrics=result.metrics | self.metrics, tags=result.tags | self.tags, notes=notes
        )
