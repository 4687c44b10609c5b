"""The run job, which tracks any command."""

from dataclasses import dataclass
from pathlib import Path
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
    argv, program = programs.resolve(config, argv)
    cwd = common.working_dir(config)
    script = programs.script_in(argv, program, cwd)
    gpus = common.choose_gpus(config)
    return Plan(
        default_name=(script or Path(program)).name,
        command=common.command(config, argv + common.flags(config.args), gpus),
        gpus=gpus,
        hints=Hints(
            config.patterns,
            config.steps,
            samples_per_step=config.samples_per_step,
            gpus_assigned=config.gpus is not None,
        ),
        python=programs.python_of(config, program),
        script=script,
        code_dir=script.parent if script else cwd,
    )
