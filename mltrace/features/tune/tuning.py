"""Decide which speed-ups to try, which to keep, and whether the best set is really faster.

The trials only choose a set. Its speed-up comes from new runs, as the best of several noisy trials
would look better than it is. If time is short, a trial that owes nothing to luck counts too.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from mltrace.comparison.verdict import LOOKS, Difference, difference
from mltrace.comparison.view import Check, Sameness
from mltrace.features.tune.speedups import SPEEDUPS, Costs
from mltrace.sweep.search import Steps

Names = tuple[str, ...]
# A speed-up is tried if it promises this share of a step, and kept if its trial gains as much.
_MIN_GAIN = 0.03
# Before compile's trial, this is enough if the GPU sets the pace. Compiling can multiply such a
# gain's share, and seldom leaves the time for a second chance.
_GROWING_GAIN = 0.01
# One that gained nothing is tried again once the others have made the job this much faster.
_SECOND_CHANCE = 1.15
# A smaller gain than this leaves room for a rival to take its place. It must also show twice,
# unless the GPU sets the pace, which then hardly varies from run to run.
_CLEAR_GAIN = 1.25
# Each of a pair takes the other's place. Together, compile and cuda_graphs can end a job long after
# a trial has ended, as a capture of compiled code may fail at the first evaluation.
_RIVALS = {"tf32": "bf16", "bf16": "tf32", "compile": "cuda_graphs", "cuda_graphs": "compile"}
# A trial is stopped once it has taken this many times as long as the best so far.
_PATIENCE = 3
_MIN_REPEATS = 2
BASELINE_PASSES = 3
# The time that is kept free for a compilation, until one has been timed. The trial compiles, and so
# does its pass of the check.
_COMPILE_S = 30.0
NO_TIME = "not tried, as tune.budget_s ran out"


class Stage(StrEnum):
    SURVEY = "survey"
    TRIAL = "trial"
    CONFIRMATION = "confirmation"


@dataclass(frozen=True)
class Measured:
    """What one run showed."""

    # The time for a unit of work, or None for a run that failed or gave no speed.
    cost: float | None
    costs: Costs | None = None
    step_s: float = 0.0
    # The relative uncertainty of the cost.
    error: float = 0.0
    # How long another such run would take, its pass of the check, and the compiling in it.
    run_s: float = 0.0
    pass_s: float = 0.0
    compile_s: float = 0.0
    is_gpu_bound: bool = False
    failure: str = ""
    # Whether it was stopped at its time limit.
    is_cut: bool = False
    # Why each speed-up that had no effect had none.
    obstacles: dict[str, str] = field(default_factory=dict)


class Rung(NamedTuple):
    """A set of speed-ups, and its trial. It has one more than the rung below."""

    names: Names
    trial: Measured
    # Whether the gain was so clear, or the pace so steady, that luck did not put the trial here.
    is_sure: bool = False


class Choice(NamedTuple):
    # The rungs up to the chosen set, from the job as it is.
    ladder: list[Rung]
    check: Check

    @property
    def names(self) -> Names:
        return self.ladder[-1].names

    def gains(self) -> dict[str, float]:
        """Return how many times as fast each speed-up made the job in its trial."""
        gains: dict[str, float] = {}
        for below, rung in zip(self.ladder, self.ladder[1:], strict=False):
            name = rung.names[-1]
            gains[name] = _gain(below.trial, rung.trial) * gains.pop(_RIVALS.get(name, ""), 1)
        return gains


def _gain(before: Measured, after: Measured) -> float:
    return (before.cost or math.nan) / (after.cost or math.nan)


def _compile_s(name: str) -> float:
    return _COMPILE_S * (name == "compile")


def setting(names: Names) -> str:
    return f"speedups=[{','.join(names)}]"


def unconfirmed(names: Names, gain: float) -> str:
    return f"{setting(names)} was {gain:.2f} times as fast in one trial, but tune.budget_s ran out"


class Tuning:
    def __init__(
        self,
        run: Callable[[Names, Stage, float], Steps[Measured]],
        check: Callable[[Names], Check],
        doubtful: Callable[[], Set[str]],
        seconds_left: Callable[[], float],
        min_effect: float,
        say: Callable[[str], None],
    ) -> None:
        """`run` takes a time limit. `check` needs a repeat of the set, and one of the baseline.

        So does `doubtful`, which names the speed-ups that the check is not expected to decide on.
        They are tried last, so that one ladder holds both the verified set and the unverified one.
        """
        self._run, self._check, self._seconds_left, self._say = run, check, seconds_left, say
        self._min_effect, self._find_doubtful = min_effect, doubtful
        # Why each speed-up is not in the best set. If that lacks a name, why it had no trial.
        self.rejected: dict[str, str] = {}
        self.untried: dict[str, str] = {}
        self.lacked_time = False
        self.verified: Choice | None = None
        self.unverified: Choice | None = None
        # The runs that confirm each set. The empty one is the baseline.
        self.repeats: dict[Names, list[Measured]] = defaultdict(list)
        self._trials: dict[frozenset[str], Measured] = {}
        self.checks: dict[Names, Check] = {}
        self._ladder: list[Rung] = []
        # The speed-ups that are left, each with the cost at which it was last tried.
        self._left: dict[str, float] = {}
        self._is_forced = False
        self._doubtful: Set[str] = frozenset()

    def steps(self, survey: Measured, names: Sequence[str], is_forced: bool) -> Steps[None]:
        """Search among these names. With `is_forced`, try them whatever the profile promises."""
        self._ladder, self._is_forced = [Rung((), survey, survey.is_gpu_bound)], is_forced
        self._left = dict.fromkeys(names, math.inf)
        # The baseline's passes are needed only once something has helped.
        yield from self._climb()
        if len(self._ladder) == 1 or not (yield from self._check_baseline()):
            return
        # The baseline may be one that nothing can be checked against.
        can_verify = self._check(()).verdict is Sameness.SAME
        while True:
            yield from self._climb()
            self._descend_in_time()
            if len(self._ladder) == 1:
                break
            check = yield from self._checked(self._ladder)
            if not check:
                self._give_up_top()
            elif check.verdict is Sameness.SAME or not (can_verify or check.is_different):
                break
            elif check.is_different or not (yield from self._drop_doubtful(check)):
                yield from self._drop_culprit(can_verify)
        yield from self._confirm()

    def _check_baseline(self) -> Steps[bool]:
        """Run the baseline with its passes, and return whether that succeeded in time."""
        survey = self._ladder[0].trial
        if self._seconds_left() >= BASELINE_PASSES * survey.pass_s + survey.run_s:
            yield from self._repeat(())
        if not any(run.cost for run in self.repeats[()]):
            self._give_up_top()
            self.untried = dict.fromkeys(self._left, NO_TIME) | self.untried
            return False
        self._doubtful = self._find_doubtful()
        self._review_first_gain()
        return True

    def _review_first_gain(self) -> None:
        """Take the first speed-up back if the baseline's repeat or its passes speak against it."""
        (_, base, is_sure), first = self._ladder
        (name,), (again,) = first.names, self.repeats[()]
        if not is_sure and _gain(base, again) > 1:
            # A survey that was slow by chance would lend its loss to the first speed-up.
            base, self._ladder[0] = again, Rung((), again)
        gain = _gain(base, first.trial)
        if not is_sure and gain < 1 + _MIN_GAIN:
            self._left[name], self._ladder = base.cost or 0, self._ladder[:1]
            self.rejected[name] = f"no clear gain ({gain:.2f} times as fast)"
            self._say(f"{name}: {self.rejected[name]} against the baseline's repeat.")
        elif name in self._doubtful:
            self._left[name], self._ladder = math.inf, self._ladder[:1]
            self.rejected[name] = unconfirmed(first.names, gain)

    def _reserve_s(self, top: Rung, count: int = _MIN_REPEATS) -> float:
        """Return the time that checking a set and giving it this many repeats would take."""
        arms = [top]
        if not self._doubtful.isdisjoint(top.names):
            arms += self._undoubted_rungs()[1:][-1:]
        spared_s = sum(rung.trial.run_s for rung in (self._ladder[0], *arms) if rung.is_sure)
        return sum(arm.trial.pass_s for arm in arms) + self._seconds_for(arms, count) - spared_s

    def _undoubted_rungs(self) -> list[Rung]:
        return [rung for rung in self._ladder if self._doubtful.isdisjoint(rung.names)]

    def _descend_in_time(self) -> None:
        """Give up the highest rungs if their check would leave no time to confirm any."""
        while len(self._ladder) > 2 and self._ladder[-1].names not in self.checks:
            if self._reserve_s(self._ladder[-1]) <= self._seconds_left():
                break
            self._give_up_top()

    def _give_up_top(self) -> None:
        *lower, (names, trial, _) = self._ladder
        self.rejected[names[-1]] = unconfirmed(names, _gain(lower[0].trial, trial))
        self._ladder, self.lacked_time = lower, True
        self._left.pop(names[-1], None)

    def _candidates(self) -> list[str]:
        """Return what is worth a trial, by its promise for its time. Note why the rest is not."""
        best = self._ladder[-1].trial
        gains = Choice(self._ladder, Check.unknown("")).gains()
        promises = {}
        for name, tried_at in self._left.items():
            is_taken = any(name in rung.names for rung in self._ladder)
            if is_taken or tried_at < _SECOND_CHANCE * (best.cost or 0):
                continue
            promise = SPEEDUPS[name].promise(best.costs) / best.step_s if best.costs else 0
            if name == "tf32" and gains.get("bf16", 0) > _CLEAR_GAIN:
                self.untried[name] = "not tried, as bf16 takes its place"
            elif promise < _MIN_GAIN and not self._is_forced:
                self.untried[name] = "not tried, as the profile promises too little"
            else:
                promises[name] = name not in self._doubtful, promise / self._trial_s(name)
        return sorted(promises, key=lambda name: promises[name], reverse=True)

    def _trial_s(self, name: str) -> float:
        return self._ladder[-1].trial.run_s + 2 * _compile_s(name)

    def _spare_s(self, name: str) -> float:
        """Return the time that trials may take. A first gain is worth knowing even unconfirmed."""
        names, best, _ = self._ladder[-1]
        # Two repeats seldom settle a verdict if the host sets the pace.
        count = _MIN_REPEATS if self._ladder[0].is_sure else LOOKS[0]
        hoped = Rung((*names, name), best, best.is_gpu_bound)
        reserve_s = self._reserve_s(hoped, count) + _compile_s(name)
        return self._seconds_left() - (reserve_s if names else 0)

    def _try(self, names: Names, name: str) -> Steps[Measured]:
        best = self._ladder[-1].trial
        patience_s = _PATIENCE * (best.run_s + best.compile_s) + _COMPILE_S
        limit_s = min(self._spare_s(name), math.inf if name == "compile" else patience_s)
        trial = yield from self._run(names, Stage.TRIAL, limit_s)
        if trial.is_cut and limit_s == patience_s:
            return Measured(None, failure=f"it hung or was far slower, for {limit_s:.0f} s")
        self.lacked_time |= trial.is_cut
        return trial

    def _climb(self) -> Steps[None]:
        """Try speed-ups. Until the baseline has had its passes, stop at the first gain."""
        while (self.repeats[()] or len(self._ladder) == 1) and (waiting := self._candidates()):
            (below, best, _), name = self._ladder[-1], waiting[0]
            names = (*(each for each in below if each != _RIVALS.get(name)), name)
            had_trial, self._left[name] = math.isfinite(self._left[name]), best.cost or 0
            if frozenset(names) not in self._trials:
                if self._spare_s(name) < best.run_s + _compile_s(name):
                    self.untried[name] = NO_TIME
                    self.lacked_time |= not had_trial
                    continue
                self._trials[frozenset(names)] = yield from self._try(names, name)
            yield from self._judge(Rung(names, self._trials[frozenset(names)]), waiting[1:])

    def _judge(self, rung: Rung, waiting: list[str]) -> Steps[None]:
        (below, best, _), name, trial = self._ladder[-1], rung.names[-1], rung.trial
        gain, idle, rival = _gain(best, trial), trial.obstacles, _RIVALS.get(name, "")
        is_steady = best.is_gpu_bound and trial.is_gpu_bound
        is_sure = is_steady or gain >= _CLEAR_GAIN
        may_grow = is_steady and "compile" in waiting
        least = _GROWING_GAIN if may_grow else max(_MIN_GAIN, self._min_effect)
        needed = 1 + max(least, math.hypot(best.error, trial.error) / 2)
        # Trials of the other speed-ups are worth more than a second look at this one.
        spoken_for_s = self._reserve_s(rung) + sum(map(self._trial_s, waiting))
        has_time = self._seconds_left() > spoken_for_s + best.run_s + trial.run_s
        if gain >= needed and has_time and not is_sure:
            # One of the two runs may have been lucky.
            before = yield from self._try(below, "")
            second = yield from self._try(rung.names, name)
            gain = again if (again := _gain(before, second)) < needed else gain
            trial = second if second.failure and not second.is_cut else trial
        if trial.cost is None or idle:
            del self._left[name]
            other = next(iter(idle), "")
            why = (
                f"no effect, as {idle[name]}" if name in idle else f"{other} has no effect with it"
            )
            (self.untried if trial.is_cut else self.rejected)[name] = trial.failure or why
        elif gain < needed:
            words = "slower" if gain < 1 / needed else "no clear gain"
            self.rejected[name] = f"{words} ({gain:.2f} times as fast)"
        else:
            self.rejected.pop(name, None)
            if rival in below:
                self.rejected[rival] = f"{name} is faster in its place"
            self._ladder = [*self._ladder, rung._replace(is_sure=is_sure)]
        stays = f"{gain:.2f} times as fast, so it stays"
        self._say(f"{name}: {trial.failure or self.rejected.get(name, stays)}.")

    def _checked(self, ladder: list[Rung]) -> Steps[Check | None]:
        """Check and offer the top set, if there is time. Its run is the first of its repeats."""
        names, trial, _ = top = ladder[-1]
        if names not in self.checks:
            # A verified set must not lose the time that confirming it takes.
            least_s = self._reserve_s(top) if self.verified else trial.pass_s + trial.run_s
            if self._seconds_left() < least_s or (yield from self._repeat(names)).is_cut:
                return None
            self.checks[names] = self._check(names)
            self._say(f"The check of [{','.join(names)}] says {self.checks[names].verdict}.")
        self._offer(Choice(ladder, self.checks[names]))
        return self.checks[names]

    def _offer(self, choice: Choice) -> None:
        """Keep the fastest set that is verified, and the fastest that may be right."""

        def fastest(known: Choice | None) -> Choice:
            is_known = known and _gain(known.ladder[-1].trial, choice.ladder[-1].trial) <= 1
            return known if known and is_known else choice

        if choice.check.verdict is Sameness.SAME:
            self.verified = fastest(self.verified)
        elif not choice.check.is_different:
            self.unverified = fastest(self.unverified)
        elif self.unverified and set(choice.names) <= set(self.unverified.names):
            self.unverified = None

    def _descend(self, ladder: list[Rung]) -> None:
        """Go on from these rungs. The others were judged with the dropped ones, or passed over."""
        for name, gain in Choice(self._ladder, Check.unknown("")).gains().items():
            if name not in ladder[-1].names:
                self.rejected[name] = f"its gain of {gain:.2f} times was in a set that was dropped"
        self._ladder, self._left = ladder, dict.fromkeys(self._left, math.inf)

    def _drop(self, name: str, check: Check) -> None:
        words = "it changes the results" if check.is_different else "unverified"
        self.rejected[name] = f"{words}: {check.reason.removesuffix('.')}"
        self._left.pop(name, None)

    def _drop_culprit(self, can_verify: bool) -> Steps[None]:
        """Find the lowest rung that fails its check, and go on from the one below."""
        for height in range(1, len(self._ladder)):
            check = yield from self._checked(ladder := self._ladder[: height + 1])
            if not check:
                self._descend(ladder)
                self._give_up_top()
                return
            if check.is_different or (can_verify and check.verdict is not Sameness.SAME):
                self._descend(ladder[:-1])
                self._drop(ladder[-1].names[-1], check)
                return

    def _drop_doubtful(self, check: Check) -> Steps[bool]:
        """Blame an `unknown` on the doubtful speed-ups if the rest is the same, and say if so."""
        rest, top = self._undoubted_rungs(), self._ladder[-1].names
        if self._doubtful.isdisjoint(top):
            return False
        if rest[-1].names:
            own = yield from self._checked(rest)
            if not (own and own.verdict is Sameness.SAME):
                return False
        self._descend(rest)
        for name in self._doubtful & set(top):
            self._drop(name, check)
        self._left = {n: cost for n, cost in self._left.items() if n not in self._doubtful}
        return True

    def _repeat(self, names: Names) -> Steps[Measured]:
        measured = yield from self._run(names, Stage.CONFIRMATION, self._seconds_left())
        self.repeats[names].append(measured)
        self.lacked_time |= measured.is_cut
        return measured

    def _confirm(self) -> Steps[None]:
        """Run the baseline and the chosen sets in turn, until their verdicts are settled."""
        if self.verified and self.unverified:
            tops = self.verified.ladder[-1].trial, self.unverified.ladder[-1].trial
            self.unverified = self.unverified if _gain(*tops) > 1 + _MIN_GAIN else None
        arms = [each.ladder[-1] for each in (self.verified, self.unverified) if each]
        if self._seconds_for(arms, LOOKS[0]) > self._seconds_left():
            for rung in (self._ladder[0], *arms):
                self.repeats[rung.names] += [rung.trial] * rung.is_sure
        for count in range(1, LOOKS[-1] + 1):
            # If time is short, it goes to the verified set.
            while arms and self._seconds_for(arms, max(count, _MIN_REPEATS)) > self._seconds_left():
                names = arms.pop().names
                self.lacked_time |= count <= _MIN_REPEATS or self._is_unsettled(names)
            for rung in (self._ladder[0], *arms) if arms else ():
                if len(self.repeats[rung.names]) < count:
                    yield from self._repeat(rung.names)
            if count in LOOKS:
                arms = [rung for rung in arms if self._is_unsettled(rung.names)]

    def _seconds_for(self, arms: list[Rung], count: int) -> float:
        rungs = self._ladder[0], *arms
        return sum(max(count - len(self.repeats[r.names]), 0) * r.trial.run_s for r in rungs)

    def _is_unsettled(self, names: Names) -> bool:
        found = self.speedup(names)
        return bool(found and found.verdict != "better" and found.ratio > 1 + self._min_effect)

    def failure(self, names: Names) -> str:
        """Return why a repeat of the set failed or had no effect, which rules the set out."""
        runs = self.repeats[names]
        idle = (f"{name} had no effect: {why}" for r in runs for name, why in r.obstacles.items())
        failures = (run.failure for run in runs if not run.is_cut)
        return next(filter(None, failures), "") or next(idle, "")

    def speedup(self, names: Names) -> Difference | None:
        """Return how many times as fast a set is in its repeats. It needs two for a verdict."""
        base, own = ([run.cost for run in self.repeats[each] if run.cost] for each in ((), names))
        if not (base and own) or self.failure(names) or self.failure(()):
            return None
        return difference(own, base, "higher", self._min_effect, len(LOOKS))
