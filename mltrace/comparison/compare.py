"""Compare arms with a baseline on one metric."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mltrace.comparison import caveats, confounders, outliers
from mltrace.comparison.arms import Arm, group, left_out_remarks
from mltrace.comparison.confounders import Confounder
from mltrace.comparison.verdict import AUTO, LOOKS, Difference, are_identical, difference
from mltrace.comparison.view import (
    SPEEDS,
    Change,
    Check,
    Explanation,
    Measurement,
    Tradeoff,
    all_views,
)
from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.record.catalogue import better_direction, is_speed
from mltrace.record.model import Hints
from mltrace.record.run import Run
from mltrace.wording import listing, once


@dataclass
class Entry:
    """One arm's row in a comparison."""

    arm: Arm
    # The arm that it is compared with. A baseline is compared with itself. This is None for an arm
    # that the baseline's sweep does not have, if two sweeps are compared arm by arm.
    against: Arm | None
    # None if either of the two arms has no value of the metric.
    difference: Difference | None = None
    # The details in which it differs from the baseline, in the order in which they are shown.
    changes: list[Change] = field(default_factory=list)
    # Whether its repeats all gave the same value, and so count as one sample.
    identical_repeats: bool = False
    # Whether it or its baseline has a confounder. It then has a ratio, but no verdict.
    is_confounded: bool = False
    # Why it has no value of the metric, although other arms have one.
    why_no_figure: str | None = None
    explanations: list[Explanation] = field(default_factory=list)
    # All the arms of the comparison. One of them may know the noise that a check needs.
    arms: Sequence[Arm] = ()
    # The arm whose results it should give. That stays the first, even if it is too short to time.
    reference: Arm | None = None

    @cached_property
    def check(self) -> Check | None:
        """Return whether it computes what its reference does, if that was asked."""
        if self.reference is None or self.reference is self.arm:
            return None
        checks = (view.check(self.reference, self.arm, self.arms) for view in all_views())
        return next(filter(None, checks), None)

    @property
    def is_baseline(self) -> bool:
        return self.against is self.arm

    @property
    def ratio(self) -> float:
        """Return the ratio to the baseline, or 1 for an arm that has none."""
        return self.difference.ratio if self.difference else 1

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.difference.interval if self.difference else None

    @property
    def verdict(self) -> str | None:
        return self.difference.verdict if self.difference else None

    def main_cause(self, metric: str | None) -> list[str]:
        return [text for each in self.explanations for text in each.main_cause(metric)]

    def explained_as_json(self) -> dict[str, object]:
        return {key: value for each in self.explanations for key, value in each.as_json().items()}


class Gate(NamedTuple):
    """What --max-regression found. It has passed if there is no reason why it fails."""

    limit: float
    reasons: list[str]


@dataclass(frozen=True)
class Comparison:
    # None if the arms have no metric that is worth comparing.
    metric: str | None
    # "higher" or "lower".
    better: str
    # The smallest change that matters, such as 0.02.
    min_effect: float
    # The baseline comes first.
    entries: list[Entry]
    warnings: list[str]
    findings: list[Tradeoff]
    measurement: Measurement
    # The arm that would have been the baseline, if it had had a value of the metric.
    passed_over: Arm | None = None
    # Why some arms are not comparable. If there is any reason, there is no winner.
    confounders: list[Confounder] = field(default_factory=list)
    # A sentence for each sweep that ended before all its runs had started.
    not_started: list[str] = field(default_factory=list)
    # If a search chose the runs: what it found, which takes the place of the usual answer.
    search_answer: list[str] = field(default_factory=list)
    # What the user named, but is missing from the comparison. A gate fails on each of these.
    omissions: list[str] = field(default_factory=list)
    gate: Gate | None = None

    @property
    def arms(self) -> list[Arm]:
        return [entry.arm for entry in self.entries]

    @property
    def paired(self) -> bool:
        """Return whether two sweeps are compared arm by arm, which gives several baselines."""
        return sum(entry.is_baseline for entry in self.entries) > 1

    @property
    def ranked(self) -> list[Entry]:
        """Return the entries that have a ratio to a baseline, from the best to the worst."""
        compared = [entry for entry in self.entries if entry.difference and not entry.is_baseline]
        return sorted(compared, key=lambda entry: self.loss(entry.ratio))

    @property
    def winner(self) -> Entry | None:
        """Return the best arm that beats the baseline, or the baseline if it beats all others."""
        ranked = [] if self.paired or self.confounders else self.ranked
        if ranked and all(entry.verdict == "worse" for entry in ranked):
            return self.entries[0]
        return next((entry for entry in ranked if entry.verdict == "better"), None)

    def loss(self, ratio: float) -> float:
        """Return how much worse than the baseline a ratio is: 0.1 is 10% worse, -0.1 is better."""
        return 1 - ratio if self.better == "higher" else ratio - 1


