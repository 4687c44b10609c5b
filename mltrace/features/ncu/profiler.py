"""`profiler=ncu`: run any job's command under Nsight Compute."""

import functools
import os
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from mltrace.console import show
from mltrace.errors import UsageError
from mltrace.features.ncu import program as ncu
from mltrace.features.ncu.first_pass import run_first_pass
from mltrace.features.ncu.launch import to_grid
from mltrace.features.serving import servers
from mltrace.features.traces.profiler import require_observer
from mltrace.jobs import common, context, programs, values
from mltrace.jobs.common import JobConfig
from mltrace.jobs.profilers import Profiler
from mltrace.jobs.values import text_of
from mltrace.record.journal import Ended
from mltrace.record.model import Capture, Result
from mltrace.record.rundir import NCU_EXPORT, TOP_KERNELS, RunDir
from mltrace.runner.plan import Plan

# The state of the GPU's caches in a capture, for each value of cache_control.
_CACHE_STATES = {"all": "cold", "none": "warm"}
_CLOCK_CONTROLS = ("none", "base", "boost", "force-boost")
# Examples of NCCL's kernel names, to try the user's filter on.
_NCCL_KERNELS = (
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_Broadcast_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclKernel_AllReduce_RING_LL_Sum_half(ncclDevComm *, unsigned long, ncclWork *)",
)
_DURATION_METRIC = "gpu__time_duration.sum"
_EACH_SHAPE = "per-launch-config"
_FROM_START = "profile-from-start"
# Each shape of each kernel takes ncu about a second.
_MAX_TOP = 20


@dataclass
class NcuConfig(common.ProfilerConfig):
    """The keys are explained in conf/profiler/ncu.yaml."""

    kernel: str | None
    top: int | None
    after_warmup: bool | None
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

    def is_asked_for(self) -> bool:
        """Under profiler=auto, the user asks by a key that only makes sense with a capture."""
        if any(value is not None for value in (self.kernel, self.grid, self.launch_skip, self.top)):
            return True
        has_options = self.survey or self.cache_control != "all" or self.args
        return bool(has_options or self.after_warmup or not self.auto)


def _parse_grid(config: NcuConfig) -> list[int] | None:
    if config.grid is None:
        return None
    text = text_of(config.grid)
    grid = to_grid(text)
    if not grid or 0 in grid:
        raise UsageError(f"profiler.grid={text} is not a grid. Write it as [327,1,28].")
    return list(grid)


def _check_config(config: NcuConfig) -> None:
    values.require_choice("profiler.cache_control", config.cache_control, _CACHE_STATES)
    values.require_choice("profiler.clock_control", config.clock_control, _CLOCK_CONTROLS)
    if not (config.kernel or config.survey):
        raise UsageError(
            "Name the kernel with profiler.kernel=REGEX. profiler.survey=true lists them, and in a "
            "training profiler.top=3 finds the longest."
        )
    if config.grid is not None and not config.kernel:
        raise UsageError("profiler.grid needs a kernel to look for. Set profiler.kernel=REGEX.")
    try:
        re.compile(config.kernel or "")
    except re.error as error:
        raise UsageError(f"profiler.kernel is not a regular expression: {error}. Fix it.") from None
    values.require_positive("profiler.launch_count", config.launch_count)
    values.require_not_negative("profiler.launch_skip", config.launch_skip, "launches")
    taken = _own_options(config).keys() & {name.lstrip("-") for name in config.args}
    if taken:
        raise UsageError(f"mltrace sets profiler.args.{min(taken)} itself. Use the profiler.* key.")


