"""`profiler=timeline`: trace a few steady steps with torch.profiler."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from mltrace.errors import UsageError
from mltrace.features.serving import servers
from mltrace.jobs import common
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.jobs.profilers import Profiler
from mltrace.jobs.values import require_range, text_of
from mltrace.record.rundir import RunDir
from mltrace.runner.plan import Plan

# A step's trace takes about 2 MB for each 500 kernels, and the job holds it in memory.
MAX_STEPS = 1000


@dataclass
class TimelineConfig(common.ProfilerConfig):
    """The keys are explained in conf/profiler/timeline.yaml."""

    steps: int
    start: int | None
    ranks: Any
    shapes: bool | None


@dataclass(frozen=True)
class Window:
    """The steps in which the observer runs a profiler."""

    steps: int = 5
    # The first of them. None means as soon as the pace is steady.
    start: int | None = None
    # An empty tuple means every rank.
    ranks: tuple[int, ...] = (0,)
    shapes: bool = False
    # Whether the window opens ncu's capture. Otherwise it runs torch.profiler.
    for_ncu: bool = False

    def added_to(self, plan: Plan, run: RunDir) -> Plan:
        settings = asdict(self) | {"folder": str(run.traces)}
        return plan.with_observer_settings(WINDOW=json.dumps(settings))


def require_observer(plan: Plan, job: JobConfig, setting: str) -> SteppedConfig:
    """Return the job, or raise UsageError unless the observer will count its steps."""
    if not isinstance(job, SteppedConfig):
        raise UsageError(
            f"{setting} needs training steps, and a {plan.kind} job has none. Remove it."
        )
    if not plan.observe:
        raise UsageError(f"{setting} needs the observer. Remove observe=false.")
    return job


def parse_ranks(value: object, key: str) -> tuple[int, ...]:
    """Return the ranks to trace. An empty tuple stands for every rank."""
    if value == "all":
        return ()
    names = text_of(value).strip("[]").split(",")
    if not all(name.strip().isdecimal() for name in names):
        raise UsageError(
            f"{key}={text_of(value)} is not valid. Give a rank, a list like [0,4], or all."
        )
    return tuple(map(int, names))


def attach(plan: Plan, job: JobConfig, config: TimelineConfig) -> Plan:
    require_range("profiler.steps", config.steps, 1, MAX_STEPS)
    ranks = parse_ranks(config.ranks, "profiler.ranks")
    if servers.service_of(plan):
        if config.start is not None or ranks != (0,):
            raise UsageError(
                "A server traces all its ranks after its client has run. Remove profiler.start and "
                "profiler.ranks."
            )
        return servers.for_trace(plan, config.steps, bool(config.shapes))
    until = require_observer(plan, job, "profiler=timeline").until
    if config.start is not None and config.start < 2:
        raise UsageError(
            f"profiler.start={config.start} is too early: a trace begins where a step ends. Give 2 "
            "or more."
        )
    if isinstance(until, int) and until < (config.start or 2) + config.steps:
        raise UsageError(f"until={until} stops the job before its trace ends. Raise until.")
    window = Window(config.steps, config.start, ranks, config.shapes is not False)
    return plan.with_preparation(lambda now: window.added_to(now.plan, now.run_dir))


# The steps that it slows down count in no timing.
PROFILERS = [Profiler("timeline", TimelineConfig, attach, distorts_timings=False)]
