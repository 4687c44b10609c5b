"""`mltrace train` and `mltrace run`."""

from collections.abc import Callable, Sequence
from typing import Any

from mltrace.jobs import run, train
from mltrace.jobs.common import JobConfig
from mltrace.launch import arguments, compose
from mltrace.launch.points import prepare
from mltrace.launch.sweep import Sweep
from mltrace.report.console import show
from mltrace.runner.plan import Plan

_JOBS: dict[str, tuple[type[JobConfig], Callable[[Any], Plan]]] = {
    "train": (train.TrainConfig, train.plan),
    "run": (run.RunConfig, run.plan),
}


def launch(job: str, argv: Sequence[str]) -> int:
    """Returns the exit status."""
    schema, make_plan = _JOBS[job]
    parsed = arguments.parse(job, argv, compose.CONF)
    composed = compose.points(job, schema, parsed)
    for one in composed:
        if isinstance(one.config, run.RunConfig):
            # Added after resolving, so that a shell's ${NAME} in it is left to the shell.
            one.config.command += parsed.command
    points = prepare(composed, make_plan)
    if parsed.show_config:
        show("---\n".join(point.yaml for point in points).rstrip())
        return 0
    is_sweep = parsed.multirun or len(points) > 1
    for point in points:
        if point.config.dry_run:
            title = f"# {' '.join(point.name.split())}\n" if is_sweep else ""
            show(title + point.plan.command.as_shell(point.redactor))
    real = [point for point in points if not point.config.dry_run]
    return Sweep(real, is_sweep).run() if real else 0
