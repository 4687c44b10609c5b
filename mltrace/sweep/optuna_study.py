"""Hydra's optuna sweeper chooses the points, and mltrace runs them."""

import logging
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import OmegaConf

from mltrace.config import overrides
from mltrace.config.compose import Composer
from mltrace.config.drafts import Draft
from mltrace.config.limits import MAX_RUNS, check_runs
from mltrace.errors import UsageError
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Outcome
from mltrace.record.run import Run
from mltrace.report.console import say
from mltrace.sweep.group import Done
from mltrace.sweep.points import PointGroup
from mltrace.sweep.session import Sweep


class _InterruptedError(Exception):
    """Leaves the sweeper's loop."""


def _lowest(override: Override) -> str:
    value = override.value()
    if isinstance(value, IntervalSweep):
        return f"{override.get_key_element()}={value.start}"
    return overrides.first(override)


def _choices(override: Override) -> int:
    """Return how many values optuna's grid sampler lists for a key."""
    value = override.value()
    if isinstance(value, IntervalSweep):
        start, end = value.start, value.end
        return end - start + 1 if isinstance(start, int) and isinstance(end, int) else 1
    return overrides.count(override)


class Study:
    def __init__(
        self, composer: Composer, prepare: Callable[[list[Draft]], list[PointGroup]]
    ) -> None:
        if "optuna" not in (composer.plugin("sweeper") or ""):
            raise UsageError("Of Hydra's sweepers, mltrace can use optuna. Choose that, or none.")
        self._composer, self._prepare = composer, prepare
        self._space = {k: one for k, one in composer.given.items() if one.is_sweep_override()}
        if not (composer.is_sweep and self._space):
            raise UsageError("A study needs -m and keys to vary, such as 'bs=range(8,257,8)'.")
        # One trial's points, by which the config is checked before the study begins.
        self.sample = prepare([composer.draft({k: _lowest(v) for k, v in self._space.items()})])
        config = self.sample[0][0].config
        if not config.compare.metric:
            raise UsageError(
                "A study needs a figure to optimise. Add compare.metric=samples_per_s."
            )
        if self.sample[0][0].plan.place:
            raise UsageError("Each node would choose other trials. Use hydra/launcher=slurm.")
        if config.resume:
            raise UsageError("A study goes on from hydra.sweeper.storage. Drop resume=true.")
        self._check_size()
        self._metric = config.compare.metric
        self._maximise = better_direction(self._metric) == "higher"
        self._values: dict[str, list[float]] = {}

    def _check_size(self) -> None:
        """A range may be of any length, unless optuna would list its values."""
        sweeper = self._composer.hydra.sweeper
        trials = sweeper.n_trials
        if "GridSampler" in str(OmegaConf.select(sweeper, "sampler._target_")):
            points = math.prod(map(_choices, self._space.values()))
            if points > MAX_RUNS:
                raise UsageError(
                    f"The grid sampler would list over {MAX_RUNS:,} points, which is the limit. "
                    "Narrow the ranges, or choose another sampler."
                )
            trials = min(trials, points)
        check_runs(trials * sum(map(len, self.sample)), "Lower hydra.sweeper.n_trials or repeats.")
        for key, one in self._space.items():
            value = one.value()
            if isinstance(value, RangeSweep) and value.shuffle and overrides.count(one) > MAX_RUNS:
                raise UsageError(
                    f"{key} has over {MAX_RUNS:,} values to shuffle, which is the limit. "
                    "Drop shuffle(), as the sampler chooses the order."
                )

    def run(self, sweep: Sweep) -> int:
        """Returns the exit status."""
        self._sweep, hydra = sweep, self._composer.hydra
        space = [str(one.input_line) for one in self._space.values()]
        params = {key: str(one.input_line).partition("=")[2] for key, one in self._space.items()}
        first = self.sample[0][0]
        sweep.open([first], True, first.redactor.tree(params | {"compare.metric": self._metric}))
        sweep.desk.total = hydra.sweeper.n_trials * sum(map(len, self.sample))
        hydra.sweep.dir = str(sweep.desk.own.raw)
        hydra.sweeper.params = None
        hydra.sweeper.direction = "maximize" if self._maximise else "minimize"
        try:
            self._sweep_over(space)
        except _InterruptedError:
            pass
        except Exception as error:
            say(f"The sweeper gave up: {type(error).__name__}: {error}")
            return sweep.close_up() or 1
        status = sweep.close_up()
        if not self._values:
            if not sweep.desk.interrupts.first:
                say(f"No trial gave a {self._metric}. Check compare.metric, and the logs.")
            return status or 1
        means = {name: fmean(values) for name, values in self._values.items()}
        best = (max if self._maximise else min)(means, key=means.__getitem__)
        say(f"The best trial: {best}, with a {self._metric} of {means[best]:.6g}.")
        return status

    def _sweep_over(self, space: list[str]) -> None:
        import optuna

        optuna.logging.set_verbosity(logging.ERROR)
        config = OmegaConf.create({"hydra": self._composer.hydra})
        context = HydraContext(GlobalHydra.instance().config_loader(), None)  # type: ignore[arg-type]
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=print, config=config
        )
        # A launcher would make Hydra's own folder for each trial, and end at the first failure.
        sweeper.sweeper.launcher = self  # type: ignore[attr-defined]
        sweeper.sweep(space)

    def launch(self, trials: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """As a launcher of Hydra's."""
        groups, drafts = [], list[Draft | None]()
        for words in trials:
            chosen = {key: str(one.input_line) for key, one in overrides.parse(words).items()}
            try:
                own = self._prepare([draft := _allowing_oom(self._composer.draft(chosen))])
            except UsageError as error:
                say(f"{' '.join(words)} was not run. {error}")
                drafts.append(None)
            else:
                drafts.append(draft)
                groups += own
        done = self._sweep.run(groups)
        if self._sweep.desk.interrupts.first:
            raise _InterruptedError
        returns = []
        for made in drafts:
            answer = JobReturn(status=JobStatus.COMPLETED)
            answer.return_value = self._value([one for one in done if one.point.draft is made])
            returns.append(answer)
        return returns

    def _value(self, done: list[Done]) -> float:
        """A trial that is not ok counts as the worst, so that the sampler keeps away from it."""
        runs = [Run.of(one.run, one.result) for one in done if one.run]
        values = [run.metrics.get(self._metric) for run in runs if run.outcome == Outcome.OK]
        if not values or len(values) < len(done) or None in values:
            return -math.inf if self._maximise else math.inf
        measured = [value for value in values if value is not None]
        self._values.setdefault(runs[0].name, []).extend(measured)
        return fmean(measured)


def _allowing_oom(draft: Draft) -> Draft:
    """To find where memory ends is part of the search."""
    allow = draft.config.allow
    draft.config.allow = list(
        dict.fromkeys([*([allow] if isinstance(allow, str) else allow or ()), "oom"])
    )
    return draft
