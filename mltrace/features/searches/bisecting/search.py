"""Run a bisection as a sweep's search."""

from collections.abc import Callable
from contextlib import suppress

from mltrace.comparison.arms import group
from mltrace.comparison.compare import Entry, as_configured, measure
from mltrace.comparison.view import Check
from mltrace.console import say
from mltrace.errors import UsageError
from mltrace.features.check import checks
from mltrace.features.searches.bisecting import wording
from mltrace.features.searches.bisecting.bisection import Bisection, Finding
from mltrace.features.searches.bisecting.repository import Repository
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Answer, Outcome
from mltrace.record.run import Run
from mltrace.sweep.points import Point
from mltrace.sweep.runs import PointResult, recorded_runs
from mltrace.sweep.search import InterruptedSearchError, Search, Steps


class CommitSearch(Search):
    """Runs the commits that a Bisection asks for, one at a time."""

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
        # The point of each commit. None is a commit that cannot be planned.
        self._points: dict[str, Point | None] = {}
        groups = []
        for commit in ends:
            try:
                point = self._points[commit] = point_of(commit)
            except UsageError as error:
                raise UsageError(f"In commit {commit[:8]}: {error}") from None
            groups.append([point])
        super().__init__(groups)
        self.metric = self.first.hints.metric
        self._min_effect = self.first.hints.min_effect_pct / 100
        # It is None until the search has ended.
        self.finding: Finding | None = None
        # The commit and the run of each trial. A commit that cannot be planned has no run.
        self._trials: list[tuple[str, Run | None]] = []

    def steps(self) -> Steps[Answer]:
        bisection = Bisection(self._repository, self._try, self._min_effect, self._rounds, say)
        with suppress(InterruptedSearchError):
            self.finding = yield from bisection.find(*self._ends)
        return Answer(self.sentences(), {}, succeeded=not (self.finding and self.finding.failed))

    def _try(self, commit: str) -> Steps[float | None]:
        """Run a commit once, and return its cost."""
        if commit not in self._points:
            try:
                self._points[commit] = self._point_of(commit)
            except UsageError as error:
                self._points[commit] = None
                say(f"{commit[:8]} cannot run. {error}")
        point = self._points[commit]
        runs = recorded_runs((yield [[point]])) if point else []
        self._trials.append((commit, runs[0] if runs else None))
        return self._cost(runs[0]) if runs else None

    def _cost(self, run: Run) -> float | None:
        """Return the run's metric, or its inverse if more is better. The first run chooses it."""
        if run.outcome != Outcome.OK:
            return None
        self.metric = self.metric or as_configured([run], self.first.hints).metric
        values = measure(group([[run]]), self.metric or "").values
        if not values:
            return None
        ((value,),) = values.values()
        better = self.first.hints.better or better_direction(self.metric or "")
        return 1 / value if better == "higher" else value

    def accepts(self, result: PointResult) -> bool:
        """Accept every failure, except that of a commit without which the search cannot go on."""
        failed = self._points.get(self.finding.failed or "") if self.finding else None
        is_fatal = failed is not None and failed.identity == result.point.identity
        return result.acceptable or (result.result is not None and not is_fatal)

    def confirmation(self) -> Entry | None:
        """Return the culprit against its parent, in the runs that confirmed it."""
        if not (self.finding and self.finding.culprit and self.finding.step):
            return None
        runs = [run for _, run in self._trials[self.finding.step.trials] if run]
        return as_configured(runs, self.first.hints).entries[-1]

    def _checked(self) -> tuple[str, str]:
        """Return the culprit after its parent or, without a culprit, the two ends."""
        confirmed = self.confirmation()
        if confirmed and confirmed.against:
            return confirmed.against.runs[0].name, confirmed.arm.runs[0].name
        return self._ends[0][:8], self._ends[1][:8]

    def check(self) -> Check | None:
        """With check=true, return whether the later of those commits computes the same."""
        runs = [run for _, run in self._trials if run]
        if not self.first.config.check:
            return None
        before, after = ([run for run in runs if run.name == name] for name in self._checked())
        return checks.check(before, after, runs[:1])

    def sentences(self) -> list[str]:
        sentences = self._sentences()
        if self.finding and not self.finding.failed and (check := self.check()):
            before, after = self._checked()
            sentences.append(f"The check of {after} against {before} says {check.verdict}.")
            sentences.append(check.reason)
        return list(self.first.redactor.tree(sentences))

    def _sentences(self) -> list[str]:
        finding, metric = self.finding, self.metric or "step_time_s"
        if not finding:
            return ["The search was interrupted.", "Add resume=true to go on."]
        if finding.failed:
            return wording.failure(finding.failed, dict(self._trials)[finding.failed], metric)
        if not finding.candidates:
            return wording.no_candidate(finding, metric, self._min_effect, self._rounds)
        confirmed = self.confirmation()
        cause = confirmed.main_cause(metric) if confirmed else []
        return wording.blame(finding, metric, self._min_effect, self._repository.describe) + cause
