"""The kinds of job, and the functions that plan a job of any kind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from mltrace import feature_table
from mltrace.jobs import common, profilers, run
from mltrace.jobs.common import JobConfig
from mltrace.runner.plan import Plan


@dataclass(frozen=True)
class Kind:
    """One kind of job. Its command is `mltrace NAME`, and its defaults are in conf/NAME.yaml."""

    name: str
    schema: type[JobConfig]
    # Takes a config of the type `schema`. It may read the machine, but changes nothing.
    plan: Callable[[Any], Plan]
    # The kind's line in `mltrace --help`, and the sentence that opens its own help.
    summary: str
    description: str
    # Whether the job is the user's own command, given after `--`. A single run then exits with its
    # status. As it is free to use any GPU, a parallel sweep sets `gpus` to say which are its own.
    takes_command: bool = False


_RUN = Kind(
    "run",
    run.RunConfig,
    run.plan,
    summary="track any command: mltrace run -- COMMAND",
    description="Run any command, given after `--`.",
    takes_command=True,
)


def all_kinds() -> dict[str, Kind]:
    return {kind.name: kind for kind in [*feature_table.each("kinds"), _RUN]}


def kind_named(name: str) -> Kind:
    """Return a kind, without importing those that come after it. Raises KeyError."""
    for kind in chain([_RUN], feature_table.each("kinds")):
        if kind.name == name:
            return kind
    raise KeyError(name)


def plan_here(job: str, config: JobConfig) -> Plan:
    """Check the config, and plan the job for this machine."""
    common.check(config)
    plan = replace(
        kind_named(job).plan(config),
        kind=job,
        telemetry_hz=config.telemetry.hz,
        allow=common.allowed_outcomes(config),
        observe=config.observe,
    )
    keys = [key for key, value in vars(config).items() if value is not None and value is not False]
    for add_watchers in feature_table.watchers(keys):
        plan = add_watchers(plan, config)
    return profilers.attach(plan, config)


def plan_for_elsewhere(job: str, config: JobConfig) -> Plan:
    """Plan a job whose machine is not known yet, to check all that does not depend on its GPUs."""
    return replace(plan_here(job, config.without_gpus()), settled={}, checks=())
