"""A Plan: everything that executing one job needs, settled before anything starts."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mltrace.probes.provenance import Subject
from mltrace.probes.visible import Selection
from mltrace.process.command import Command
from mltrace.record.model import Hints, Outcome, Place

_SEARCH_PATH = re.compile(r"(PYTHON)?PATH|LD_.*")


def _paths_set(command: Command) -> list[str]:
    """Search paths lead to code and programs, and not to inputs."""
    return [f"{k}={v}" for k, v in command.env.items() if v and not _SEARCH_PATH.fullmatch(k)]


@dataclass(frozen=True)
class Service:
    """Makes the plan's command a server, which is stopped when its client has ended."""

    health_url: str
    start_timeout_s: float
    # Each port that it takes, with the config key that sets it.
    ports: dict[int, str]
    client: Command


@dataclass(frozen=True)
class Plan:
    kind: str
    # The run's name where neither the config nor a sweep gives one.
    default_name: str
    command: Command
    gpus: Selection
    hints: Hints
    telemetry_hz: float
    allow: frozenset[Outcome]
    # For provenance.
    python: str | None
    script: Path | None
    code_dir: Path
    # Further files that are copied and hashed as the script is.
    sources: tuple[Path, ...] = ()
    # The values that config keys left at null turned out to have.
    settled: dict[str, object] = field(default_factory=dict)
    service: Service | None = None
    # Run before anything starts, but not in a dry run. Each gives warnings, or raises UsageError.
    checks: tuple[Callable[[], list[str]], ...] = ()
    # In a job of several nodes.
    place: Place | None = None
    # In a reproduction: the temporary checkout, and the folder that it stands for.
    stands_for: tuple[Path, Path] | None = None

    @property
    def commands(self) -> list[Command]:
        return [self.command, *([self.service.client] if self.service else [])]

    @property
    def node_rank(self) -> int:
        return self.place.rank if self.place else 0

    @property
    def tags(self) -> dict[str, str]:
        return self.place.tags if self.place else {}

    @property
    def subject(self) -> Subject:
        return Subject(
            self.code_dir,
            self.script,
            self.python,
            self.command.cwd,
            self.command.environment(os.environ),
            list(self.command.env),
            self.gpus.gpus,
            self.sources,
            [word for command in self.commands for word in (*command.argv, *_paths_set(command))],
            self.stands_for,
            self.command.secret_names,
        )
