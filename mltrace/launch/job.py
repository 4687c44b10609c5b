"""The commands that start jobs."""

from collections.abc import Callable, Sequence
from typing import Any

from mltrace.jobs import attention, run, serve, train
from mltrace.jobs.common import JobConfig
from mltrace.launch import arguments, compose
from mltrace.launch.points import prepare
from mltrace.launch.sweep import Sweep
from mltrace.report.console import say, show
from mltrace.runner.plan import Plan

_JOBS: dict[str, tuple[type[JobConfig], Callable[[Any], Plan]]] = {
    "train": (train.TrainConfig, train.plan),
    "serve": (serve.ServeConfig, serve.plan),
    "attention": (attention.AttentionConfig, attention.plan),
    "run": (run.RunConfig, run.plan),
}


def launch(job: str, argv: Sequence[str]) -> int:
    """Returns the exit status."""
    schema, make_plan = _JOBS[job]
    parsed = arguments.parse(job, argv, compose.CONF)
    composed = compose.points(job, schema, parsed)
    for config in (one.config for group in composed for one in group):
        if isinstance(config, run.RunConfig):
            # Added after resolving, so that a shell's ${NAME} in it is left to the shell.
            config.command += parsed.command
    groups = prepare(composed, make_plan)
    points = [point for group in groups for point in group]
    if parsed.show_config:
        show("---\n".join(point.yaml for point in points).rstrip())
        return 0
    is_sweep = parsed.multirun or len(points) > 1
    real = [group for group in groups if not any(point.config.dry_run for point in group)]
    for point in (point for group in groups if group not in real for point in group):
        show((f"# {' '.join(point.name.split())}\n" if is_sweep else "") + point.commands())
    checks = (check for group in real for point in group for check in point.plan.checks)
    for warning in dict.fromkeys(warning for check in checks for warning in check()):
        say(warning)
    return Sweep(real, is_sweep).run() if real else 0
