"""Attach the profiler that a job's config selects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mltrace import feature_table
from mltrace.jobs.common import JobConfig, ProfilerConfig
from mltrace.record import tag_names
from mltrace.runner.plan import Plan


@dataclass(frozen=True)
class Profiler:
    """One profiler. `profiler=NAME` selects it, and its defaults are in conf/profiler/NAME.yaml."""

    name: str
    # The dataclass of its `profiler.*` keys.
    schema: type[ProfilerConfig]
    # Takes the plan, the job's config and the profiler's own config. Returns the plan with its
    # command or environment changed, or None if the job is to run without the profiler.
    attach: Callable[[Plan, JobConfig, Any], Plan | None]
    # Whether the job's times under this profiler differ from its real ones. Such a run gets the tag
    # mltrace.timed_under, and none of the findings that depend on times.
    distorts_timings: bool


def all_profilers() -> dict[str, Profiler]:
    return {profiler.name: profiler for profiler in feature_table.parts("profilers")}


def attach(plan: Plan, job: JobConfig) -> Plan:
    """Return the plan under the job's profiler, with the tags that tell finalizing about it."""
    for name, profiler in all_profilers().items() if job.profiler else ():
        if type(job.profiler) is not profiler.schema:
            continue
        profiled = profiler.attach(plan, job, job.profiler)
        if profiled:
            tags = {tag_names.PROFILER: name}
            if profiler.distorts_timings:
                tags[tag_names.TIMED_UNDER] = name
            return replace(profiled, profiler_tags=tags)
    return replace(plan, settled=plan.settled | {"profiler": "none"})
