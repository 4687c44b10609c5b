"""Compare arms with a baseline on one metric."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import NamedTuple

from mltrace.analysis.comparison import absence, comparability, tradeoffs
from mltrace.analysis.comparison import arms as grouping
from mltrace.analysis.comparison.arms import Arm
from mltrace.analysis.comparison.tradeoffs import Finding
from mltrace.analysis.comparison.verdict import Difference, are_identical, difference
from mltrace.analysis.kernels.attention import latencies_us
from mltrace.analysis.kernels.ncu import listing
from mltrace.errors import UsageError
from mltrace.formats.attention import AttentionRow, Cell, read_attention
from mltrace.formats.text import FormatError
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Hints, Outcome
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


class _Sample(NamedTuple):
    """An arm's value in each run, and the means of its shapes or counters."""

    values: list[float]
    parts: dict[str, float]


@dataclass(frozen=True)
class Entry:
    arm: Arm
    # None for an arm without the metric.
    difference: Difference | None
    # The arm that it is measured against; a baseline has itself.
    against: Arm | None = None
    # Shapes from the best to the worst, or counters from the largest change on.
    changes: list[Change] = field(default_factory=list)
    # Its repeats all gave the same value, and so count as one sample.
    identical_repeats: bool = False
    # Why it has no value of the metric, where other arms have one.
    why_no_figure: str | None = None


@dataclass(frozen=True)
class Comparison:
    metric: str | None
    better: str
    min_effect: float
    # The baseline first.
    entries: list[Entry]
    warnings: list[str]
    findings: list[Finding]
    # The arm that would have been the baseline, if it had a figure.
    passed_over: Arm | None = None

    @property
    def arms(self) -> list[Arm]:
        return [entry.arm for entry in self.entries]

    @property
    def paired(self) -> bool:
        """Two sweeps are compared arm by arm, so there are several baselines."""
        return sum(entry.against is entry.arm for entry in self.entries) > 1

    def loss(self, ratio: float) -> float:
        """By what share a ratio is worse than the baseline."""
        return 1 - ratio if self.better == "higher" else ratio - 1


def attention_rows(run: Run) -> list[AttentionRow]:
    paths = (run.artifact(NAMES.attention / name) for name in ATTENTION_TABLES[:2])
    try:
        return [row for p in paths if p for row in read_attention(p.read_text().splitlines())]
    except FormatError:
        return []


def _shape_times(arm: Arm) -> list[dict[Cell, float]]:
    """A gap elsewhere in the grid does not spoil the shapes that were measured."""
    runs = arm.good or [run for run in arm.runs if run.outcome == Outcome.INVALID]
    return list(filter(None, (latencies_us(attention_rows(run)) for run in runs)))


def _by_shape(arms: Sequence[Arm]) -> dict[Arm, _Sample]:
    """All arms are held to the same shapes, or their ratios could not be ranked."""
    times = {arm: found for arm in arms if (found := _shape_times(arm))}
    runs = [run for found in times.values() for run in found]
    shapes = [cell for cell in runs[0] if all(cell in run for run in runs)] if runs else []
    return {
        arm: _Sample(
            [geometric_mean(run[cell] for cell in shapes) for run in found],
            {str(cell): fmean(run[cell] for run in found) for cell in shapes},
        )
        for arm, found in times.items()
        if shapes
    }


def _by_metric(arms: Sequence[Arm], metric: str) -> dict[Arm, _Sample]:
    def counters(arm: Arm) -> dict[str, float]:
        own = {k: v for k, v in arm.metrics.items() if k.startswith("kernel/") and v > 0}
        return {key.removeprefix("kernel/"): value for key, value in own.items()}

    return {arm: _Sample(arm.values(metric), counters(arm)) for arm in arms if arm.values(metric)}


def _changes(before: _Sample, after: _Sample, metric: str | None) -> list[Change]:
    both = (key for key in before.parts if key in after.parts)
    changes = [Change(key, before.parts[key], after.parts[key]) for key in both]
    if metric == BY_SHAPE:
        return sorted(changes, key=lambda change: change.ratio)
    return sorted(changes, key=lambda change: -max(change.ratio, 1 / change.ratio))


def _references(arms: Sequence[Arm], baseline: Arm) -> dict[Arm, Arm | None]:
    """Where another sweep repeats the arms of the baseline's, each is held against its namesake."""
    first = [arm for arm in arms if arm.selection == baseline.selection]
    namesakes = {arm.runs[0].name: arm for arm in first}
    repeated = any(arm not in first and arm.runs[0].name in namesakes for arm in arms)
    if repeated and len(namesakes) == len(first) > 1:
        return {arm: namesakes.get(arm.runs[0].name) for arm in arms}
    return dict.fromkeys(arms, baseline)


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


def _warnings_on_figures(
    entries: Sequence[Entry], passed_over: Arm | None, metric: str
) -> list[str]:
    """Say which arms have no figure, and which have only one sample despite their repeats."""
    warnings = []
    if passed_over:
        swap = f"{passed_over.name} gives no ratio, so {entries[0].arm.name} is the baseline."
        warnings.append(f"{swap} {absence.evidence(passed_over, metric)}".strip())
    for entry in entries:
        # The table already shows the outcome and the cause of an arm that failed.
        unexplained = entry.arm.good and metric not in entry.arm.metrics
        if entry.why_no_figure and unexplained and entry.arm is not passed_over:
            warnings.append(entry.why_no_figure)
    identical = [entry.arm.name for entry in entries if entry.identical_repeats]
    if identical and len(entries) > 1:
        warnings.append(
            f"The repeats gave identical values of {metric} in {listing(identical)}. They are "
            "one sample, which gives no interval and no verdict."
        )
    return warnings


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
    samples = _by_shape(arms) if metric == BY_SHAPE else _by_metric(arms, metric or "")
    better = better or better_direction(metric or "")
    if samples and better is None:
        raise UsageError(f"Is more {metric} better? Say --better higher, or --better lower.")
    better = better or "lower"
    first = next(iter(samples), arms[0])
    references = _references(arms, first)
    count = sum(a in samples and b in samples and a is not b for a, b in references.items())

    def entry(arm: Arm) -> Entry:
        against = references[arm]
        if arm not in samples:
            why = absence.explanation(arm, metric) if metric and samples else None
            return Entry(arm, None, against, why_no_figure=why)
        identical = are_identical(samples[arm].values)
        if against is None or against not in samples:
            return Entry(arm, None, against, identical_repeats=identical)
        if against is arm:
            return Entry(arm, Difference(1.0), arm, identical_repeats=identical)
        before, after = samples[against], samples[arm]
        found = difference(before.values, after.values, better, min_effect, count)
        return Entry(arm, found, against, _changes(before, after, metric), identical)

    entries = list(map(entry, sorted(arms, key=lambda arm: arm is not first)))
    # Where two sweeps are compared arm by arm, the first arm stays the baseline of its own pair.
    passed_over = None if references[arms[0]] is arms[0] else arms[0]
    warnings = _warnings_on_figures(entries, passed_over, metric or "")
    # An arm that died early may have recorded too little to be told from the others.
    warnings += comparability.warnings([a for a in arms if a.good or a in samples], metric)
    findings = tradeoffs.find(arms, min_effect)
    return Comparison(metric, better, min_effect, entries, warnings, findings, passed_over)


def as_configured(runs: Sequence[Run], hints: Hints) -> Comparison:
    """Of one invocation's runs, by its compare.* keys."""
    return compare([runs], hints.min_effect_pct / 100, hints.metric)
