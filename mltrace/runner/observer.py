"""Put the observer into a job, and follow the job's steps while it runs."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

from mltrace.formats.observer import ProcessReader
from mltrace.process.command import Command
from mltrace.record.rundir import RunDir
from mltrace.report.progress import ProgressLine
from mltrace.runner.plan import Plan
from mltrace.runner.watchers import Watcher

_SITE = Path(__file__).parents[1] / "inside" / "site"


def with_observer(command: Command, run: RunDir, plan: Plan) -> Command:
    """Return the command with the variables that load the observer into its Python processes."""
    run.observer.mkdir(exist_ok=True)
    paths = [str(_SITE), command.environment(os.environ).get("PYTHONPATH")]
    window = plan.window
    settings = json.dumps(asdict(window) | {"folder": str(run.traces)}) if window else None
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "MLTRACE_OBSERVER_DIR": str(run.observer),
        "MLTRACE_OBSERVER_STEPS": str(plan.until) if isinstance(plan.until, int) else None,
        "MLTRACE_OBSERVER_WINDOW": settings,
        "MLTRACE_OBSERVER_MEMORY_LINES": "1" if plan.memory_lines else None,
    }
    return replace(command, env={**command.env, **variables})


class LiveSteps(Watcher):
    """Shows the observer's count of steps in the job's line on the terminal."""

    def __init__(self, run: RunDir, row: ProgressLine) -> None:
        self._reader = ProcessReader(run.observer, only_latest=True)
        self._row = row

    def check(self) -> None:
        self._row.observed_steps = max((p.steps for p in self._reader.read()), default=0)
