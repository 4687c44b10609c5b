"""Follow each job through time, and find the runs at which its metric moved to a new level."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from mltrace.comparison import levels
from mltrace.comparison.arms import Arm, counted, differing_keys, group
from mltrace.comparison.compare import Gate, measure, metric_of
from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.record.catalogue import better_direction
from mltrace.record.run import Run
from mltrace.wording import listing

# A run with one of these tags ran old code, or has distorted times.
_NOT_OF_HISTORY = (tag_names.BISECTS, tag_names.REPRODUCES, tag_names.TIMED_UNDER)


@dataclass(frozen=True, eq=False)
class Point:
    """One job's runs in one invocation. Its repeats share that day's noise, so they count once."""

    arm: Arm
    value: float | None

    @property
    def run(self) -> Run:
        return self.arm.representative

    @property
    def commit(self) -> str | None:
        return self.arm.tags.get(tag_names.COMMIT)


class Level(NamedTuple):
    points: list[Point]
    # Its value at each end. The two are the same unless it drifts.
    start: float
    end: float


class Shift(NamedTuple):
    """A change from one level to the next."""

    before: Level
    after: Level

    @property
    def ratio(self) -> float:
        return self.after.start / self.before.end

    @property
    def sides(self) -> tuple[Point, Point]:
        """Return the last point of the old level, and the first of the new one."""
        return self.before.points[-1], self.after.points[0]

    @property
    def other_differences(self) -> list[str]:
        """Return what differs between its sides apart from the commit, and may be the cause."""
        facts = [
            {**p.arm.config, **p.arm.environment, "host": p.arm.tags.get(tag_names.HOST, "")}
            for p in self.sides
        ]
        # With a commit, the script differs only if the commit or the uncommitted changes do.
        implied = ("commit", "script hash") if self.sides[1].commit else ()
        return [key for key in differing_keys(facts) if key not in implied]


@dataclass(frozen=True)
class Series:
    """One metric of one job, the oldest point first."""

    name: str
    metric: str
    better: str
    points: list[Point]
    levels: list[Level]

    @property
    def shifts(self) -> list[Shift]:
        return [Shift(*pair) for pair in pairwise(self.levels)]

    @property
    def measured(self) -> list[Point]:
        return [point for point in self.points if point.value]

    def loss(self, ratio: float) -> float:
        return 1 - ratio if self.better == "higher" else ratio - 1


@dataclass(frozen=True)
class History:
    series: list[Series]
    warnings: list[str]
    gate: Gate | None = None


def is_one_job_over_time(arms: Sequence[Arm]) -> bool:
    commits = {arm.tags.get(tag_names.COMMIT) for arm in arms}
    return len(commits) >= levels.MIN_VALUES and not differing_keys([arm.config for arm in arms])


def _time(arm: Arm) -> float:
    return arm.runs[0].created


def _jobs(runs: Sequence[Run]) -> list[list[Arm]]:
    """Return the arms of each job, the oldest first.

    A job is a config on one kind of GPU. It goes on under its name if its config is changed, but
    not if the old config is still run.
    """
    invocations = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.created):
        invocations[run.sweep or run.id].append(run)
    by_config = defaultdict(list)
    for arm in sorted(group(list(invocations.values())), key=_time):
        hidden = (arm.tags.get(tag_names.GPU), arm.tags.get(tag_names.MASKED_VALUES))
        by_config[arm.runs[0].kind, hidden, frozenset(arm.config.items())].append(arm)
    jobs: list[list[Arm]] = []
    by_name: dict[object, list[Arm]] = {}
    for arms in by_config.values():
        first = arms[0].runs[0]
        key = (first.kind, first.name, first.tags.get(tag_names.GPU))
        last = by_name[key][-1].runs[0] if key in by_name else None
        if last and last.created < first.created and (last.sweep or last.id) != first.sweep:
            by_name[key] += arms
        else:
            by_name[key] = arms
            jobs.append(arms)
    return jobs


def _names(jobs: Sequence[list[Arm]]) -> Iterator[str]:
    """Yield each job's name. Those that share one are told apart by what differs."""
    facts = [{**job[-1].config, "GPU": job[-1].tags.get(tag_names.GPU, "-")} for job in jobs]
    names = [job[-1].runs[0].name for job in jobs]
    for name, own in zip(names, facts, strict=True):
        keys = differing_keys([each for n, each in zip(names, facts, strict=True) if n == name])
        yield " ".join([name, *(f"{key}={own.get(key, '-')}" for key in keys)])


def _series(
    name: str, arms: list[Arm], metric: str | None, better: str | None, min_effect: float
) -> Series | None:
    metric = metric_of(arms, metric)
    values = measure(arms, metric).values
    if not values:
        return None
    better = better or better_direction(metric)
    if better is None:
        raise UsageError(f"Is a higher {metric} better? Add --better higher or --better lower.")
    points = [Point(arm, fmean(values[arm]) if arm in values else None) for arm in arms]
    measured, means = [p for p in points if p.value], [p.value for p in points if p.value]
    found = [
        Level([measured[n] for n in level], *levels.ends([means[n] for n in level], min_effect))
        for level in levels.find(means, min_effect)
    ]
    return Series(name, metric, better, points, found)


def of(
    runs: Sequence[Run], metrics: Sequence[tuple[str | None, str | None]], min_effect: float
) -> History:
    """Return the history of the runs' jobs. `metrics` pairs each metric with its direction."""
    kept = [run for run in counted(runs) if run.tags.keys().isdisjoint(_NOT_OF_HISTORY)]
    jobs = _jobs(kept)
    series, lacking = [], []
    for name, arms in zip(_names(jobs), jobs, strict=True):
        for metric, better in metrics:
            if found := _series(name, arms, metric, better, min_effect):
                series.append(found)
            else:
                lacking.append(f"{name} ({metric})" if metric else name)
    if not series:
        wanted = listing(metric or "steady-state figure" for metric, _ in metrics)
        raise UsageError(
            f"No run that is ok and counts has a {wanted}. Name other runs or metrics."
        )
    warnings = [f"No run that is ok has a value in {listing(lacking)}."] if lacking else []
    if count := len(runs) - len(kept):
        reasons = "excluded, replaced, reproduced, part of a bisection, or slowed by a profiler"
        warnings.append(f"{count} of the runs do not count, as they are {reasons}.")
    return History(series, warnings)