def measure(arms: Sequence[Arm], metric: str) -> Measurement:
    derived = next(filter(None, (view.measure(arms, metric) for view in all_views())), None)
    return derived or Measurement({arm: arm.values(metric) for arm in arms if arm.values(metric)})


def _pair_with_baselines(arms: Sequence[Arm], baseline: Arm) -> list[Entry]:
    """Return an entry for each arm, which says what the arm is compared with.

    Usually that is the baseline. But if another sweep repeats the arms of the baseline's sweep,
    each arm is compared with the arm of the same name in the baseline's sweep.
    """
    first_sweep = [arm for arm in arms if arm.selection == baseline.selection]
    # An arm's own name may have got a suffix, so this goes by the name of its runs.
    by_name = {arm.runs[0].name: arm for arm in first_sweep}
    is_repeated = any(arm not in first_sweep and arm.runs[0].name in by_name for arm in arms)
    if is_repeated and len(by_name) == len(first_sweep) > 1:
        return [Entry(arm, by_name.get(arm.runs[0].name)) for arm in arms]
    return [Entry(arm, baseline) for arm in arms]


def _own_baseline(arms: Sequence[Arm]) -> Arm | None:
    return next(filter(None, (view.own_baseline(arms) for view in all_views())), None)


def _default_metric(arms: Sequence[Arm]) -> str:
    """Return the metric that says most about these arms' speed, or "" if none does."""
    metric = next(filter(None, (view.default_metric(arms) for view in all_views())), "")
    # The wall time of a short training is mostly start-up, and says nothing about its speed.
    if metric == "wall_s" and any(
        "steps" in run.metrics for arm in arms for run in arm.good or arm.runs
    ):
        return ""
    return metric


def _full_name(metric: str, arms: Sequence[Arm]) -> str:
    """Let a figure that the job prints go by its own name, such as `score` for `train/score`."""
    names = {name for arm in arms for name in arm.metrics if name.endswith(f"/{metric}")}
    is_known = any(metric in arm.metrics for arm in arms)
    return names.pop() if len(names) == 1 and not is_known and metric not in SPEEDS else metric


def metric_of(arms: Sequence[Arm], named: str | None) -> str:
    return _full_name(named, arms) if named else _default_metric(arms)


def _value_warnings(entries: list[Entry], metric: str) -> Iterator[str]:
    """Yield warnings on the arms that have no value, or only one sample despite their repeats."""
    # An arm that failed is listed among the failures, with its cause.
    lacking = [e.arm for e in entries if e.why_no_figure and e.arm.good]
    lacking = [arm for arm in lacking if not arm.runs_with(metric)]
    for names, why in once((a.name, caveats.evidence_for_no_value(a, metric)) for a in lacking):
        yield f"{listing(names)} {'have' if names[1:] else 'has'} no {metric}. {why}".strip()
    identical = [entry.arm.name for entry in entries if entry.identical_repeats]
    if identical and len(entries) > 1:
        yield (
            f"The repeats gave identical values of {metric} in {listing(identical)}. They count "
            "as one sample, which gives no interval and no verdict."
        )


def _find_confounders(
    entries: Sequence[Entry], runs: Sequence[Run], metric: str, is_chosen: bool
) -> list[Confounder]:
    """Return why arms are not comparable. A user who chose the metric answers for the work."""
    arms = [entry.arm for entry in entries]
    found = [*confounders.of_loaded_files(arms, runs), *confounders.of_partial_values(arms, metric)]
    pairs = [(e.against, e.arm) for e in entries if e.against and e.difference]
    if metric in SPEEDS:
        found += confounders.of_untimed_arms(pairs, [a for a in arms if not a.runs_with(metric)])
    if not is_chosen:
        found += [*confounders.of_work(pairs, metric), *confounders.of_missing_counts(arms, metric)]
        found += confounders.of_kinds_of_step(pairs, metric)
    return found


def _withhold_verdicts(entries: Sequence[Entry], found: Sequence[Confounder]) -> None:
    confounded = {arm for confounder in found for arm in confounder.arms}
    for entry in entries:
        entry.is_confounded = entry.arm in confounded or entry.against in confounded
        if entry.is_confounded and entry.difference:
            entry.difference = Difference(entry.ratio)


