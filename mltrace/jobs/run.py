"""The run job, which tracks any command."""

from dataclasses import dataclass, replace
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs import common, programs
from mltrace.record.model import Hints
from mltrace.runner.plan import Plan


@dataclass
class RunConfig(common.SteppedConfig):
    command: Any


def plan(config: RunConfig) -> Plan:
    common.require_positive("samples_per_step", config.samples_per_step)
    common.require_positive("steps", config.steps)
    argv = common.words(config.command, "command")
    if not argv:
        raise UsageError("There is no command to run. Write: mltrace run [KEY=VALUE...] -- COMMAND")
    hints = Hints(config.patterns, config.steps, samples_per_step=config.samples_per_step)
    # Unless `gpus` is set, the command is free to use any GPU.
    hints = replace(hints, gpus_assigned=config.gpus is not None)
    planned = programs.plan_command(config, argv, common.choose_gpus(config), hints)
    return replace(planned, until=common.until(config))