def _own_options(config: NcuConfig) -> dict[str, object]:
    """Return the options that mltrace sets. One that is None is reserved, but not passed.

    ncu cannot filter by grid. So it captures a launch of every shape, and mltrace picks one later.
    """
    every_launch = config.survey and config.grid is not None
    exact_launch = config.launch_skip is not None and not config.survey
    opened_later = {_FROM_START: "off"} if config.top or config.after_warmup else {}
    return opened_later | {
        "force-overwrite": [],
        "target-processes": "all",
        # With demangled names, ncu skips cuBLAS's kernels if the filter matches others too.
        "kernel-name-base": "mangled" if config.top else "demangled",
        "kernel-name": config.kernel and f"regex:{config.kernel}",
        "filter-mode": None if exact_launch or every_launch else _EACH_SHAPE,
        "launch-skip": config.launch_skip if exact_launch else None,
        "launch-count": None if every_launch else config.launch_count,
        "replay-mode": "kernel",
        "cache-control": config.cache_control,
        # ncu's own default would lock the clocks.
        "clock-control": config.clock_control,
        "set": None if config.survey else config.set,
        "section": None,
        "export": NCU_EXPORT,
    }


def _arguments(config: NcuConfig) -> list[str]:
    """Return the words that go between `ncu` and the job's command."""
    arguments = values.flags(_own_options(config))
    if not config.survey:
        for section in config.sections:
            arguments += ["--section", section]
    extra = dict(config.args)
    if isinstance(extra.get("metrics"), list):
        extra["metrics"] = ",".join(extra["metrics"])
    if config.survey or not config.set:
        # Picking and checking a launch need its duration, whatever else is collected.
        extra["metrics"] = ",".join(filter(None, [_DURATION_METRIC, extra.get("metrics")]))
    return arguments + values.flags(extra)


def _require_identifier(program: str, kind: str, name: str) -> None:
    """Check the name of a "set" or a "section". ncu itself would warn and collect nothing."""
    choices = ncu.identifiers(program, f"{kind}s")
    if name not in choices:
        raise UsageError(f"ncu has no {kind} '{name}'. Choose from {', '.join(choices)}.")


def _check_support(program: str, config: NcuConfig) -> None:
    """Raise UsageError if this version of ncu lacks something that the config needs."""
    version = ncu.version(program)
    if version is None:
        raise UsageError(f"{program} does not answer as ncu does. Correct profiler.path.")
    help_texts = ncu.options(program)
    arguments = _arguments(config)
    for word in arguments:
        if word.startswith("--") and word not in help_texts:
            raise UsageError(f"ncu {version} has no {word}. Upgrade it, or change profiler.*.")
    if not re.search(rf"^ +{config.clock_control}\b", help_texts["--clock-control"], re.MULTILINE):
        raise UsageError(
            f"ncu {version} has no --clock-control {config.clock_control}, which came with 2025.4. "
            "Upgrade it, or set profiler.clock_control=none."
        )
    if _EACH_SHAPE in arguments and _EACH_SHAPE not in help_texts["--filter-mode"]:
        raise UsageError(
            f"ncu {version} cannot filter by shape. Upgrade it, or set profiler.launch_skip."
        )
    if not config.survey:
        if config.set:
            _require_identifier(program, "set", config.set)
        for section in config.sections:
            _require_identifier(program, "section", section)


@functools.cache
def _counter_problem(program: str, env: frozenset[tuple[str, str]]) -> str | None:
    """Try a capture once for each environment, and not for each point of a sweep."""
    return ncu.counter_problem(program, dict(env))


def _preflight(program: str | None, config: NcuConfig, plan: Plan) -> list[str]:
    """Raise UsageError if the capture would fail, before the job loads a model. Return warnings."""
    if not plan.gpus.gpus:
        raise UsageError(
            f"ncu needs a GPU, and the job has none ({plan.gpus.problem}). Set profiler=none."
        )
    if program is None:
        where = config.path or "PATH or in /usr/local/cuda/bin"
        raise UsageError(f"There is no ncu on {where}. Install it, or set profiler.path.")
    _check_support(program, config)
    problem = _counter_problem(program, frozenset(plan.command.environment(os.environ).items()))
    if problem:
        raise UsageError(f"ncu cannot profile: {problem}.")
    if any(re.search(config.kernel or "", name) for name in _NCCL_KERNELS):
        return [
            "The kernel filter also matches NCCL's kernels, and replaying those can hang a job of "
            "several GPUs. Narrow profiler.kernel."
        ]
    return []


