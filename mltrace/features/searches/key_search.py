"""`search.key`: find the largest value of a key that runs, or its best one, for each arm."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from statistics import fmean

from mltrace.comparison.view import SPEEDS
from mltrace.config.compose import Composer
from mltrace.config.unused_vars import is_used
from mltrace.config.usage_errors import unknown_key
from mltrace.errors import UsageError
from mltrace.features.searches.next_value import best_of, next_for_best, next_for_largest
from mltrace.features.searches.trials import Trials, is_too_large
from mltrace.jobs.common import SteppedConfig
from mltrace.jobs.values import flatten
from mltrace.record.catalogue import SEARCH_VALUE, key_part
from mltrace.record.model import Answer
from mltrace.record.run import Run
from mltrace.report.layout import stated
from mltrace.sweep.points import Point, PointGroup, plan_drafts, points_in, swept_word
from mltrace.sweep.runs import PointResult
from mltrace.sweep.search import InterruptedSearchError, Search, Steps
from mltrace.wording import listing

# A job's memory peaks within its first few steps, once the optimizer has its state.
_STEPS_OF_A_TRIAL = 10
# Without search.max, a search goes up to this many times the value that it starts from.
_DEFAULT_RANGE = 1024


def _starting_value(point: Point, key: str) -> int:
    """Return the key's value for the point, or raise UsageError if it cannot be searched."""
    if key in dict(point.draft.swept):
        raise UsageError(f"{key} is both swept and searched. Give it one value to start from.")
    text = flatten(asdict(point.config)).get(key)
    if text is None and "." not in key:
        raise UsageError(f"search.key: {unknown_key(key, point.draft.job)}")
    if text is None:
        raise UsageError(f"search.key={key} is not set. Check it, or add a start such as {key}=1.")
    if not text.isdecimal():
        raise UsageError(f"A search starts from a whole number, and not {key}={text}. Give one.")
    return int(text)


def _how_long(setting: str, runs: Sequence[Run]) -> list[str]:
    """Say for how many steps a value was tried, as a later step may need more memory."""
    steps = min(run.metrics.get("steps", 0) for run in runs)
    if not steps:
        return []
    text = f"{setting} ran for {steps:,.0f} step{'s' * (steps > 1)}."
    until = runs[0].params.get("until", "")
    if until == "steady" or (until.isdecimal() and steps >= int(until)):
        text += " If a later batch or an evaluation needs more memory, raise until."
    return [text]


