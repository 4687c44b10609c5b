"""A sweep's points: each config with its Plan, its name and what MLflow may know of it."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from mltrace.analysis.comparison.arms import essential
from mltrace.config.drafts import Draft
from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig, secret_names, text_of
from mltrace.jobs.kinds import plan_here
from mltrace.record import clock, tag_names
from mltrace.record.model import Header, Hints
from mltrace.record.secrets.redact import Redactor, find_secrets
from mltrace.runner.plan import Plan
from mltrace.tracking import address

Planner = Callable[[str, JobConfig], Plan]


@dataclass(frozen=True)
class Point:
    name: str
    plan: Plan
    config: JobConfig
    redactor: Redactor
    store: str | None
    draft: Draft
    # mltrace's own.
    tags: dict[str, str] = field(default_factory=dict)
    # Of its run directory, once its turn is fixed.
    id: str = ""

    @property
    def public(self) -> dict[str, Any]:
        """The resolved config, without its secrets."""
        return dict(self.redactor.tree(asdict(self.config) | self.plan.settled))

    @property
    def yaml(self) -> str:
        return yaml.safe_dump(self.public, sort_keys=False, allow_unicode=True)

    @property
    def hints(self) -> Hints:
        return replace(self.plan.hints, **asdict(self.config.compare))

    def commands(self, out: Path | None = None) -> str:
        """As shell lines: the job's, or a server's and then its client's."""
        commands = (c.filled(out) if out else c for c in self.plan.commands)
        return "\n".join(command.as_shell(self.redactor) for command in commands)

    def header(self, sweep: str | None) -> Header:
        public = self.public
        return Header(
            id=self.id,
            kind=self.plan.kind,
            name=self.name,
            created=clock.now(),
            experiment=self.config.tracking.experiment,
            store=self.store and address.public(self.store),
            sweep=sweep,
            params=dict(_dotted(public)),
            tags=dict(_dotted(public["tags"])) | self.plan.tags | self.tags,
            hints=self.hints,
        )


# What runs at once: the replicas of a serve job, or one job.
PointGroup = list[Point]


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", text_of(value)


def _name(point: Point, replica: str | None, names: Sequence[str | None]) -> str:
    """By what differs in the sweep, unless the config's own name tells the points apart."""
    name, redactor = point.config.name, point.redactor
    if name and names.count(name) == 1:
        return redactor.text(name)
    # The arms of a series name themselves.
    swept = [(k, v) for k, v in point.draft.swept if k != "name" and (k, v) != ("arm", name)]
    words = [name, *(f"{key}={redactor.tree(value, key)}" for key, value in swept), replica]
    return redactor.text(" ".join(filter(None, words)) or point.plan.default_name)


def _identity(config: JobConfig, draft: Draft, redactor: Redactor) -> str:
    """Of the config as it was given, which unlike the params is the same on every machine."""
    params = dict(_dotted(redactor.tree(asdict(config))))
    resources = [pair for pair in draft.swept if pair[0].startswith("hydra.")]
    facts = [essential(params), config.name, params.get("replica"), resources]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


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
    resolved: Mapping[Draft, Mapping[str | None, JobConfig]],
    planner: Planner = plan_here,
    names_suffice: bool = True,
) -> list[PointGroup]:
    """In their order. Repeats interleave, so drift hits all alike."""
    configs = [config for group in resolved.values() for config in group.values()]
    # One point's secret can show in another's log or diff.
    secret = secret_names(*configs)
    values = find_secrets([dict(os.environ), *map(asdict, configs)], names=secret)
    redactor = Redactor(values, secret)
    names = [config.name for config in configs if names_suffice]

    def point(draft: Draft, replica: str | None, config: JobConfig) -> Point:
        plan, store = planner(draft.job, config), address.configured(config.tracking.uri)
        tags = {tag_names.POINT: _identity(config, draft, redactor)}
        unnamed = Point("", plan, config, redactor, store, draft, tags)
        return replace(unnamed, name=_name(unnamed, replica, names))

    groups = [[point(draft, *one) for one in group.items()] for draft, group in resolved.items()]
    for group in groups:
        _check_ports(group)
    rounds = range(max(config.repeats for config in configs))
    return [group for n in rounds for group in groups if n < group[0].config.repeats]
