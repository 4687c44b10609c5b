"""The table of job kinds, and the functions that plan a job of any kind.

A new kind is a row in KINDS, its defaults in conf/NAME.yaml and, if it leaves evidence of its own,
a row in finalize/collectors.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mltrace.jobs import attention, common, profilers, run, serve, train
from mltrace.jobs.common import JobConfig
from mltrace.runner.plan import Plan


@dataclass(frozen=True)
class Kind:
    """One kind of job. Its name in KINDS is its command: `mltrace NAME`."""

    schema: type[JobConfig]
    # Takes a config of the type `schema`. It may read the machine, but changes nothing.
    plan: Callable[[Any], Plan]
    # The kind's line in `mltrace --help`, and the sentence that opens its own help.
    summary: str
    description: str
    # Whether the words after `--` are added to the config's `command`.
    takes_command: bool = False
    # Whether mltrace exits with the job's own status when a single run fails.
    passes_exit_status: bool = False
    # Whether a parallel sweep must set `gpus` to the number of GPUs that it assigned. Without
    # that, such a job counts as free to use any GPU, and only those it was seen on are measured.
    needs_gpu_count: bool = False
    # Changes a stored config in place, to add the values that older versions did not record.
    complete_stored_config: Callable[[dict[str, Any]], None] = lambda config: None


KINDS = {
    "train": Kind(
        train.TrainConfig,
        train.plan,
        summary="run a training script under torchrun, or sweep it with -m",
        description="Run a script under torchrun; without script=, train a small language model.",
        complete_stored_config=train.complete_stored_config,
    ),
    "serve": Kind(
        serve.ServeConfig,
        serve.plan,
        summary="run servers and their clients, with or without ncu",
        description="Start replicas of a server, run a client against each, and stop them.",
    ),
    "attention": Kind(
        attention.AttentionConfig,
        attention.plan,
        summary="time attention kernels over a grid of shapes",
        description="Time attention kernels over a grid of shapes, and check its coverage.",
    ),
    "run": Kind(
        run.RunConfig,
        run.plan,
        summary="track any command: mltrace run -- COMMAND",
        description="Run any command, given after `--`.",
        takes_command=True,
        passes_exit_status=True,
        needs_gpu_count=True,
    ),
}


def plan_here(job: str, config: JobConfig) -> Plan:
    """Check the config, and plan the job for this machine."""
    common.check(config)
    plan = replace(
        KINDS[job].plan(config),
        kind=job,
        telemetry_hz=config.telemetry.hz,
        allow=common.allowed_outcomes(config),
        observe=config.observe,
        memory_lines=config.memory_lines,
        stall_s=config.stall_s,
    )
    return profilers.attach(plan, config)


def plan_for_elsewhere(job: str, config: JobConfig) -> Plan:
    """Plan a job whose machine is not known yet, to check all that does not depend on its GPUs."""
    return replace(plan_here(job, config.without_gpus()), settled={}, checks=())
