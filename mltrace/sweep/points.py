"""Make the points of a sweep: each is a config with its Plan, its name and its identity."""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from mltrace.config.compose import Composer
from mltrace.config.drafts import Draft, Placement, Replicas, unset_defaults
from mltrace.config.references import ALIAS, References
from mltrace.errors import UsageError
from mltrace.jobs.common import JobConfig, secret_names
from mltrace.jobs.kinds import plan_for_elsewhere, plan_here
from mltrace.jobs.values import flatten
from mltrace.probes.output_names import Use
from mltrace.record import clock, tag_names
from mltrace.record.model import Header, Hints
from mltrace.record.params import essential_params
from mltrace.record.run import NAMES, Run
from mltrace.record.secrets import fingerprint
from mltrace.record.secrets.redact import MASK, Redactor, find_secrets
from mltrace.report.progress import counted
from mltrace.runner.plan import Plan
from mltrace.sweep.mlflow_project import Project, outputs_folder
from mltrace.sweep.own_folders import Outputs, announcement
from mltrace.tracking import address


@dataclass(frozen=True, eq=False)
class Point:
    """One job to run. The repeats of a point are the same object until they get their ids."""

    name: str
    plan: Plan
    config: JobConfig
    redactor: Redactor
    # The address of its MLflow store. None is the default store.
    store: str | None
    draft: Draft
    # The tags that mltrace adds to those of the config and of the plan.
    tags: dict[str, str]
    # The values of its config that were written with ${...}.
    references: References
    # The name of its run directory, which is set when the point is handed to a runner.
    id: str = ""
    # The id that names its own folder under each output. Without one it uses the paths as given.
    folder_id: str = ""
    # The paths that it is known to write to, whatever their flags are called.
    known_outputs: Mapping[Path, Use] = field(default_factory=dict)

    @property
    def identity(self) -> str:
        """The hash of its config, which its repeats share, and by which a sweep is resumed."""
        return self.tags[tag_names.POINT]

    @property
    def variant(self) -> tuple[str | None, ...]:
        """What `identity` leaves out, so that a sweep from before these existed can be resumed.

        That is the hash of the masked values, and the keys whose defaults the job does not get.
        """
        unset = [
            key for key in unset_defaults(self.references) if getattr(self.config, key) is None
        ]
        return self.tags.get(tag_names.MASKED_VALUES), *unset

    def differs_from(self, run: Run) -> bool:
        """Return whether a run with the same identity is known to have had other values."""
        path = run.artifact(NAMES.references)
        if path is None:
            return False
        written = yaml.safe_load(path.read_bytes()) or {}
        unset = [key for key in unset_defaults(written) if run.params[key] == "null"]
        return (run.tags.get(tag_names.MASKED_VALUES), *unset) != self.variant

    @property
    def is_trial(self) -> bool:
        """Whether the search for a key's value, a commit or speed-ups has chosen it."""
        is_tagged = tag_names.BISECTS in self.tags or tag_names.TUNE_STAGE in self.tags
        return self.config.search.key is not None or is_tagged

    @property
    def public_config(self) -> dict[str, Any]:
        """The resolved config, with its secrets masked."""
        return dict(self.redactor.tree(asdict(self.config) | self.plan.settled))

    @property
    def yaml(self) -> str:
        return yaml.safe_dump(self.public_config, sort_keys=False, allow_unicode=True)

    @property
    def references_yaml(self) -> str:
        """The references, masked. One that only names another key reveals nothing."""
        public = {
            key: value if ALIAS.fullmatch(str(value)) else self.redactor.tree(value, key)
            for key, value in self.references.items()
        }
        return yaml.safe_dump(public, sort_keys=False, allow_unicode=True)

    @property
    def hints(self) -> Hints:
        return replace(self.plan.hints, **asdict(self.config.compare))

    @property
    def ports(self) -> dict[int, str]:
        """The ports that its server takes, each with the config key that sets it."""
        return self.plan.ports.keys if self.plan.ports else {}

    def outputs(self) -> Outputs:
        return Outputs(self.plan, self.config, self.known_outputs)

    def check(self) -> list[str]:
        """Run the plan's checks. Return their warnings, or raise UsageError."""
        return [warning for check in self.plan.checks for warning in check()]

    def shell_lines(self, out: Path | None = None) -> str:
        """Return the job's command, or a server's and then its client's. `out` replaces @OUT@."""
        commands = (command.filled(out) if out else command for command in self.plan.commands)
        return "\n".join(command.as_shell(self.redactor) for command in commands)

    def header(self, sweep_id: str | None) -> Header:
        """Return the header for its run directory."""
        config = self.public_config
        return Header(
            id=self.id,
            kind=self.plan.kind,
            name=self.name,
            created=clock.now(),
            experiment=self.config.tracking.experiment,
            store=self.store and address.public(self.store),
            sweep=sweep_id,
            params=flatten(config),
            tags=flatten(config["tags"]) | self.plan.tags | self.tags,
            hints=self.hints,
        )


# The points that run at the same time: the replicas of a serve job, or just one job.
PointGroup = list[Point]
# Plans a config, given the kind of its job.
Planner = Callable[[str, JobConfig], Plan]


def points_in(groups: Iterable[PointGroup]) -> list[Point]:
    """Return the points of all the groups, with their repeats."""
    return [point for group in groups for point in group]


def own_folders_note(groups: Iterable[PointGroup]) -> str | None:
    """Return a sentence on the outputs under which these points get their own folders, if any."""
    points = [point for point in dict.fromkeys(points_in(groups)) if not point.config.shared_output]
    names = [name for point in points for name in point.outputs().names]
    return points[0].redactor.text(announcement(names)) if names else None


