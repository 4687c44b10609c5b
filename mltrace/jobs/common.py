"""The config keys of every job, and the part of a Plan that follows from them.

Types live here; defaults and their explanations live in conf/.
"""

import functools
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mltrace.errors import UsageError
from mltrace.formats.logs.readers.patterns import PatternReader
from mltrace.probes import nvml, visible
from mltrace.probes.visible import Selection
from mltrace.process.command import Command, Stop
from mltrace.record.catalogue import better_direction
from mltrace.record.model import Outcome
from mltrace.record.secrets.names import SecretNames, plain_name

_MAX_HZ = 100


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
    min_effect_pct: float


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
class NcuConfig:
    kernel: str | None
    grid: Any
    survey: bool
    launch_skip: int | None
    launch_count: int
    cache_control: str
    clock_control: str
    set: str | None
    sections: list[str]
    args: dict[str, Any]
    path: str | None
    auto: bool


@dataclass
class JobConfig:
    name: str | None
    tags: dict[str, Any]
    env: dict[str, Any]
    args: dict[str, Any]
    paths: dict[str, Any]
    vars: dict[str, Any]
    patterns: dict[str, str]
    gpus: Any
    parallel: bool
    resume: bool
    cwd: str | None
    python: str | None
    timeout_s: float | None
    stop: StopConfig
    repeats: int
    allow: Any
    dry_run: bool
    profiler: NcuConfig | None
    compare: CompareConfig
    secrets: SecretsConfig
    telemetry: TelemetryConfig
    tracking: TrackingConfig

    def without_gpus(self) -> "JobConfig":
        """Return a config that can be planned on a machine without GPUs, such as a login node."""
        return replace(self, gpus=0)

    def default_gpu_count(self) -> int:
        """Return how many GPUs to ask a scheduler for if `gpus` is null."""
        return 1

    def node_count(self, default: int) -> int | None:
        """Return how many nodes to ask a scheduler for, or None if the job cannot span nodes."""
        return None


@dataclass
class SteppedConfig(JobConfig):
    """A job whose log may show training steps."""

    steps: int | None
    samples_per_step: float | None


def text_of(value: object) -> str:
    """A config value as a person would type it."""
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    if isinstance(value, float):
        return re.sub(r"e([-+])0(?=\d)", r"e\1", repr(value))
    if isinstance(value, list):
        return f"[{','.join(map(text_of, value))}]"
    return str(value)


def flags(values: Mapping[str, object]) -> list[str]:
    """K=V is `--K V`. A list gives each item, so [] is a bare flag. null drops the flag."""
    found = []
    for name, value in values.items():
        if isinstance(value, dict):
            found += flags({f"{name}.{part}": item for part, item in value.items()})
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            found += [name if name.startswith("-") else f"--{name}", *map(text_of, items)]
    return found


def words(value: object, key: str) -> list[str]:
    """A command is a list, or a line that is split as a shell would, without running one."""
    if value is None or isinstance(value, list):
        return [text_of(word) for word in value or ()]
    try:
        return shlex.split(text_of(value))
    except ValueError as error:
        raise UsageError(f"{key} cannot be split into words: {error}. Check its quotes.") from None


def require_positive(**values: float | None) -> None:
    for key, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{key}={text_of(value)} makes no sense. Give a number above 0.")


def _as_list(value: object) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [text_of(item) for item in items]


def check(config: JobConfig) -> None:
    require_positive(timeout_s=config.timeout_s, repeats=config.repeats)
    if isinstance(config, SteppedConfig):
        require_positive(samples_per_step=config.samples_per_step, steps=config.steps)
    if config.stop.target not in ("group", "main"):
        raise UsageError(f"stop.target={config.stop.target} is unknown. Choose group or main.")
    if not 0.1 <= config.telemetry.hz <= _MAX_HZ:
        raise UsageError(f"telemetry.hz={config.telemetry.hz:g} is out of range. Give 0.1 to 100.")
    for key, seconds in {
        "stop.grace_s": config.stop.grace_s,
        "tracking.wait_s": config.tracking.wait_s,
    }.items():
        if not 0 <= seconds < math.inf:
            raise UsageError(f"{key}={seconds:g} makes no sense. Give 0 or more seconds.")
    if not config.tracking.experiment.strip():
        raise UsageError("tracking.experiment is empty. Give the MLflow experiment's name.")
    require_positive(**{"compare.min_effect_pct": config.compare.min_effect_pct})
    if (metric := config.compare.metric) and not better_direction(metric):
        raise UsageError(
            f"compare.metric={metric} has no known direction. Leave it out, and afterwards run "
            "`mltrace compare --metric NAME --better higher`."
        )
    if reserved := [name for name in config.tags if name.startswith("mltrace")]:
        raise UsageError(f"tags.{reserved[0]} is among mltrace's own tags. Choose another name.")
    PatternReader(config.patterns)


