"""Run a tuning as a sweep's search."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from mltrace.comparison.compare import as_configured
from mltrace.comparison.view import SPEEDS, Check
from mltrace.config.compose import Composer
from mltrace.console import say
from mltrace.errors import UsageError
from mltrace.features.check import checks
from mltrace.features.traces.profile import Profile
from mltrace.features.training import until
from mltrace.features.tune import costs
from mltrace.features.tune.answer import Findings, figure
from mltrace.features.tune.effects import Effects
from mltrace.features.tune.speedups import SPEEDUPS, with_speedups
from mltrace.features.tune.tuning import (
    BASELINE_PASSES,
    NO_TIME,
    Measured,
    Names,
    Stage,
    Tuning,
    setting,
)
from mltrace.jobs.common import SteppedConfig
from mltrace.jobs.values import names_of
from mltrace.record import clock, tag_names
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Answer, Outcome
from mltrace.record.run import Run
from mltrace.runner.execute import Execution
from mltrace.runner.plan import Plan
from mltrace.sweep.points import Point, plan_drafts
from mltrace.sweep.runs import PointResult
from mltrace.sweep.search import InterruptedSearchError, Search, Steps

# A run is stopped after this much steady training, even if its pace still varies.
_STEADY_S, _STEADY_STEPS = 5.0, 10
# The time that mltrace takes after a run, and the least that a pass takes beyond its start-up.
_FINALIZE_S, _PASS_S = 2.0, 2.0
_GPU_BOUND_PCT = 90
# Where a step accumulates many batches, each traced step can take ten seconds of the budget.
_SURVEY_PROFILER = ["profiler=timeline", "profiler.steps=2"]
# With its cache warm, the compiler takes about this share of its first time.
_WARM_SHARE = 0.3
# Such an outcome only rejects a speed-up. A resumed search keeps it.
_BROKEN = frozenset({Outcome.FAILED, Outcome.OOM, Outcome.DIVERGED, Outcome.HUNG, Outcome.INVALID})
_KINDS_OF_STEP = (tag_names.STEP_TIME_FROM, tag_names.STEP_NAME)


def _without_trackers(execution: Execution) -> Plan:
    plan = execution.plan.with_observer_settings(TRACKERS=str(execution.run_dir.observer))
    command = plan.command.with_env(
        WANDB_MODE="disabled", MLFLOW_RUN_ID=None, MLFLOW_EXPERIMENT_ID=None
    )
    return replace(plan, command=command)


def _with_limit(plan: Plan, seconds: float) -> Plan:
    limit_s = max(round(min(seconds, plan.command.timeout_s or seconds), 1), 1.0)
    return replace(plan, command=replace(plan.command, timeout_s=limit_s))


class SpeedupSearch(Search):
    def __init__(
        self, composer: Composer, config: SteppedConfig, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._composer, self._config, self._now = composer, config, now
        self._deadline = now() + config.tune.budget_s
        self._candidates = names_of(config.speedups) or list(SPEEDUPS)
        super().__init__([[self._point((), Stage.SURVEY, config.tune.budget_s)]])
        self._metric = self.first.hints.metric
        if self._metric not in (None, *SPEEDS):
            raise UsageError(
                f"Tune compares speeds. Choose compare.metric from {', '.join(SPEEDS)}."
            )
        min_effect = self.first.hints.min_effect_pct / 100
        tuning = Tuning(
            self._run, self._check, self._doubtful, self._seconds_left, min_effect, self._say
        )
        self.findings = Findings(tuning)
        self._profile: Profile | None = None
        # How long a pass of the check took for the baseline, and the longest compilation so far.
        self._pass_s = self._cold_s = 0.0
        self._runs: dict[Names, list[Run]] = defaultdict(list)
        self.findings.repeats = self._runs

    def _seconds_left(self) -> float:
        return self._deadline - self._now()

    def _say(self, text: str) -> None:
        say(f"{self.first.redactor.text(text)} [{max(self._seconds_left(), 0):.0f} s left]")

    def _point(self, names: Names, stage: Stage, limit_s: float) -> Point:
        profiler = _SURVEY_PROFILER if stage is Stage.SURVEY else ["profiler=none"]
        draft = self._composer.trial([setting(names), *profiler])
        draft.config.until = self._config.until or "steady"
        draft.config.check = stage is Stage.CONFIRMATION
        draft.config.repeats = 1
        point = plan_drafts(self._composer, [draft], is_whole_sweep=False)[0][0]
        plan = until.shortened(replace(point.plan, echoes=False), _STEADY_S, _STEADY_STEPS)
        if stage is Stage.SURVEY:
            plan = with_speedups(plan, list(SPEEDUPS), survey=True)
        plan = replace(_with_limit(plan, limit_s), allow=plan.allow | (_BROKEN if names else set()))
        # The check's passes come first, and use up some of the time.
        plan = replace(plan, deadline=clock.now() + self._seconds_left())
        plan = plan.with_preparation(lambda now: _with_limit(now.plan, self._seconds_left()))
        # A resumed search must not take a trial for a repeat.
        identity = hashlib.sha256(f"{point.identity} {stage}".encode()).hexdigest()[:16]
        tags = point.tags | {tag_names.POINT: identity, tag_names.TUNE_STAGE: stage.value}
        name = setting(names) if names else "survey" if stage is Stage.SURVEY else "baseline"
        return replace(point, name=name, plan=plan.with_preparation(_without_trackers), tags=tags)

    def _measured(self, result: PointResult, names: Names) -> Measured:
        if not (result.run and result.result):
            return Measured(None, failure="its run has no result")
        run, effects = Run.of(result.run, result.result), Effects(result.run)
        metrics, survey = run.metrics, self.findings.survey or run
        is_early = metrics.get("wall_s", 0) < (self._config.timeout_s or math.inf)
        if run.outcome == Outcome.TIMEOUT and is_early:
            return Measured(None, failure=NO_TIME, is_cut=True)
        if run.outcome != Outcome.OK:
            return Measured(None, failure=f"it ended as {run.outcome}: {run.cause}".rstrip("."))
        self._metric = self._metric or as_configured([run], self.first.hints).metric
        value = metrics.get(self._metric) if self._metric in SPEEDS else None
        if not (value and "step_time_s" in metrics):
            return Measured(None, failure="it gave no steady step time")
        if any(run.tags.get(tag) != survey.tags.get(tag) for tag in _KINDS_OF_STEP):
            return Measured(None, failure="its steps are of another kind than the baseline's")
        self.findings.effects[names] = effects
        compile_s = metrics.get("torch/compile_s", 0)
        self._cold_s = max(self._cold_s, compile_s)
        pass_s = max(self._pass_s, survey.metrics.get("startup_s", 0) + _PASS_S)
        return Measured(
            cost=1 / value if better_direction(self._metric or "") == "higher" else value,
            costs=costs.of(self._profile, run),
            step_s=metrics["step_time_s"],
            error=metrics.get("step_time_error_pct", 0) / 100,
            run_s=metrics["wall_s"] - max(compile_s - _WARM_SHARE * self._cold_s, 0) + _FINALIZE_S,
            # A pass has no dropout, so it compiles again.
            pass_s=pass_s + (self._cold_s if compile_s else 0),
            compile_s=compile_s,
            is_gpu_bound=metrics.get("gpu/steady_util_pct", 0) >= _GPU_BOUND_PCT,
            obstacles={name: why for name in names if (why := effects.obstacle(name))},
        )

    def _run(self, names: Names, stage: Stage, limit_s: float) -> Steps[Measured]:
        began = self._now()
        (result,) = yield [[self._point(names, stage, limit_s)]]
        if stage is Stage.CONFIRMATION and result.run:
            self._runs[names].append(run := Run.of(result.run, result.result))
            if not names:
                passes_s = self._now() - began - run.metrics.get("wall_s", 0) - _FINALIZE_S
                self._pass_s = max(self._pass_s, passes_s / BASELINE_PASSES)
        return self._measured(result, names)

    def _check(self, names: Names) -> Check:
        return checks.check(self._runs[()], self._runs[names])

    def _doubtful(self) -> set[str]:
        blurred = checks.blurred_precisions(self._runs[()])
        return {name for name, speedup in SPEEDUPS.items() if speedup.bits in blurred}

    def _tune(self) -> Steps[None]:
        findings = self.findings
        (result,) = yield self.groups
        if result.run:
            findings.survey = Run.of(result.run, result.result)
            self._profile = Profile.of_run(findings.survey)
        survey = self._measured(result, ())
        if survey.cost is None:
            findings.failure = survey.failure
            return
        is_forced, names = bool(names_of(self._config.speedups)), []
        is_on_cpu = self._profile is not None and not self._profile.on_gpu
        for name in self._candidates:
            if obstacle := findings.effects[()].obstacle(name):
                findings.tuning.rejected[name] = f"no effect, as {obstacle}"
            elif is_on_cpu and not (SPEEDUPS[name].helps_cpu or is_forced):
                findings.tuning.rejected[name] = "not tried, as the job uses no GPU"
            else:
                names.append(name)
        self._say(f"A step takes {figure(1000 * survey.step_s)} ms as it is.")
        yield from findings.tuning.steps(survey, names, is_forced)

    def steps(self) -> Steps[Answer]:
        with suppress(InterruptedSearchError):
            yield from self._tune()
            self.findings.has_ended = True
        sentences = list(self.first.redactor.tree(self.findings.sentences()))
        failure = self.findings.failure or self.findings.tuning.failure(())
        return Answer(sentences, {}, succeeded=not failure)

    def accepts(self, result: PointResult) -> bool:
        """Only the survey must succeed, and the answer says if it has not."""
        return result.result is not None
