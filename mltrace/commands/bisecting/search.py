"""Run a bisection as a sweep's search, and put what it found into words."""

from collections.abc import Callable, Sequence
from itertools import count
from statistics import geometric_mean

from mltrace.analysis.comparison import caveats, shapes
from mltrace.analysis.comparison.arms import group
from mltrace.analysis.comparison.compare import BY_SHAPE, Entry, as_configured
from mltrace.commands.bisecting.repository import Repository
from mltrace.errors import UsageError
from mltrace.record import tag_names
from mltrace.record.catalogue import better_direction
from mltrace.record.journal import Event, Tags
from mltrace.record.model import Outcome
from mltrace.record.run import Run
from mltrace.report import why
from mltrace.report.console import say
from mltrace.sweep.bisection import Bisection, Finding, Slowdown
from mltrace.sweep.points import Point, PointGroup
from mltrace.sweep.runs import PointResult
from mltrace.sweep.session import Search


class _NoResultYetError(Exception):
    """The bisection has asked for a run that has not been made."""


def _amount(slowdown: Slowdown) -> str:
    low, high = slowdown.interval
    return f"{slowdown.ratio:.3f} times as slow (95% interval {low:.3f} to {high:.3f})"


class CommitSearch(Search):
    """Proposes one run at a time, by going through the bisection again with the results so far."""

    def __init__(
        self,
        repository: Repository,
        ends: tuple[str, str],
        point_of: Callable[[str], Point],
        rounds: int,
    ) -> None:
        """`point_of` plans a commit's job, or raises UsageError."""
        self._repository, self._ends, self._point_of = repository, ends, point_of
        self._rounds = rounds
        # The point of each commit, or the reason why it has none.
        self._points: dict[str, Point | str] = {}
        for commit in ends:
            try:
                self._points[commit] = point_of(commit)
            except UsageError as error:
                raise UsageError(f"In commit {commit[:8]}: {error}") from None
        self.end_points = [point for point in self._points.values() if isinstance(point, Point)]
        self.first = self.end_points[0]
        self.metric = self.first.hints.metric
        # It is None until the search has ended.
        self.finding: Finding | None = None
        self._runs: list[Run | None] = []
        # The commit and the run of each trial. A commit that cannot be planned has no run.
        self._trials: list[tuple[str, Run | None]] = []
        self._sentences_said = 0

    def propose(self, results: Sequence[PointResult]) -> list[PointGroup]:
        for new in results[len(self._runs) :]:
            self._runs.append(Run.of(new.run, new.result) if new.run else None)
        self._trials = []
        unused, sentences = self._runs[::-1], count(1)

        def cost(commit: str) -> float | None:
            point = self._point(commit)
            if point and not unused:
                raise _NoResultYetError(point)
            run = unused.pop() if point else None
            self._trials.append((commit, run))
            return self._cost(run) if run else None

        def tell(text: str) -> None:
            if next(sentences) > self._sentences_said:
                self._sentences_said += 1
                say(text)

        min_effect = self.first.hints.min_effect_pct / 100
        try:
            bisection = Bisection(self._repository, cost, min_effect, self._rounds, tell)
            self.finding = bisection.find(*self._ends)
        except _NoResultYetError as wanted:
            return [list(wanted.args)]
        return []

    def _point(self, commit: str) -> Point | None:
        if commit not in self._points:
            try:
                self._points[commit] = self._point_of(commit)
            except UsageError as error:
                self._points[commit] = str(error)
                say(f"{commit[:8]} cannot run. {error}")
        point = self._points[commit]
        return point if isinstance(point, Point) else None

    def _cost(self, run: Run) -> float | None:
        """Return the run's metric, or its inverse if more is better. The first run chooses it."""
        if run.outcome != Outcome.OK:
            return None
        self.metric = self.metric or as_configured([run], self.first.hints).metric
        value = run.metrics.get(self.metric or "", 0)
        if self.metric == BY_SHAPE:
            for (times,) in shapes.measured_times(group([[run]])).values():
                value = geometric_mean(times.values())
        if value <= 0:
            return None
        return 1 / value if better_direction(self.metric or "") == "higher" else value

    def accepts(self, result: PointResult) -> bool:
        """Accept every failure, except that of a commit without which the search cannot go on."""
        failed = self.finding and self._points.get(self.finding.failed or "")
        is_fatal = isinstance(failed, Point) and failed.identity == result.point.identity
        return result.acceptable or not is_fatal

    def records(self) -> list[Event]:
        tags = {tag_names.ANSWER: self.answer()}
        if self.finding and self.finding.culprit:
            tags[tag_names.CULPRIT] = self.finding.culprit
        return [Tags(self.first.redactor.tree(tags))]

    def conclude(self, interrupted: bool) -> bool:
        return bool(self.finding and not self.finding.failed)

    def confirmation(self) -> Entry | None:
        """Return the culprit against its parent, in the runs that confirmed it."""
        if not (self.finding and self.finding.culprit and self.finding.step):
            return None
        runs = [run for _, run in self._trials[self.finding.step.trials] if run]
        return as_configured(runs, self.first.hints).entries[-1]

    def answer(self) -> str:
        """Say which commit is to blame, or why none is."""
        if not self.finding:
            return "The search was interrupted. Add resume=true to go on."
        ends, step, candidates = self.finding.ends, self.finding.step, self.finding.candidates
        if self.finding.failed or not ends:
            return f"No commit is blamed: {self._why_it_failed(self.finding.failed or '')}"
        if not (step and candidates):
            return f"No commit is blamed: {self._why_no_step(ends, step)}"
        names = list(map(self._repository.describe, candidates))
        measured = f"By {self.metric}, {step.new[:8]} is {_amount(step)} as"
        if self.finding.culprit:
            parts = [f"Commit {names[0]} made the job slower. {measured} its parent."]
        else:
            parts = [
                f"No commit is blamed: the slowdown came with one of {', '.join(names)}. Only the "
                f"last of them runs, so they cannot be told apart. {measured} {step.old[:8]}."
            ]
        confirmed = self.confirmation()
        parts += why.first_cause(confirmed, self.metric) if confirmed else []
        rest = ends.ratio / step.ratio
        if step.interval[1] < ends.interval[0] and rest > 1 + self.first.hints.min_effect_pct / 100:
            ranges = [(ends.old, step.old), (step.new, ends.new)]
            others = " and ".join(f"`{old[:8]} {new[:8]}`" for old, new in ranges if old != new)
            parts.append(
                f"That is only a part of the slowdown, as {ends.new[:8]} is {_amount(ends)} as "
                f"{ends.old[:8]}. To find the rest, bisect {others}."
            )
        return " ".join(parts)

    def _why_it_failed(self, commit: str) -> str:
        run = next((run for name, run in self._trials[::-1] if name == commit and run), None)
        if run is None:
            return f"no run of {commit[:8]} was recorded."
        arm = group([[run]])[0]
        if not arm.good:
            return (
                f"{commit[:8]} does not run. {caveats.evidence_for_no_value(arm, '').rstrip('.')}. "
                "Fix the cause, or choose another commit."
            )
        metric = self.metric or "step_time_s"
        evidence = (
            f"{caveats.why_no_value(arm, metric)}. {caveats.evidence_for_no_value(arm, metric)}"
        )
        return f"{evidence.strip()} Choose what to compare with compare.metric=NAME."

    def _why_no_step(self, ends: Slowdown, step: Slowdown | None) -> str:
        measured = f"By {self.metric}, {ends.new[:8]} is {_amount(ends)} as {ends.old[:8]}."
        more = f"To measure more closely, add repeats={2 * self._rounds}."
        if step:
            return (
                f"the ends differ, but no single commit was confirmed. {measured} The search led "
                f"to {step.new[:8]}, which is {_amount(step)} as {step.old[:8]}. The slowdown may "
                f"be spread over many commits. {more}"
            )
        if ends.verdict == "better":
            return f"BAD is faster than GOOD. {measured}"
        if ends.verdict == "same":
            return f"the ends differ by less than {self.first.hints.min_effect_pct:g}%. {measured}"
        return f"the ends do not differ by more than noise. {measured} {more}"
