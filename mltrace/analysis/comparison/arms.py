"""Group runs into arms, and say what tells the arms apart."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from mltrace.record import tag_names
from mltrace.record.model import CPU_MODEL_SHAPE, Outcome
from mltrace.record.run import Run

# These keys do not change what a job does.
_INCIDENTAL = re.compile(
    r"name|repeats|allow|dry_run|resume|overrides|replicas?|first_gpu|nodes\.(rank|master|port)"
    r"|(tracking|tags|compare|ports|secrets)\..*"
)
# What else a result depends on, by its tag. Runs that differ in one are never averaged.
SETTING = {
    tag_names.COMMIT: "commit",
    tag_names.DIFF_SHA256: "uncommitted changes",
    tag_names.SCRIPT_SHA256: "script hash",
    tag_names.PACKAGES_SHA256: "packages",
    tag_names.GPU: "GPU",
    tag_names.DRIVER: "driver",
    tag_names.POWER_LIMIT_W: "power limit",
}
_MAX_IN_NAME = 3


def essential(params: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in params.items() if not _INCIDENTAL.fullmatch(key)}


def _config_of(run: Run) -> dict[str, str]:
    config = essential(run.params)
    if config.get("script") == "null" and config.get("nproc") != "null":
        return {f"args.{name}": str(size) for name, size in CPU_MODEL_SHAPE.items()} | config
    return config


def current(runs: Sequence[Run]) -> list[Run]:
    """Without those that a resumed sweep has run again."""
    replaced = {old for run in runs for old in run.tags.get(tag_names.REPLACES, "").split(",")}
    return [run for run in runs if run.id not in replaced]


def short(text: str) -> str:
    return text[:8] if re.fullmatch(r"[0-9a-f]{40,}", text) else text


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    runs: Sequence[Run]
    config: Mapping[str, str]
    setting: Mapping[str, str]
    # Which of the named sweeps it is from.
    selection: int

    @cached_property
    def good(self) -> list[Run]:
        return [run for run in self.runs if run.outcome == Outcome.OK]

    @property
    def outcome(self) -> str:
        """ok only if all its runs are."""
        return next((r.outcome for r in self.runs if r.outcome != Outcome.OK), str(Outcome.OK))

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Means over the runs that are ok; if none is, over all."""
        values: dict[str, list[float]] = {}
        for run in self.good or self.runs:
            for key, value in run.metrics.items():
                values.setdefault(key, []).append(value)
        return {key: fmean(found) for key, found in values.items()}

    @property
    def tags(self) -> Mapping[str, str]:
        return (self.good or self.runs)[0].tags

    def values(self, metric: str) -> list[float]:
        """Of the runs that are ok. None if any is 0 or less, of which no ratio can be taken."""
        found = [run.metrics[metric] for run in self.good if metric in run.metrics]
        return found if all(value > 0 for value in found) else []


def in_common(maps: Sequence[Mapping[str, str]]) -> dict[str, str]:
    first, *others = maps
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}


def differing(maps: Sequence[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for one in maps for key in one)
    return sorted(key for key in keys if len({one.get(key) for one in maps}) > 1)


def _told_apart(namesakes: Sequence[Arm]) -> Iterable[Arm]:
    sweeps = [{"sweep": arm.runs[0].sweep or arm.runs[0].id} for arm in namesakes]
    for facts in ([a.config for a in namesakes], [a.setting for a in namesakes], sweeps):
        keys = differing(facts)[:_MAX_IN_NAME]
        labels = [" ".join(f"{key}={short(one.get(key, '-'))}" for key in keys) for one in facts]
        if len(set(labels)) == len(labels):
            break
    else:
        labels = [arm.runs[0].id for arm in namesakes]
    return (
        replace(a, name=f"{a.name} {label}") for a, label in zip(namesakes, labels, strict=True)
    )


def group(selections: Sequence[Sequence[Run]]) -> list[Arm]:
    """In order of appearance. Runs of different selections are never one arm."""
    found: dict[object, tuple[list[Run], dict[str, str], dict[str, str], int]] = {}
    for number, runs in enumerate(selections):
        for run in current(runs):
            config = _config_of(run)
            setting = {label: run.tags[tag] for tag, label in SETTING.items() if tag in run.tags}
            key = (number, run.kind, run.name, frozenset(config.items()), tuple(setting.items()))
            found.setdefault(key, ([], config, setting, number))[0].append(run)
    arms = [Arm(parts[0][0].name, *parts) for parts in found.values()]
    renamed = {
        name: iter(_told_apart([arm for arm in arms if arm.name == name]))
        for name, count in Counter(arm.name for arm in arms).items()
        if count > 1
    }
    return [next(renamed[arm.name]) if arm.name in renamed else arm for arm in arms]


def families(arms: Iterable[Arm], *keys: str) -> list[list[Arm]]:
    """The sets of arms that differ in nothing but those config keys."""
    found: dict[object, list[Arm]] = {}
    for arm in arms:
        rest = frozenset(item for item in arm.config.items() if item[0] not in keys)
        found.setdefault((rest, tuple(arm.setting.items())), []).append(arm)
    return [family for family in found.values() if len(family) > 1]
