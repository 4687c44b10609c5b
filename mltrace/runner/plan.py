"""The Plan: everything that is needed to execute one job, decided before anything starts."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mltrace.probes.provenance import Subject
from mltrace.probes.visible import Selection
from mltrace.process.command import Command
from mltrace.record.journal import Ended
from mltrace.record.model import Hints, Outcome, Place, Result
from mltrace.record.rundir import RunDir

if TYPE_CHECKING:
    from mltrace.runner.execute import Execution
    from mltrace.runner.live_job import LiveJob
    from mltrace.runner.watchers import Watch, Watcher

_SEARCH_PATH = re.compile(r"(PYTHON)?PATH|LD_.*")


def _input_candidates(command: Command) -> list[str]:
    """Return the words that may name input files. A search path leads to code, and is left out."""
    variables = [f"{k}={v}" for k, v in command.env.items() if v and not _SEARCH_PATH.fullmatch(k)]
    return [*command.argv, *variables]


@dataclass(frozen=True)
class Ports:
    """The ports on which a job listens."""

    host: str
    # Each port, with the config key that sets it.
    keys: dict[int, str]
    # If the ports are taken, a parallel sweep moves them all by a multiple of this.
    stride: int


@dataclass(frozen=True)
class Plan:
    """One job, ready to run. A job kind makes it, and other features may then change it."""

    # The run's name where neither the config nor a sweep gives one.
    default_name: str
    command: Command
    gpus: Selection
    hints: Hints
    # For provenance: the job's interpreter, its script, and a folder in its code's repository.
    python: str | None
    script: Path | None
    code_dir: Path
    # jobs.kinds.plan_here sets these four for every kind.
    kind: str = ""
    telemetry_hz: float = 0.0
    allow: frozenset[Outcome] = frozenset()
    observe: bool = False
    # Whether it must leave the user's files alone, as a search's runs and a reproduction must.
    is_trial: bool = False
    # The Unix time at which a search's budget ends, and with it any pass before the job.
    deadline: float = math.inf
    # A folder in which even a trial's changes stay.
    scratch: Path | None = None
    # Further files that are copied and hashed like the script.
    sources: tuple[Path, ...] = ()
    # The values that planning chose for config keys, such as those left at null.
    settled: dict[str, Any] = field(default_factory=dict)
    # The tags that name the profiler, and say whether it distorts timings.
    profiler_tags: dict[str, str] = field(default_factory=dict)
    # This node's place in a job of several nodes.
    place: Place | None = None
    # If the job runs in a temporary checkout: that, and the folder that it stands for.
    stands_for: tuple[Path, Path] | None = None
    ports: Ports | None = None
    # Whether the command may rightly do nothing for long, as a server does between requests.
    may_idle: bool = False
    # Whether the command's output is copied to the terminal.
    echoes: bool = True
    # Settings for the observer: NAME reaches the job as the variable MLTRACE_OBSERVER_NAME.
    observer_settings: Mapping[str, str] = field(default_factory=dict)

    # The callables below are called in this order.
    # Each check returns warnings, or raises UsageError. A dry run has none.
    checks: tuple[Callable[[], list[str]], ...] = ()
    # Each runs just before the command starts. It returns the plan to go on with, or raises
    # NotStarted.
    preparations: tuple[Callable[["Execution"], "Plan"], ...] = ()
    # Each makes a watcher for the command that has just started.
    watchers: tuple[Callable[["LiveJob"], "Watcher"], ...] = ()
    # Takes the started command to its end. Without one, the runner only waits.
    drive: Callable[["Execution", "Watch"], Ended] | None = None
    # Each may show something on the terminal, once the run has its result.
    epilogues: tuple[Callable[[RunDir, Ended, Result], None], ...] = ()

    # The commands that the preparations run, and those that `drive` runs beside the main one. They
    # are listed here so that a sweep can change their paths.
    earlier_commands: tuple[Command, ...] = ()
    further_commands: tuple[Command, ...] = ()

    def with_watcher(self, make: Callable[["LiveJob"], "Watcher"]) -> "Plan":
        return replace(self, watchers=(*self.watchers, make))

    def with_preparation(self, prepare: Callable[["Execution"], "Plan"]) -> "Plan":
        return replace(self, preparations=(*self.preparations, prepare))

    def with_observer_settings(self, **settings: str) -> "Plan":
        return replace(self, observer_settings={**self.observer_settings, **settings})

    @property
    def commands(self) -> list[Command]:
        """Return the commands that make up the job itself."""
        return [self.command, *self.further_commands]

    @property
    def node_rank(self) -> int:
        return self.place.rank if self.place else 0

    @property
    def tags(self) -> dict[str, str]:
        """Return the tags that the plan adds to its run's header."""
        return self.profiler_tags | (self.place.tags if self.place else {})

    @property
    def subject(self) -> Subject:
        """Return what provenance needs to know about the job."""
        return Subject(
            self.code_dir,
            self.script,
            self.python,
            self.command.cwd,
            self.command.environment(os.environ),
            list(self.command.env),
            self.gpus.gpus,
            self.sources,
            [word for command in self.commands for word in _input_candidates(command)],
            self.stands_for,
            self.command.secret_names,
        )