def swept_word(draft: Draft, key: str, redactor: Redactor) -> str:
    """Return KEY=VALUE for a swept key. A masked value is followed by its place in the sweep."""
    value = dict(draft.swept)[key]
    shown = redactor.tree(value, key)
    return f"{key}={value}" if shown == value else f"{key}={shown} #{draft.positions[key]}"


def _name(config: JobConfig, draft: Draft, replica: str | None, redactor: Redactor) -> str:
    """Return the config's name, followed by what tells this point from the others."""
    words = [config.name]
    for key, value in draft.swept:
        # An arm's file usually sets `name` to its own name, which need not appear twice.
        if key != "name" and (key, value) != ("arm", config.name):
            words.append(swept_word(draft, key, redactor))
    return " ".join(filter(None, [*words, replica]))


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _masked_parts(text: str, shown: str) -> str:
    """Return what the masks hide. The rest of a command may well differ between replicas."""
    match = re.fullmatch("(.*?)".join(map(re.escape, shown.split(MASK))), text, re.DOTALL)
    return repr(match.groups()) if match else text


def _identifying_tags(
    config: JobConfig, draft: Draft, written: References, redactor: Redactor
) -> dict[str, str]:
    """Hash the config as it was given. Unlike the params, that is the same on every machine."""
    tree = asdict(config)
    params = flatten(redactor.tree(tree))
    given = essential_params(flatten(tree))
    masked = {k: _masked_parts(text, params[k]) for k, text in given.items() if text != params[k]}
    params |= unset_defaults(written)
    launcher_settings = [pair for pair in draft.swept if pair[0].startswith("hydra.")]
    facts = [essential_params(params), config.name, params.get("replica"), launcher_settings]
    if config.search.key:
        # A search resumes only the same search, and its key may be one that is not essential.
        facts += [config.search.goal or "largest", params.get(config.search.key)]
    tags = {}
    if masked:
        tags[tag_names.MASKED_VALUES] = fingerprint.of(masked, outputs_folder(Project.find()))
        if any(key in masked for key, _ in draft.swept):
            facts.append(tags[tag_names.MASKED_VALUES])
    return tags | {tag_names.POINT: _digest(facts)}


def _with_distinct_identities(groups: list[PointGroup]) -> list[PointGroup]:
    """Part the points that differ only in what an identity leaves out, as two arms' files may."""
    variants = defaultdict(set)
    for point in points_in(groups):
        variants[point.identity].add(point.variant)

    def distinct(point: Point) -> Point:
        if len(variants[point.identity]) == 1:
            return point
        identity = _digest([point.identity, point.variant])
        return replace(point, tags=point.tags | {tag_names.POINT: identity})

    return [list(map(distinct, group)) for group in groups]


def _check_ports(group: PointGroup) -> None:
    """Refuse replicas that would listen on the same port."""
    owners: dict[int, Point] = {}
    for point in group:
        for port, key in point.ports.items():
            if port in owners:
                raise UsageError(
                    f"{owners[port].name} and {point.name} would both take port {port}. "
                    f"Change {key} or port_stride."
                )
            owners[port] = point


def plan_configs(
    resolved: Mapping[Draft, Replicas], planner: Planner, is_whole_sweep: bool = True
) -> list[PointGroup]:
    """Plan resolved configs, and return their groups in the order in which they are to run.

    Repeats are interleaved (A B A B), so that a slow change in the machine affects all points
    alike. A config's `name` is enough to name its run if no other point of the sweep has it, which
    is known only if these configs are the whole sweep.
    """
    configs = [config for replicas in resolved.values() for config in replicas.values()]
    # One point's secret can show in another point's log or diff, so they share a redactor.
    secret_keys = secret_names(*configs)
    filled = [asdict(config.with_vars_filled()) for config in configs]
    secrets = find_secrets([dict(os.environ), *filled], names=secret_keys)
    redactor = Redactor(secrets, secret_keys)
    names = Counter(config.name for config in configs)

    def make_point(draft: Draft, replica: str | None, config: JobConfig) -> Point:
        plan = planner(draft.job, config)
        name = config.name
        if not (name and is_whole_sweep and names[name] == 1):
            name = _name(config, draft, replica, redactor) or plan.default_name
        store = address.configured(config.tracking.uri)
        written = draft.references_of(replica)
        tags = _identifying_tags(config, draft, written, redactor)
        return Point(redactor.text(name), plan, config, redactor, store, draft, tags, written)

    groups = []
    for draft, replicas in counted(resolved.items(), len(resolved), "planned"):
        groups.append([make_point(draft, name, config) for name, config in replicas.items()])
        _check_ports(groups[-1])
    groups = _with_distinct_identities(groups)
    rounds = range(max(config.first_repeats for config in configs))
    return [group for n in rounds for group in groups if n < group[0].config.first_repeats]


def plan_drafts(
    composer: Composer, drafts: Sequence[Draft], is_whole_sweep: bool = True
) -> list[PointGroup]:
    """Resolve and plan drafts, for this machine or, under a launcher, for another one."""
    elsewhere = bool(composer.plugin("launcher"))
    each = counted(drafts, len(drafts), "resolved")
    resolved = {draft: draft.resolve(elsewhere=elsewhere) for draft in each}
    planner = plan_for_elsewhere if elsewhere else plan_here
    return plan_configs(resolved, planner, is_whole_sweep and not composer.plugin("sweeper"))


def replan(group: PointGroup, placement: Placement) -> PointGroup:
    """Return the group, planned again for this machine and this placement.

    Only the plans change. The params stay as they were, so that repeats remain comparable.
    """
    draft = group[0].draft
    plans = [plan_here(draft.job, config) for config in draft.resolve(placement).values()]
    return [replace(point, plan=plan) for point, plan in zip(group, plans, strict=True)]
