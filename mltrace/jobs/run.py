"""The run job, which tracks any command."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs import common, context, programs, values, variables
from mltrace.record.model import Hints
from mltrace.runner.plan import Plan


@dataclass
class RunConfig(common.SteppedConfig):
    # The words keep their ${vars.NAME}, so the points of a sweep differ only in their vars.
    command: Any

    def with_vars_filled(self) -> "RunConfig":
        words = values.words(self.command, "command")
        return replace(self, command=variables.filled(words, self.vars))


def plan(config: RunConfig) -> Plan:
    values.require_positive("steps", config.steps)
    argv = config.with_vars_filled().command
    if not argv:
        raise UsageError("There is no command to run. Write: mltrace run [KEY=VALUE...] -- COMMAND")
    hints = Hints(
        config.patterns,
        config.steps,
        samples_per_step=config.samples_per_step,
        tokens_per_step=config.tokens_per_step,
    )
    # Unless `gpus` is set, the command is free to use any GPU.
    hints = replace(hints, gpus_assigned=config.gpus is not None)
    planned = programs.plan_command(config, argv, context.choose_gpus(config), hints)
    check = partial(variables.warn_of_unset, argv, config.vars)
    return replace(planned, checks=(check,))
