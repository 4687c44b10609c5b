"""`hydra/sweeper=optuna`: a search in which optuna chooses the points.

Hydra's plugin supplies only the keys under `hydra.sweeper`. Its own loop is not used, because that
makes a folder for each trial, and ends at the first failure.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from operator import methodcaller
from statistics import fmean
from typing import Any

import yaml
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from hydra.utils import instantiate
from omegaconf import OmegaConf

from mltrace.comparison import confounders
from mltrace.comparison.arms import group
from mltrace.comparison.compare import as_configured
from mltrace.config import overrides
from mltrace.config.compose import Composer
from mltrace.config.overrides import MAX_RUNS, check_run_count
from mltrace.console import say
from mltrace.errors import UsageError
from mltrace.record.catalogue import better_direction
from mltrace.record.files import write_text
from mltrace.record.model import Answer, Outcome
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir
from mltrace.sweep.points import PointGroup, plan_drafts, points_in
from mltrace.sweep.runs import PointResult, RunRegistry, recorded_runs
from mltrace.sweep.search import InterruptedSearchError, Search, Steps


def _values(override: Override) -> Sequence[Any]:
    """Return all the values of a key, for optuna to choose from."""
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        if not (isinstance(sweep.start, int) and isinstance(sweep.end, int)):
            raise UsageError(f"The grid sampler cannot list {override.input_line}. Use range().")
        return range(sweep.start, sweep.end + 1)[: MAX_RUNS + 1]
    if overrides.count(override) > MAX_RUNS:
        raise UsageError(
            f"{override.key_or_group} has over {MAX_RUNS:,} values to list, which is the limit. "
            "Drop shuffle() and the grid sampler, or narrow the range."
        )
    return list(override.sweep_iterator(transformer=Transformer.encode))


def _suggester(override: Override) -> Callable[[Any], object]:
    """Return a function with which an optuna.Trial chooses the key's value.

    The distributions are those of Hydra's plugin, so that a study in its storage can go on.
    """
    name, sweep = override.get_key_element(), override.value()
    options: dict[str, Any]
    if isinstance(sweep, IntervalSweep):
        ends, options = (sweep.start, sweep.end), {"log": "log" in sweep.tags}
    elif isinstance(sweep, RangeSweep) and not sweep.shuffle:
        ends, options = (sweep.start, sweep.stop), {"step": sweep.step}
    else:
        return methodcaller("suggest_categorical", name, _values(override))
    has_floats = any(isinstance(number, float) for number in (*ends, *options.values()))
    return methodcaller("suggest_float" if has_floats else "suggest_int", name, *ends, **options)


class Study(Search):
    """Searches for the point with the best `compare.metric`."""

    can_resume = False

    def __init__(self, composer: Composer, example: list[PointGroup]) -> None:
        """`example` has the groups of one possible trial."""
        super().__init__(example)
        self._composer = composer
        self._settings = composer.hydra.sweeper
        config, space = self.first.config, composer.swept
        if "optuna" not in self._settings._target_:
            raise UsageError("Of Hydra's sweepers, mltrace can use optuna. Choose that, or none.")
        if self._settings.get("search_space") or self._settings.get("custom_search_space"):
            raise UsageError("Give the search space as KEY=VALUES, or in hydra.sweeper.params.")
        if not (composer.is_sweep and space):
            raise UsageError("A study needs -m and keys to vary, such as 'bs=range(8,257,8)'.")
        if not config.compare.metric:
            raise UsageError("A study needs a metric. Add compare.metric=samples_per_s.")
        if config.is_adaptive:
            raise UsageError("A study chooses its own runs. Drop search.key and repeats=auto.")
        if config.resume:
            raise UsageError("A study continues from hydra.sweeper.storage. Drop resume=true.")
        self._metric = config.compare.metric
        self._maximise = (config.compare.better or better_direction(self._metric)) == "higher"
        self._suggesters = list(map(_suggester, space.values()))
        self._trial_count: int = self._settings.n_trials
        # The values of each key, if the sampler is the grid sampler.
        self._grid: dict[str, Sequence[Any]] = {}
        if "GridSampler" in str(OmegaConf.select(self._settings, "sampler._target_")):
            self._grid = {item.get_key_element(): _values(item) for item in space.values()}
            size = math.prod(map(len, self._grid.values()))
            if size > MAX_RUNS:
                raise UsageError(
                    f"The grid sampler would list over {MAX_RUNS:,} points, which is the limit. "
                    "Narrow the ranges, or choose another sampler."
                )
            self._trial_count = min(self._trial_count, size)
        self._run_count = self._trial_count * len(points_in(example))
        check_run_count(self._run_count, "Lower hydra.sweeper.n_trials or repeats.")
        # The params of the sweep's run are the search space.
        params = {key: str(item.input_line).partition("=")[2] for key, item in space.items()}
        params = self.first.redactor.tree(params | {"compare.metric": self._metric})
        self.header = self.header and replace(self.header, params=params)
        self._runs: list[Run] = []
        # The metric's values in the trials that ended well, by the name of the run.
        self._measured: dict[str, list[float]] = defaultdict(list)
        self._sweep: RunDir | None = None

    def start(self, runs: RunRegistry) -> None:
        super().start(runs)
        runs.total, self._sweep = self._run_count, runs.sweep

    def steps(self) -> Steps[Answer | None]:
        try:
            yield from self._optimise()
        except InterruptedSearchError:
            return self._answer() if self._measured else None
        except Exception as error:
            reason = self.first.redactor.text(f"{type(error).__name__}: {error}")
            return Answer([f"The sweeper gave up: {reason}"], {}, succeeded=False)
        return self._answer()

    def _optimise(self) -> Steps[None]:
        import optuna

        optuna.logging.set_verbosity(logging.ERROR)
        settings = self._settings
        sampler = instantiate(settings.sampler)
        study = optuna.create_study(
            study_name=settings.study_name,
            storage=settings.storage,
            sampler=sampler(self._grid) if self._grid else sampler,
            direction="maximize" if self._maximise else "minimize",
            load_if_exists=True,
        )
        for done in range(0, self._trial_count, settings.n_jobs):
            trials = [study.ask() for _ in range(min(settings.n_jobs, self._trial_count - done))]
            planned = list(map(self._plan, trials))
            batch = [group for groups in planned for group in groups]
            results = iter((yield batch) if batch else ())
            for trial, groups in zip(trials, planned, strict=True):
                score = self._score([next(results) for _ in points_in(groups)])
                # After its last point the grid sampler calls Study.stop, which raises this.
                with suppress(RuntimeError) if self._grid else nullcontext():
                    study.tell(trial, score)
        if self._sweep:
            best = {"name": "optuna", "best_params": study.best_params}
            text = yaml.safe_dump(best | {"best_value": study.best_value}, sort_keys=False)
            write_text(self._sweep.raw / "optimization_results.yaml", text)

    def _plan(self, trial: Any) -> list[PointGroup]:
        """Return the trial's groups, one for each repeat, or [] if its config is not valid."""
        for suggest in self._suggesters:
            suggest(trial)
        words = [f"{name}={value}" for name, value in trial.params.items()]
        try:
            draft = self._composer.trial(words)
            # Finding where the memory runs out is part of the search, and so is no failure.
            allow = draft.config.allow or []
            outcomes = [allow] if isinstance(allow, str) else allow
            draft.config.allow = list(dict.fromkeys([*outcomes, "oom"]))
            return plan_drafts(self._composer, [draft])
        except UsageError as error:
            say(f"{' '.join(words)} was not run. {error}")
            return []

    def _score(self, results: list[PointResult]) -> float:
        """Return the mean of the metric over one trial's runs.

        If any run lacks it, the trial gets the worst score, so that the sampler keeps away from it.
        """
        recorded = recorded_runs(results)
        self._runs += recorded
        runs = [run for run in recorded if run.outcome == Outcome.OK]
        values = [run.metrics[self._metric] for run in runs if self._metric in run.metrics]
        if not values or len(values) < len(results):
            return -math.inf if self._maximise else math.inf
        self._measured[runs[0].name] += values
        return fmean(values)

    def _answer(self) -> Answer:
        if not self._measured:
            advice = "Check compare.metric, and the logs."
            return Answer([f"No trial gave a {self._metric}.", advice], {}, succeeded=False)
        if loaded := next(confounders.of_loaded_files(group([self._runs]), self._runs), None):
            return Answer([f"No best trial: {loaded.reason}.", loaded.remedy], {}, succeeded=True)
        means = {name: fmean(values) for name, values in self._measured.items()}
        best = (max if self._maximise else min)(means, key=lambda name: means[name])
        sentences = [
            f"The best trial: {best}, with a {self._metric} of {means[best]:.6g}.",
            "It may have won by chance, so run the best few again with repeats.",
        ]
        for confounder in as_configured(self._runs, self.first.hints).confounders:
            sentences += [f"But {confounder.reason}.", confounder.remedy]
        return Answer(sentences, {}, succeeded=True)
