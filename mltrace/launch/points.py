"""A sweep's points: each config with its Plan, its name and what MLflow may know of it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig, text_of
from mltrace.launch.compose import Composed
from mltrace.record import clock
from mltrace.record.model import Header, Hints
from mltrace.record.redact import Redactor, find_secrets
from mltrace.runner.plan import Plan
from mltrace.tracking import address


@dataclass(frozen=True)
class Point:
    name: str
    plan: Plan
    config: JobConfig
    # The resolved config, without its secrets.
    public: dict[str, Any]
    redactor: Redactor
    store: str | None

    @property
    def yaml(self) -> str:
        return yaml.safe_dump(self.public, sort_keys=False, allow_unicode=True)

    @property
    def hints(self) -> Hints:
        return replace(self.plan.hints, **asdict(self.config.compare))

    def commands(self, out: Path | None = None) -> str:
        """As shell lines: the job's, or a server's and then its client's."""
        service = self.plan.service
        commands = [self.plan.command, *([service.client] if service else [])]
        return "\n".join((c.filled(out) if out else c).as_shell(self.redactor) for c in commands)

    def header(self, run_id: str, sweep: str | None) -> Header:
        return Header(
            id=run_id,
            kind=self.plan.kind,
            name=self.name,
            created=clock.now(),
            experiment=self.config.tracking.experiment,
            store=self.store and address.public(self.store),
            sweep=sweep,
            params=dict(_dotted(self.public)),
            tags=dict(_dotted(self.public["tags"])),
            hints=self.hints,
        )


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", text_of(value)


def _name(composed: Composed, plan: Plan, names: Sequence[str | None], redactor: Redactor) -> str:
    """By what differs in the sweep, unless the config's own name tells the points apart."""
    name = composed.config.name
    if name and names.count(name) == 1:
        return redactor.text(name)
    # The arms of a series name themselves.
    swept = [(k, v) for k, v in composed.swept if k != "name" and not (k == "arm" and v == name)]
    words = [
        name,
        *(f"{key}={redactor.tree(value, key)}" for key, value in swept),
        composed.replica,
    ]
    return redactor.text(" ".join(filter(None, words)) or plan.default_name)


def _check_ports(group: Sequence[Point]) -> None:
    owners: dict[int, Point] = {}
    for point in group:
        for port, key in point.plan.service.ports.items() if point.plan.service else ():
            if (owner := owners.setdefault(port, point)) is not point:
                raise UsageError(
                    f"{owner.name} and {point.name} would both take port {port}. "
                    f"Change {key} or port_stride."
                )


def prepare(
    composed: Sequence[Sequence[Composed]], make_plan: Callable[[Any], Plan]
) -> list[list[Point]]:
    """Groups that run at once, in their order. Repeats interleave, so drift hits all alike."""
    configs = [one.config for group in composed for one in group]
    # One point's secret can show in another's log or diff.
    redactor = Redactor(find_secrets([dict(os.environ), *map(asdict, configs)]))
    names = [config.name for config in configs]

    def point(one: Composed) -> Point:
        plan = make_plan(one.config)
        public = redactor.tree(asdict(one.config) | plan.settled)
        store = address.configured(one.config.tracking.uri)
        return Point(_name(one, plan, names, redactor), plan, one.config, public, redactor, store)

    groups = [list(map(point, group)) for group in composed]
    for group in groups:
        _check_ports(group)
    rounds = range(max(config.repeats for config in configs))
    return [group for n in rounds for group in groups if n < group[0].config.repeats]