class _ArmSearch:
    """The search of one arm. Its answer is empty until its steps have ended."""

    def __init__(self, composer: Composer, point: Point) -> None:
        settings = point.config.search
        if settings.key is None:
            raise UsageError(f"{point.name} has no search.key. Give it to all arms, or to none.")
        self._composer = composer
        self._point = point
        self._key, self._goal = settings.key, settings.goal or "largest"
        self._start = _starting_value(point, self._key)
        self._limit = max(self._start, 1) * _DEFAULT_RANGE if settings.max is None else settings.max
        if self._limit < self._start:
            raise UsageError(
                f"search.max={self._limit} is below {self._key}={self._start}, where the search "
                "starts. Raise the first, or lower the second."
            )
        self._effect = point.hints.min_effect_pct / 100
        self._trials = Trials(self._key, point.hints)
        self.name = " ".join(
            swept_word(point.draft, key, point.redactor) for key in point.draft.chosen
        )
        self.answer: list[str] = []
        self.found: int | None = None
        self.first_trial = self._plan(self._start)
        draft = point.draft
        if self._key.startswith("vars.") and not (draft.launcher or is_used(draft, self._key)):
            raise UsageError(
                f"Nothing uses {self._key}, so there is nothing to search. Write "
                f"'${{{self._key}}}' in the command, or in a value of args.* or env.*."
            )

    def _plan(self, value: int) -> list[PointGroup]:
        """Return the groups that try a value, of which there is one for each repeat."""
        draft = self._composer.trial([f"{self._key}={value}"], self._point.draft)
        config = self._point.config
        draft.config.allow = sorted({*map(str, self._point.plan.allow), "oom"} - {"ok"})
        if isinstance(config, SteppedConfig) and config.until is None:
            if self._goal == "largest":
                draft.config.until = _STEPS_OF_A_TRIAL
            elif config.compare.metric in (None, *SPEEDS):
                draft.config.until = "steady"
        groups = plan_drafts(self._composer, [draft], is_whole_sweep=False)
        # The arm's redactor also knows the secrets of the other arms.
        return [[replace(p, redactor=self._point.redactor) for p in group] for group in groups]

    def _next_value(self) -> int | None:
        known = (self._trials.too_large, self._start, self._limit)
        if self._goal == "largest":
            return next_for_largest(self._trials.memory_shares(), *known)
        return next_for_best(self._trials.scores(), *known, self._effect)

    def steps(self) -> Steps[None]:
        value = self._start
        try:
            self._trials.add(value, (yield self.first_trial))
            while (following := self._next_value()) is not None:
                value = following
                self._trials.add(value, (yield self._plan(value)))
            self._conclude()
        except UsageError as error:
            reason = self._point.redactor.text(str(error))
            self.answer = [f"The search stopped at {self._key}={value}.", reason]

    def progress(self) -> list[str]:
        """Say how far a search that has not ended has come."""
        ran = f" {self._key}={max(self._trials.ran)} ran." if self._trials.ran else ""
        return ["The search was interrupted.", f"{ran} Add resume=true to go on.".strip()]

    def _conclude(self) -> None:
        key, trials = self._key, self._trials
        if not trials.ran:
            self.answer = [f"No {key} runs: even {min(trials.too_large)} is too large."]
            return
        if self._goal == "largest":
            self.found = max(trials.ran)
            self.answer = [f"The largest {key} that runs is {self.found}."]
            if trials.too_large:
                self.answer.append(f"{key}={self.found + 1} is too large.")
        else:
            self._conclude_best()
        if self.found == self._limit:
            self.answer.append("That is the limit of the search. To go on, raise search.max.")
        if self._goal == "largest":
            self.answer += _how_long(f"{key}={self.found}", trials.ran[max(trials.ran)])

    def _conclude_best(self) -> None:
        key, scores = self._key, self._trials.scores()
        best = self.found = best_of(scores)
        metric = self._trials.comparison().metric or ""
        values = [run.metrics[metric] for run in self._trials.ran[best] if metric in run.metrics]
        figure = f", with {stated(metric, fmean(values))}" if values else ""
        self.answer = [f"The best {key} is {best}{figure}."]
        others = {value: score for value, score in scores.items() if value != best}
        close = [str(v) for v in sorted(others) if others[v] * (1 + self._effect) >= scores[best]]
        if close:
            self.answer.append(f"Within {100 * self._effect:g}% of it: {listing(close)}.")
        if best == min(scores) > 1:
            self.answer.append(f"No smaller value was tried. Start from a lower {key} for that.")
        if others:
            rivals = f"{key}={best_of(others)},{best}"
            self.answer.append(f"For a verdict, sweep -m {rivals} repeats=auto.")


def _side_by_side(searches: Sequence[Steps[None]]) -> Steps[None]:
    """Run searches together. Each round has the next groups of every one that has not ended."""
    waiting = {search: next(search) for search in searches}
    while waiting:
        results = iter((yield [group for groups in waiting.values() for group in groups]))
        for search, groups in list(waiting.items()):
            try:
                waiting[search] = search.send([next(results) for _ in points_in(groups)])
            except StopIteration:
                del waiting[search]


class KeySearch(Search):
    """Runs a search for each arm."""

    def __init__(self, composer: Composer, groups: list[PointGroup]) -> None:
        """`groups` are the arms, with the values that their searches start from."""
        super().__init__(groups)
        # The repeats of an arm are the same object.
        self._arms = [_ArmSearch(composer, point) for point in dict.fromkeys(g[0] for g in groups)]
        self.groups = [group for arm in self._arms for group in arm.first_trial]

    def accepts(self, result: PointResult) -> bool:
        return result.acceptable or is_too_large(result)

    def steps(self) -> Steps[Answer]:
        with suppress(InterruptedSearchError):
            yield from _side_by_side([arm.steps() for arm in self._arms])
        sentences, metrics = [], {}
        has_one_arm = len(self._arms) == 1
        names = [key_part(arm.name) for arm in self._arms]
        for number, (arm, name) in enumerate(zip(self._arms, names, strict=True)):
            headline, *rest = arm.answer or arm.progress()
            sentences += [headline if has_one_arm else f"{arm.name}: {headline}", *rest]
            if arm.found is not None:
                # Respelling can give two arms the same name.
                suffix = f"/{name}" if names.count(name) == 1 else f"/{name}_{number}"
                metrics[SEARCH_VALUE + ("" if has_one_arm else suffix)] = float(arm.found)
        return Answer(sentences, metrics, succeeded=all(a.found is not None for a in self._arms))
