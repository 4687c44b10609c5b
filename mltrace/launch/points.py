"""A sweep's points: each config with its Plan, its name and what MLflow may know of it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import yaml

from mltrace.jobs.common import JobConfig, text_of
from mltrace.launch.compose import Composed
from mltrace.record import clock
from mltrace.record.model import Header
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
            hints=self.plan.hints,
        )


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", text_of(value)


def _name(composed: Composed, plan: Plan, others: Sequence[Composed], redactor: Redactor) -> str:
    """By what differs in the sweep, unless the config's own name tells the points apart."""
    name = composed.config.name
    if name and [other.config.name for other in others].count(name) == 1:
        return redactor.text(name)
    # The arms of a series name themselves.
    swept = [(k, v) for k, v in composed.swept if k != "name" and not (k == "arm" and v == name)]
    words = [f"{key}={redactor.tree(value, key)}" for key, value in swept]
    return redactor.text(" ".join(filter(None, [name, *words])) or plan.default_name)


def prepare(composed: Sequence[Composed], make_plan: Callable[[Any], Plan]) -> list[Point]:
    """The points in the order in which they run. Repeats interleave, so drift hits all alike."""
    # One point's secret can show in another's log or diff.
    redactor = Redactor(find_secrets([dict(os.environ), *(asdict(c.config) for c in composed)]))
    points = []
    for one in composed:
        plan = make_plan(one.config)
        public = redactor.tree(asdict(one.config) | plan.settled)
        store = address.configured(one.config.tracking.uri)
        name = _name(one, plan, composed, redactor)
        points.append(Point(name, plan, one.config, public, redactor, store))
    rounds = range(max(point.config.repeats for point in points))
    return [point for n in rounds for point in points if n < point.config.repeats]
