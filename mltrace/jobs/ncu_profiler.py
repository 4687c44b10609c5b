"""`profiler=ncu`: wrap any job's command in Nsight Compute."""

import functools
import os
import re
from dataclasses import asdict, replace

from mltrace.errors import UsageError
from mltrace.formats.ncu.launch import LaunchGrid, to_grid
from mltrace.jobs import common
from mltrace.jobs.common import JobConfig, NcuConfig, text_of
from mltrace.probes import ncu
from mltrace.probes.visible import Selection
from mltrace.process.command import Command
from mltrace.record.model import Capture
from mltrace.record.rundir import NCU_EXPORT
from mltrace.runner.plan import Plan

_CACHE = {"all": "cold", "none": "warm"}
_CLOCKS = ("none", "base", "boost", "force-boost")
_NCCL_KERNELS = (
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_Broadcast_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<(unsigned long)4096>)",
    "ncclKernel_AllReduce_RING_LL_Sum_half(ncclDevComm *, unsigned long, ncclWork *)",
)
_DURATION = "gpu__time_duration.sum"


def _grid(config: NcuConfig) -> LaunchGrid | None:
    grid = None if config.grid is None else to_grid(text_of(config.grid))
    if config.grid is not None and not (grid and all(grid)):
        raise UsageError(
            f"profiler.grid={text_of(config.grid)} is no grid. Write it as [327,1,28]."
        )
    return grid


def _check(config: NcuConfig) -> None:
    for key, choices in (("cache_control", _CACHE), ("clock_control", _CLOCKS)):
        if (value := getattr(config, key)) not in choices:
            raise UsageError(
                f"profiler.{key}={value} is unknown. Choose from {', '.join(choices)}."
            )
    if not (config.kernel or config.survey):
        raise UsageError(
            "Name the kernel with profiler.kernel=REGEX. profiler.survey=true lists them."
        )
    if config.grid is not None and not config.kernel:
        raise UsageError("A launch_skip counts the launches that match. Set profiler.kernel=REGEX.")
    try:
        re.compile(config.kernel or "")
    except re.error as error:
        raise UsageError(f"profiler.kernel is not a regular expression: {error}. Fix it.") from None
    common.require_positive(**{"profiler.launch_count": config.launch_count})
    if (config.launch_skip or 0) < 0:
        raise UsageError("profiler.launch_skip makes no sense. Give 0 or more launches.")
    if own := _options(config).keys() & {name.lstrip("-") for name in config.args}:
        raise UsageError(f"mltrace sets profiler.args.{min(own)} itself. Use the profiler.* key.")


def _options(config: NcuConfig) -> dict[str, object]:
    """ncu cannot filter by grid, so it takes one launch of every shape, and mltrace chooses."""
    every_launch = config.survey and config.grid is not None
    exact = config.launch_skip is not None and not config.survey
    return {
        "force-overwrite": [],
        "target-processes": "all",
        "kernel-name-base": "demangled",
        "kernel-name": config.kernel and f"regex:{config.kernel}",
        "filter-mode": None if exact or every_launch else "per-launch-config",
        "launch-skip": config.launch_skip if exact else None,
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
    extra = dict(config.args)
    if isinstance(extra.get("metrics"), list):
        extra["metrics"] = ",".join(extra["metrics"])
    if config.survey or not config.set:
        # Choosing and validating need the duration, whatever else is collected.
        extra["metrics"] = ",".join(filter(None, [_DURATION, extra.get("metrics")]))
    sections = [] if config.survey else config.sections
    repeated = [word for section in sections for word in ("--section", section)]
    return [*common.flags(_options(config)), *repeated, *common.flags(extra)]


def _check_support(program: str, config: NcuConfig) -> None:
    version = ncu.version(program)
    if version is None:
        raise UsageError(f"{program} does not answer as ncu does. Correct profiler.path.")
    known = ncu.options(program)
    for word in _arguments(config):
        if word.startswith("--") and word not in known:
            raise UsageError(f"ncu {version} has no {word}. Upgrade it, or change profiler.*.")
    if not re.search(rf"^ +{config.clock_control}\b", known["--clock-control"], re.MULTILINE):
        raise UsageError(
            f"ncu {version} has no --clock-control {config.clock_control}, which came with 2025.4. "
            "Upgrade it, or set profiler.clock_control=none."
        )
    if (
        "per-launch-config" in _arguments(config)
        and "per-launch-config" not in known["--filter-mode"]
    ):
        raise UsageError(
            f"ncu {version} cannot filter by shape. Upgrade it, or set profiler.launch_skip."
        )
    # An unknown set would only draw a warning, and collect nothing.
    for kind, names in (("sets", filter(None, [config.set])), ("sections", config.sections)):
        for name in () if config.survey else names:
            if name not in (choices := ncu.identifiers(program, kind)):
                raise UsageError(
                    f"ncu has no {kind[:-1]} '{name}'. Choose from {', '.join(choices)}."
                )


@functools.cache
def _counter_problem(program: str, env: tuple[tuple[str, str], ...]) -> str | None:
    return ncu.counter_problem(program, dict(env))


def _preflight(
    program: str | None, config: NcuConfig, command: Command, gpus: Selection
) -> list[str]:
    if not gpus.gpus:
        raise UsageError(
            f"ncu needs a GPU, and the job has none ({gpus.problem}). Set profiler=none."
        )
    if program is None:
        where = config.path or "PATH or in /usr/local/cuda/bin"
        raise UsageError(f"There is no ncu on {where}. Install it, or set profiler.path.")
    _check_support(program, config)
    if problem := _counter_problem(program, tuple(sorted(command.environment(os.environ).items()))):
        raise UsageError(f"ncu cannot profile: {problem}.")
    if any(re.search(config.kernel or "", name) for name in _NCCL_KERNELS):
        return [
            "The kernel filter also matches NCCL's kernels, and replaying those can hang a job of "
            "several GPUs. Narrow profiler.kernel."
        ]
    return []


def chosen(job: JobConfig) -> NcuConfig | None:
    """Under profiler=auto, ncu runs once something is asked of it."""
    config = job.profiler
    if not (config and config.auto):
        return config
    given = (config.kernel, config.grid, config.launch_skip)
    asked = config.survey or config.cache_control != "all" or config.args
    return config if asked or any(value is not None for value in given) else None


def wrap(plan: Plan, job: JobConfig, config: NcuConfig | None) -> Plan:
    if config is None:
        return replace(plan, settled=plan.settled | {"profiler": "none"})
    _check(config)
    grid = _grid(config)
    program = ncu.find(config.path, common.environment(job).get("PATH"))
    name = program or config.path or "ncu"
    argv = (name, *_arguments(config), *plan.command.argv)
    capture = Capture(
        ncu=name,
        kernel=config.kernel or ".*",
        grid=list(grid) if grid else None,
        cache=_CACHE[config.cache_control],
        survey=config.survey,
        every_launch=config.survey and grid is not None,
    )
    return replace(
        plan,
        command=replace(plan.command, argv=argv, wrapper_word=NCU_EXPORT),
        hints=replace(plan.hints, capture=capture),
        settled=plan.settled | {"profiler": asdict(config)},
        checks=(
            *plan.checks,
            functools.partial(_preflight, program, config, plan.command, plan.gpus),
        ),
    )
