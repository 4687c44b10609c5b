"""The table of profilers.

A new profiler is a row in PROFILERS, its defaults in conf/profiler/NAME.yaml, and a row in
finalize/collectors.py that reads what it recorded.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mltrace.jobs.common import JobConfig, ProfilerConfig
from mltrace.jobs.profilers import ncu, timeline
from mltrace.record import tag_names
from mltrace.runner.plan import Plan


@dataclass(frozen=True)
class Profiler:
    """One profiler. Its name in PROFILERS selects it: `profiler=NAME`."""

    # The dataclass of its `profiler.*` keys.
    schema: type[ProfilerConfig]
    # Takes the plan, the job's config and the profiler's own config. Returns the plan with its
    # command or environment changed, or None if the job is to run without the profiler.
    attach: Callable[[Plan, JobConfig, Any], Plan | None]
    # Whether the job's times under this profiler differ from its real ones. Such a run gets the tag
    # mltrace.timed_under, and none of the findings that depend on times.
    distorts_timings: bool


PROFILERS = {
    "ncu": Profiler(ncu.NcuConfig, ncu.attach, distorts_timings=True),
    # The steps that it slows down count in no timing.
    "timeline": Profiler(timeline.TimelineConfig, timeline.attach, distorts_timings=False),
}


def attach(plan: Plan, job: JobConfig) -> Plan:
    """Return the plan under the job's profiler, with the tags that tell finalizing about it."""
    for name, profiler in PROFILERS.items():
        if type(job.profiler) is not profiler.schema:
            continue
        profiled = profiler.attach(plan, job, job.profiler)
        if profiled:
            tags = {tag_names.PROFILER: name}
            if profiler.distorts_timings:
                tags[tag_names.TIMED_UNDER] = name
            return replace(profiled, profiler_tags=tags)
    return replace(plan, settled=plan.settled | {"profiler": "none"})
