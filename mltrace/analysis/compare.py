"""Compare arms with a baseline on one metric."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import NamedTuple

from mltrace.analysis import arms as grouping
from mltrace.analysis import comparability, tradeoffs
from mltrace.analysis.arms import Arm
from mltrace.analysis.attention import latencies_us
from mltrace.analysis.tradeoffs import Finding
from mltrace.analysis.verdict import Difference, difference
from mltrace.errors import UsageError
from mltrace.formats.attention import Cell, Row, read_attention
from mltrace.formats.text import FormatError
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Outcome
from mltrace.record.run import NAMES, Run
from mltrace.record.rundir import ATTENTION_TABLES

BY_SHAPE = "attention/geomean_us"
# The first that any run has is the one to compare.
_METRICS = (
    *("kernel/duration_ns", "samples_per_s", "step_time_s", "reported/output_throughput"),
    *("client/median_latency_ms", "reported/request_throughput", "client_s", "wall_s"),
)


class Change(NamedTuple):
    """Of one attention shape, or one kernel counter."""

    subject: str
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before


@dataclass(frozen=True)
class Entry:
    arm: Arm
    # None for an arm without the metric.
    difference: Difference | None
    # Shapes from the best to the worst, or counters from the largest change on.
    changes: list[Change] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    metric: str | None
    better: str
    min_effect: float
    # The baseline first.
    entries: list[Entry]
    warnings: list[str]
    findings: list[Finding]

    @property
    def arms(self) -> list[Arm]:
        return [entry.arm for entry in self.entries]

    def loss(self, ratio: float) -> float:
        """By what share a ratio is worse than the baseline."""
        return 1 - ratio if self.better == "higher" else ratio - 1


def attention_rows(run: Run) -> list[Row]:
    paths = (run.artifact(NAMES.attention / name) for name in ATTENTION_TABLES[:2])
    try:
        return [row for p in paths if p for row in read_attention(p.read_text().splitlines())]
    except FormatError:
        return []


def _shape_times(arm: Arm) -> list[dict[Cell, float]]:
    """A gap elsewhere in the grid does not spoil the shapes that were measured."""
    runs = arm.good or [run for run in arm.runs if run.outcome == Outcome.INVALID]
    return list(filter(None, (latencies_us(attention_rows(run)) for run in runs)))


def _by_shape(arms: Sequence[Arm], min_effect: float) -> list[Entry]:
    times = list(map(_shape_times, arms))
    baseline, entries = next(filter(None, times), []), []
    for arm, own in zip(arms, times, strict=True):
        shapes = [c for c in own[0] if all(c in run for run in (*baseline, *own))] if own else []
        if not shapes:
            entries.append(Entry(arm, None))
        elif own is baseline:
            entries.append(Entry(arm, Difference(1.0)))
        else:
            before, after = (
                [geometric_mean(run[c] for c in shapes) for run in side] for side in (baseline, own)
            )
            changes = [
                Change(str(c), fmean(run[c] for run in baseline), fmean(run[c] for run in own))
                for c in shapes
            ]
            found = difference(before, after, "lower", min_effect, len(arms) - 1)
            entries.append(Entry(arm, found, sorted(changes, key=lambda change: change.ratio)))
    return entries


def _counters(baseline: Arm, arm: Arm) -> list[Change]:
    changes = [
        Change(key.removeprefix("kernel/"), before, after)
        for key, before in baseline.metrics.items()
        if key.startswith("kernel/") and before > 0 and (after := arm.metrics.get(key, 0)) > 0
    ]
    return sorted(changes, key=lambda change: -max(change.ratio, 1 / change.ratio))


def _by_metric(arms: Sequence[Arm], metric: str, better: str, min_effect: float) -> list[Entry]:
    measured = [arm for arm in arms if arm.values(metric)]
    entries = []
    for arm in arms:
        if not (values := arm.values(metric)):
            entries.append(Entry(arm, None))
        elif arm is measured[0]:
            entries.append(Entry(arm, Difference(1.0)))
        else:
            before = measured[0].values(metric)
            found = difference(before, values, better, min_effect, len(measured) - 1)
            entries.append(Entry(arm, found, _counters(measured[0], arm)))
    return entries


def _default_metric(arms: Sequence[Arm]) -> str | None:
    metric = next((key for key in _METRICS if any(arm.values(key) for arm in arms)), None)
    if metric != _METRICS[0] and any(arm.runs[0].kind == "attention" for arm in arms):
        return BY_SHAPE
    # The wall time of a short training is mostly start-up, and says nothing of its speed.
    trained = any("steps" in arm.metrics for arm in arms)
    return None if metric == "wall_s" and trained else metric


def _baseline_first(arms: list[Arm], name: str | None) -> list[Arm]:
    if name is not None and all(arm.name != name for arm in arms):
        names = "', '".join(arm.name for arm in arms[:20])
        raise UsageError(f"There is no arm '{name}'. Choose the baseline from '{names}'.")
    return sorted(arms, key=lambda arm: arm.name != name)


def compare(
    selections: Sequence[Sequence[Run]],
    min_effect: float,
    metric: str | None = None,
    baseline: str | None = None,
    better: str | None = None,
) -> Comparison:
    """The baseline is the named arm, else the first that has the metric."""
    arms = _baseline_first(grouping.group(selections), baseline)
    metric = metric or _default_metric(arms)
    better = better or better_direction(metric or "wall_s")
    if better is None:
        raise UsageError(f"Is more {metric} better? Say --better higher, or --better lower.")
    if metric == BY_SHAPE:
        entries = _by_shape(arms, min_effect)
    else:
        entries = _by_metric(arms, metric or "", better, min_effect)
    warnings = comparability.warnings(arms, metric)
    first = next((entry for entry in entries if entry.difference), entries[0])
    if first is not entries[0]:
        warnings.insert(0, f"{arms[0].name} has no {metric}, so {first.arm.name} is the baseline.")
    entries.sort(key=lambda entry: entry is not first)
    return Comparison(
        metric, better, min_effect, entries, warnings, tradeoffs.find(arms, min_effect)
    )
