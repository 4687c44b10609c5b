"""The config keys that every job has, and their checks.

The keys' types are defined here. Their defaults and explanations are in conf/common.yaml.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from mltrace.comparison.verdict import AUTO, LOOKS
from mltrace.errors import UsageError
from mltrace.jobs import values
from mltrace.jobs.values import items_of, names_of, require_choice, require_positive, text_of
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Outcome
from mltrace.record.secrets.names import SecretNames, plain_name

_ARG_STYLES = ("space", "equals", "bare")


@dataclass
class TelemetryConfig:
    hz: float


@dataclass
class TrackingConfig:
    uri: str | None
    experiment: str
    wait_s: float


@dataclass
class CompareConfig:
    metric: str | None
    better: str | None
    min_effect_pct: float


@dataclass
class SearchConfig:
    key: str | None
    goal: str | None
    max: int | None


@dataclass
class TuneConfig:
    budget_s: float


@dataclass
class SecretsConfig:
    names: Any
    exempt: Any


@dataclass
class StopConfig:
    signals: Any
    target: str
    grace_s: float


@dataclass
class ProfilerConfig:
    """The base class of each profiler's `profiler.*` keys."""

    def is_asked_for(self) -> bool:
        """Return False if the profiler is only the job's default, and may be left out."""
        return True


@dataclass
class JobConfig:
    """The base class of each job kind's config."""

    name: str | None
    tags: dict[str, Any]
    env: dict[str, Any]
    args: dict[str, Any]
    arg_style: str
    paths: dict[str, Any]
    vars: dict[str, Any]
    patterns: dict[str, str]
    gpus: Any
    parallel: bool
    resume: Any
    shared_output: bool
    cwd: str | None
    python: str | None
    observe: bool
    memory_lines: bool
    check: bool
    timeout_s: float | None
    stall_s: float | None
    stop: StopConfig
    repeats: Any
    allow: Any
    verbose: bool
    dry_run: bool
    profiler: ProfilerConfig | None
    compare: CompareConfig
    search: SearchConfig
    secrets: SecretsConfig
    telemetry: TelemetryConfig
    tracking: TrackingConfig

    def __post_init__(self) -> None:
        # A count that refers to the environment or to an argument arrives as text.
        if isinstance(self.repeats, str) and self.repeats.isdecimal():
            self.repeats = int(self.repeats)
        if self.repeats != AUTO and type(self.repeats) is not int:
            raise UsageError(
                f"repeats={text_of(self.repeats)} is not valid. Give a count, or auto."
            )

    @property
    def first_repeats(self) -> int:
        """The repeats that are known in advance. With repeats=auto, more may follow."""
        return LOOKS[0] if self.repeats == AUTO else int(self.repeats)

    @property
    def is_adaptive(self) -> bool:
        """Whether the results decide which runs follow."""
        return self.repeats == AUTO or self.search.key is not None

    def without_gpus(self) -> "JobConfig":
        """Return a config that can be planned on a machine without GPUs, such as a login node."""
        return replace(self, gpus=0)

    def with_vars_filled(self) -> "JobConfig":
        """Return the config as the job gets it, with each ${vars.NAME} after `--` replaced."""
        return self

    def default_gpu_count(self) -> int:
        """Return how many GPUs to ask a scheduler for if `gpus` is null."""
        return 1

    def node_count(self, default: int) -> int | None:
        """Return how many nodes to ask a scheduler for, or None if the job cannot span nodes."""
        return None


@dataclass
class SteppedConfig(JobConfig):
    """The config of a job whose log may show training steps."""

    steps: int | None
    samples_per_step: Any
    tokens_per_step: Any
    step_on: str
    until: Any
    speedups: Any
    tune: TuneConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        self.samples_per_step = values.product("samples_per_step", self.samples_per_step)
        self.tokens_per_step = values.product("tokens_per_step", self.tokens_per_step)


def _check_search(config: JobConfig) -> None:
    search = config.search
    if not search.key and search != SearchConfig(None, None, None):
        raise UsageError("A search needs the key to vary. Add it, as in search.key=bs.")
    if search.key in ("repeats", "search.max"):
        raise UsageError(f"{search.key} does not change the job. Search another key.")
    require_choice("search.goal", search.goal or "largest", ("largest", "best"))
    if search.key is not None and config.repeats == AUTO:
        raise UsageError("A search runs each value equally often. Give repeats as a count.")


def check(config: JobConfig) -> None:
    """Raise UsageError for a bad value of a key that every job has."""
    require_positive("timeout_s", config.timeout_s)
    require_positive("repeats", config.first_repeats)
    require_positive("compare.min_effect_pct", config.compare.min_effect_pct)
    require_choice("arg_style", config.arg_style, _ARG_STYLES)
    require_choice("stop.target", config.stop.target, ("group", "main"))
    values.require_not_negative("stop.grace_s", config.stop.grace_s, "seconds")
    values.require_not_negative("tracking.wait_s", config.tracking.wait_s, "seconds")
    _check_search(config)
    values.require_range("telemetry.hz", config.telemetry.hz, 0.1, 100)
    if not config.tracking.experiment.strip():
        raise UsageError("tracking.experiment is empty. Give the MLflow experiment's name.")
    metric, better = config.compare.metric, config.compare.better
    require_choice("compare.better", better or "higher", ("higher", "lower"))
    if better and not metric:
        raise UsageError("compare.better needs the metric that it is about. Add compare.metric.")
    if metric and not (better or better_direction(metric)):
        raise UsageError(
            f"compare.metric={metric} has no known direction. Add compare.better=higher or "
            "compare.better=lower."
        )
    for name in config.tags:
        if name.startswith("mltrace"):
            raise UsageError(f"tags.{name} is among mltrace's own tags. Choose another name.")
    if config.patterns:
        from mltrace.formats.logs.readers.patterns import PatternReader

        # Making the reader checks the patterns.
        PatternReader(config.patterns)


def _checked_secret_names(key: str, value: object) -> set[str]:
    for name in names_of(value):
        if not re.fullmatch(r"[\w.*?\-]+", name) or not plain_name(name).strip("*?_"):
            # The message does not repeat the entry, which may be a secret given by mistake.
            raise UsageError(
                f"{key} holds an entry that is not a name. List the names of variables, flags or "
                f"keys, without their values: {key}=[MY_CODE,LICENCE_*]."
            )
    return set(names_of(value))


def secret_names(*configs: JobConfig) -> SecretNames:
    """Return the names that any of the configs adds, and those that all of them exempt."""
    added_by_each = [_checked_secret_names("secrets.names", c.secrets.names) for c in configs]
    exempt_by_each = [_checked_secret_names("secrets.exempt", c.secrets.exempt) for c in configs]
    added, exempt = set.union(*added_by_each), set.intersection(*exempt_by_each)
    both = set(map(plain_name, added)) & set(map(plain_name, exempt))
    if both:
        raise UsageError(f"{min(both)} is in secrets.names and in secrets.exempt. Keep it in one.")
    return SecretNames(tuple(sorted(added)), tuple(sorted(exempt)))


def allowed_outcomes(config: JobConfig) -> frozenset[Outcome]:
    """Return the outcomes that do not make mltrace's exit status a failure."""
    names = items_of(config.allow)
    for name in names:
        if name not in set(Outcome):
            raise UsageError(f"allow: '{name}' is unknown. Choose from {', '.join(Outcome)}.")
    return frozenset({Outcome.OK, *map(Outcome, names)})