def compare(
    selections: Sequence[Sequence[Run]],
    min_effect: float,
    metric: str | None = None,
    baseline: str | None = None,
    better: str | None = None,
    of_code: bool = False,
) -> Comparison:
    """Group the runs into arms, and compare each arm with the baseline.

    A selection is a list of runs that the user named together, such as one sweep. The baseline is
    the arm of that name if it has a value of the metric, or else the first arm that has one.
    `of_code` says that the arms are meant to differ in their code, as for a pull request.
    """
    arms = sorted(group(selections), key=lambda arm: arm.name != baseline)
    if baseline is not None and arms[0].name != baseline:
        names = "', '".join(arm.name for arm in arms[:20])
        raise UsageError(f"There is no arm '{baseline}'. Choose the baseline from '{names}'.")
    is_chosen = bool(metric)
    metric = metric_of(arms, metric)
    measurement = measure(arms, metric)
    measured = measurement.values
    better = better or better_direction(metric)
    if measured and better is None:
        raise UsageError(f"Is a higher {metric} better? Add --better higher or --better lower.")
    better = better or "lower"

    first = (None if baseline else _own_baseline(arms)) or arms[0]
    baseline_arm = first if first in measured else next(iter(measured), first)
    entries = _pair_with_baselines(arms, baseline_arm)
    # If two sweeps are compared arm by arm, the first arm stays the baseline of its own pair.
    passed_over = None if entries[arms.index(first)].is_baseline else first
    entries.sort(key=lambda entry: entry.arm is not baseline_arm)
    first_good = next((arm for arm in (first, *arms) if arm.good), first)
    has_one_baseline = all(entry.against is baseline_arm for entry in entries)

    # The more arms are tested, the wider each interval must be.
    tests = sum(e.arm in measured and e.against in measured for e in entries if not e.is_baseline)
    if any(run.params.get("repeats") == AUTO for arm in arms for run in arm.runs):
        tests *= len(LOOKS)
    for entry in entries if is_speed(metric, better) and not measurement.is_derived else ():
        if (base := entry.against) and base is not entry.arm and {base, entry.arm} <= {*measured}:
            for arm, run in outliers.blocking(
                base, entry.arm, metric, better, min_effect, tests
            ).items():
                arm.leave_out(run)
                measured[arm] = arm.values(metric)
    for entry in entries:
        entry.arms = arms
        entry.reference = first_good if has_one_baseline else entry.against
        if entry.arm in measured:
            own = measured[entry.arm]
            entry.identical_repeats = are_identical(own)
            if entry.is_baseline:
                entry.difference = Difference(1.0)
            elif (base := entry.against) and base in measured:
                entry.difference = difference(measured[base], own, better, min_effect, tests)
                entry.changes = measurement.changes(base, entry.arm)
                explained = (view.explain(base, entry, metric, min_effect) for view in all_views())
                entry.explanations = list(filter(None, explained))
        elif measured or entry.arm.is_partial(metric):
            evidence = caveats.evidence_for_no_value(entry.arm, metric)
            entry.why_no_figure = f"{caveats.why_no_value(entry.arm, metric)}. {evidence}".strip()

    reasons = _find_confounders(
        entries, [r for runs in selections for r in runs], metric, is_chosen
    )
    _withhold_verdicts(entries, reasons)

    warnings = [*_value_warnings(entries, metric), *measurement.warnings()]
    # An arm that failed early may have recorded too little, and would seem to differ in everything.
    usable = [arm for arm in arms if arm.good or arm in measured]
    warnings += caveats.comparability_warnings(usable, metric, of_code)
    warnings += [*caveats.disturbance_warnings(arms), *caveats.outlier_warnings(arms, metric)]
    found = [each for view in all_views() for each in view.tradeoffs(arms, min_effect, reasons)]
    warnings += left_out_remarks(selections)
    return Comparison(
        metric or None,
        better,
        min_effect,
        entries,
        warnings,
        found,
        measurement,
        passed_over,
        reasons,
    )


def with_sweeps(comparison: Comparison, sweeps: Sequence[Run], with_answer: bool) -> Comparison:
    """Add what the sweeps' own runs say: which runs never started, and what a search found."""
    not_started = [text for sweep in sweeps for text in caveats.not_started(sweep)]
    answer = sweeps[0].tags.get(tag_names.SEARCH, "") if with_answer and sweeps else ""
    if answer:
        # The values of a search are meant to differ, so there is no cause to look for.
        entries = [
            replace(entry, explanations=[e for e in entry.explanations if not e.is_guess])
            for entry in comparison.entries
        ]
        for entry in entries if _own_baseline(comparison.arms) else ():
            entry.difference = entry.difference and Difference(entry.ratio)
        comparison = replace(comparison, entries=entries)
    return replace(comparison, not_started=not_started, search_answer=answer.splitlines())


def as_configured(runs: Sequence[Run], hints: Hints) -> Comparison:
    """Compare the runs of one invocation, as its `compare.*` config keys ask."""
    return compare([runs], hints.min_effect_pct / 100, hints.metric, better=hints.better)
