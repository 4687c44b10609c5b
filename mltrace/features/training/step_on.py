"""Tell the observer what ends a step."""

import re

from mltrace.errors import UsageError
from mltrace.formats.observer import StepKind
from mltrace.jobs.common import JobConfig, SteppedConfig
from mltrace.runner.plan import Plan

AUTO = "auto"
_KINDS = [kind.value for kind in StepKind if kind is not StepKind.FUNCTION]
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def add_to(plan: Plan, config: JobConfig) -> Plan:
    if not isinstance(config, SteppedConfig):
        # A server's calls of its model are no loop, and it may rightly make none for long.
        return plan.with_observer_settings(STEP_ON=StepKind.OPTIMIZER)
    name = config.step_on.replace(":", ".")
    if name.lower() in (AUTO, *_KINDS):
        name = name.lower()
    elif not _DOTTED_NAME.fullmatch(name) or name == StepKind.FUNCTION:
        raise UsageError(
            f"step_on={config.step_on} is not valid. Give {AUTO}, {', '.join(_KINDS)}, or the "
            "name of a Python function, such as mypackage.loop.train_step."
        )
    elif "." not in name:
        name = f"__main__.{name}"
    if name != AUTO and not config.observe:
        raise UsageError("step_on needs the observer. Drop observe=false.")
    return plan if name == AUTO else plan.with_observer_settings(STEP_ON=name)


WATCHERS = [add_to]
