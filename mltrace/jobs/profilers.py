"""The table of profilers."""

from dataclasses import dataclass

from mltrace.jobs.common import NcuConfig

PROFILER_TAG = "mltrace.profiler"


@dataclass(frozen=True)
class Profiler:
    """One profiler. Its name in PROFILERS selects it: `profiler=NAME`."""

    schema: type
    distorts_timings: bool


PROFILERS = {"ncu": Profiler(NcuConfig, distorts_timings=True)}