def _show_survey(run: RunDir, _ended: Ended, _result: Result) -> None:
    if run.artifacts.ncu_shapes.exists():
        show(f"\n{run.header.name}:\n{run.artifacts.ncu_shapes.read_text()}")


def _with_first_pass(plan: Plan, job: JobConfig, config: NcuConfig, top: int) -> Plan:
    require_observer(plan, job, "profiler.top")
    values.require_range("profiler.top", top, 1, _MAX_TOP)
    if config.survey or (config.kernel, config.grid, config.launch_skip) != (None, None, None):
        raise UsageError(
            "profiler.top chooses the kernels itself. Remove profiler.kernel, grid, launch_skip "
            "and survey."
        )
    if plan.place:
        raise UsageError("profiler.top works on one node. Set nodes.count=1, or name a kernel.")
    first_pass = functools.partial(run_first_pass, count=top, stall_s=job.stall_s)
    return replace(plan, earlier_commands=(plan.command,)).with_preparation(first_pass)


def _waits_for_warmup(plan: Plan, config: NcuConfig) -> bool:
    """Return whether the capture opens only after a server's warm-up."""
    service = servers.service_of(plan)
    if config.after_warmup and not service:
        raise UsageError("profiler.after_warmup is for a server. In a training, use profiler.top.")
    if config.after_warmup is not None:
        return config.after_warmup
    # A launch_skip counts from the server's start, and so does the survey that finds one.
    counts_launches = config.launch_skip is not None or (config.survey and config.grid is not None)
    if counts_launches or _FROM_START in {name.lstrip("-") for name in config.args}:
        return False
    # The built-in server makes no dummy launch.
    if service is None or service.default_kernel:
        return False
    may_be_observed = plan.observe and programs.may_run_python(plan)
    return may_be_observed or servers.offers_capture(plan.command.argv)


def attach(plan: Plan, job: JobConfig, config: NcuConfig) -> Plan | None:
    """Return the plan with ncu in front of its command.

    Under profiler=auto, return None unless the user asks for a capture, or the job knows which
    kernel to capture and ncu can run here.
    """
    program = ncu.find(config.path, context.environment(job).get("PATH"))
    service = servers.service_of(plan)
    default_kernel = service.default_kernel if service else None
    captures_by_default = default_kernel and plan.gpus.gpus and program
    if not (captures_by_default or config.is_asked_for()):
        return None
    surveys_all_kernels = config.survey and config.grid is None
    if default_kernel and not (config.kernel or surveys_all_kernels):
        config = replace(config, kernel=default_kernel)
    settled = {"profiler": asdict(config)}
    if config.top is not None:
        plan = _with_first_pass(plan, job, config, config.top)
        config = replace(config, kernel=TOP_KERNELS)
    config = replace(config, after_warmup=_waits_for_warmup(plan, config))
    if config.after_warmup:
        plan = servers.for_capture(plan, config.launch_count == 1 and not config.launch_skip)
    _check_config(config)
    capture = Capture(
        ncu=program or config.path or "ncu",
        kernel=config.kernel or ".*",
        grid=_parse_grid(config),
        cache=_CACHE_STATES[config.cache_control],
        survey=config.survey,
        every_launch=config.survey and config.grid is not None,
    )
    argv = (capture.ncu, *_arguments(config), *plan.command.argv)
    return replace(
        plan,
        command=replace(plan.command, argv=argv, profiler_argument=NCU_EXPORT),
        hints=replace(plan.hints, capture=capture),
        settled=plan.settled | settled,
        checks=(*plan.checks, functools.partial(_preflight, program, config, plan)),
        epilogues=(*plan.epilogues, _show_survey) if config.survey else plan.epilogues,
    )


PROFILERS = [Profiler("ncu", NcuConfig, attach, distorts_timings=True)]