def _names_under(key: str, value: object) -> tuple[str, ...]:
    names = [name.strip() for item in _as_list(value) for name in item.split(",")]
    for name in names:
        if not re.fullmatch(r"[\w.*?\-]+", name) or not plain_name(name).strip("*?_"):
            # The entry is not repeated, as it may be a secret that was given by mistake.
            raise UsageError(
                f"{key} holds an entry that is no name. List the names of variables, flags or "
                f"keys, without their values: {key}=[MY_CODE,LICENCE_*]."
            )
    return tuple(names)


def secret_names(*configs: JobConfig) -> SecretNames:
    """Return the names that any of the configs adds, and those that all of them exempt."""
    added = {name for one in configs for name in _names_under("secrets.names", one.secrets.names)}
    exempt = set.intersection(
        *(set(_names_under("secrets.exempt", one.secrets.exempt)) for one in configs)
    )
    both = set(map(plain_name, added)) & set(map(plain_name, exempt))
    if both:
        raise UsageError(f"{min(both)} is in secrets.names and in secrets.exempt. Keep it in one.")
    return SecretNames(tuple(sorted(added)), tuple(sorted(exempt)))


def allowed(config: JobConfig) -> frozenset[Outcome]:
    names = _as_list(config.allow)
    if unknown := set(names) - set(Outcome):
        raise UsageError(
            f"allow: '{min(unknown)}' is no outcome. Choose from {', '.join(Outcome)}."
        )
    return frozenset({Outcome.OK, *map(Outcome, names)})


def working_dir(config: JobConfig) -> Path:
    cwd = Path(config.cwd or ".").expanduser().absolute()
    if not cwd.is_dir():
        raise UsageError(f"cwd={config.cwd} is not a folder. Create it, or correct cwd.")
    return cwd


def _env(config: JobConfig) -> dict[str, str | None]:
    # Buffered output arrives late, and would be timed wrongly.
    env: dict[str, str | None] = {"PYTHONUNBUFFERED": "1"}
    if "MLFLOW_RUN_ID" in os.environ:
        # A child that inherits it would log into that run, and end it.
        env["MLFLOW_RUN_ID"] = None
    for name, value in config.env.items():
        if isinstance(value, dict | list) or "=" in name:
            raise UsageError(f"env.{name} must be one value. Quote it: \"env.{name}='a,b'\".")
        env[name] = None if value is None else text_of(value)
    return env


def environment(config: JobConfig) -> dict[str, str]:
    """The job's whole environment, before GPUs are chosen."""
    return Command((), Path(), _env(config)).environment(os.environ)


def find_program(name: str, config: JobConfig) -> str | None:
    """As a shell in the job's folder would. Links stay, since a venv's python is one."""
    if "/" in name:
        name = str(working_dir(config) / Path(name).expanduser())
    return shutil.which(name, path=environment(config).get("PATH"))


def interpreter(config: JobConfig) -> str:
    python = find_program(config.python, config) if config.python else sys.executable
    if python is None:
        raise UsageError(f"python={config.python} is not an interpreter here. Give its full path.")
    return python


@functools.cache
def _has_module(python: str, name: str, path: str | None) -> bool:
    probe = f"import importlib.util as u; raise SystemExit(not u.find_spec({name!r}))"
    env = {**os.environ, "PYTHONPATH": path or ""}
    try:
        return subprocess.run([python, "-c", probe], env=env, capture_output=True).returncode == 0
    except OSError:
        return False


def has_module(python: str, name: str, config: JobConfig) -> bool:
    return _has_module(python, name, environment(config).get("PYTHONPATH"))


def torch_interpreter(config: JobConfig) -> str:
    python = interpreter(config)
    if not has_module(python, "torch", config):
        raise UsageError(f"{python} has no torch. Set python= to an interpreter that has it.")
    return python


def choose_gpus(config: JobConfig) -> Selection:
    wanted: int | list[str] | None = config.gpus
    if isinstance(wanted, str | list):
        wanted = [name.strip() for item in _as_list(wanted) for name in item.split(",")]
    elif wanted is not None and (type(wanted) is not int or wanted < 0):
        raise UsageError(
            f"gpus={text_of(wanted)} makes no sense. Give a count, or ids: gpus=[0,1]."
        )
    return visible.select(nvml.inventory(), environment(config), wanted)


def _signals(config: JobConfig) -> tuple[int, ...] | None:
    names = [f"SIG{name.upper().removeprefix('SIG')}" for name in _as_list(config.stop.signals)]
    if unknown := set(names) - set(signal.Signals.__members__):
        raise UsageError(f"stop.signals: {min(unknown)} is no signal. Give a list like [INT,TERM].")
    return tuple(signal.Signals[name] for name in names) or None


def command(config: JobConfig, argv: list[str], gpus: Selection) -> Command:
    env = _env(config)
    if gpus.variable is not None:
        env[visible.VARIABLE] = gpus.variable
    stop = Stop(_signals(config), config.stop.grace_s, config.stop.target == "main")
    cwd, names = working_dir(config), secret_names(config)
    return Command(tuple(argv), cwd, env, config.timeout_s, stop, secret_names=names)
