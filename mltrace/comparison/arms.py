"""Group runs into arms, and find what differs between arms.

An arm is one alternative in a comparison: all the repeats of one config, run with the same code
on the same kind of machine.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from mltrace import feature_table
from mltrace.comparison import code_changes
from mltrace.record import tag_names
from mltrace.record.model import Outcome
from mltrace.record.params import essential_params
from mltrace.record.run import Run
from mltrace.wording import listing

# What a result depends on besides the config: each tag, with the label that reports show for it.
# Runs that differ in one of these are never averaged.
_ENVIRONMENT_LABELS = {
    tag_names.COMMIT: "commit",
    tag_names.DIFF_SHA256: "uncommitted changes",
    tag_names.SCRIPT_SHA256: "script hash",
    tag_names.PACKAGES_SHA256: "packages",
    tag_names.GPU: "GPU",
    tag_names.DRIVER: "driver",
    tag_names.POWER_LIMIT_W: "power limit",
}
CODE_LABELS = [_ENVIRONMENT_LABELS[tag] for tag in code_changes.TAGS]
_MAX_KEYS_IN_NAME = 3


@dataclass(eq=False)
class Arm:
    """The repeats of one config. Only `group` and `leave_out` change an arm."""

    name: str
    runs: list[Run]
    config: Mapping[str, str]
    # The code, the packages and the hardware, by label.
    environment: Mapping[str, str]
    # The index of the selection, such as a sweep on the command line, that the runs came from.
    selection: int
    # If the code changed during its sweep: the version that it ran, and what happened.
    code_version: int | None = None
    code_change: str = ""
    # A run that is ok, but so slow that the figures are those of the other repeats.
    outlier: Run | None = None

    def leave_out(self, outlier: Run) -> None:
        self.outlier = outlier
        vars(self).pop("metrics", None)

    @cached_property
    def good(self) -> list[Run]:
        """Return the runs whose outcome is ok."""
        return [run for run in self.runs if run.outcome == Outcome.OK]

    @property
    def usual(self) -> list[Run]:
        """Return the runs that its figures are of: those that are ok, without an outlier."""
        return [run for run in self.good if run is not self.outlier]

    @property
    def outcome(self) -> str:
        """Return the first outcome that is not ok, or "ok" if there is none."""
        return next((r.outcome for r in self.runs if r.outcome != Outcome.OK), str(Outcome.OK))

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Return each metric's mean over the runs that are ok, or over all runs if none is.

        A metric that only some of the runs that are ok have is left out. Runs do not lack it at
        random: those that are too short to time are the fastest.
        """
        values, count = defaultdict(list), len(self.usual)
        for run in self.usual or self.runs:
            for key, value in run.metrics.items():
                values[key].append(value)
        return {key: fmean(values[key]) for key in values if len(values[key]) >= count}

    @property
    def representative(self) -> Run:
        """Return the run that stands for the arm: the first that is ok, or else the first."""
        return (self.usual or self.runs)[0]

    @property
    def tags(self) -> Mapping[str, str]:
        return self.representative.tags

    @property
    def profiler(self) -> str | None:
        """Return the name of the profiler that distorted the arm's timings, if there was one."""
        return self.tags.get(tag_names.TIMED_UNDER)

    def values(self, metric: str) -> list[float]:
        """Return the metric's value in each run that is ok.

        The list is empty if any run lacks it, or has a value of 0 or less, which gives no ratio.
        """
        values = [run.metrics.get(metric, 0) for run in self.usual]
        return values if all(value > 0 for value in values) else []

    def runs_with(self, metric: str) -> int:
        """Return how many of the runs that are ok have the metric."""
        return sum(metric in run.metrics for run in self.good)

    def is_partial(self, metric: str) -> bool:
        """Return whether some of the runs that are ok have the metric, and others lack it."""
        return 0 < self.runs_with(metric) < len(self.good)


def without_replaced(runs: Sequence[Run]) -> list[Run]:
    """Return the runs, without the failed ones that a resumed sweep has replaced."""
    replaced = {old for run in runs for old in run.tags.get(tag_names.REPLACES, "").split(",")}
    return [run for run in runs if run.id not in replaced]


def counted(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that were neither replaced, excluded nor deleted."""
    return [run for run in without_replaced(runs) if not run.why_left_out]


def left_out_remarks(selections: Sequence[Sequence[Run]]) -> list[str]:
    """Return a sentence for each reason why `group` leaves some of the runs out."""
    by_reason = defaultdict(list)
    for runs in selections:
        for run in without_replaced(runs):
            if run.why_left_out:
                by_reason[run.why_left_out].append(f"{run.id} ({run.name})")
    if by_reason and not any(map(counted, selections)):
        return [f"Every run was {' or '.join(by_reason)}, and counts in no other comparison."]
    return [
        f"Left out, as {'it was' if len(names) == 1 else 'they were'} {reason}: {listing(names)}."
        for reason, names in by_reason.items()
    ]


def code_change_remarks(arms: Iterable[Arm]) -> list[str]:
    """Return a sentence for each sweep whose code changed, and then one on what that means."""
    changes = list(dict.fromkeys(arm.code_change for arm in arms if arm.code_change))
    meaning = "Runs of different code are not averaged, and a difference may come from the change."
    return [*changes, meaning] if changes else []


def explained_labels(arms: Sequence[Arm]) -> list[str]:
    """Return the labels of the environment whose differences are intended, or told elsewhere."""
    is_one_changed_sweep = arms[0].code_change and len({arm.code_change for arm in arms}) == 1
    is_chosen = all(code_changes.is_chosen(arm.representative) for arm in arms)
    is_explained = is_one_changed_sweep or is_chosen
    return CODE_LABELS if is_explained else []


def shorten_hash(text: str) -> str:
    """Return the first eight digits of a hash. Any other text is returned whole."""
    return text[:8] if re.fullmatch(r"[0-9a-f]{40,}", text) else text


def labelled_tags(tags: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, str]:
    """Return the values of the tags that have a label, by that label."""
    return {label: tags[tag] for tag, label in labels.items() if tag in tags}


def in_common(maps: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return the items that are the same in all the mappings."""
    differing = differing_keys(maps)
    return {key: value for key, value in maps[0].items() if key not in differing}


def differing_keys(maps: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the keys, sorted, that do not have the same value in all the mappings."""
    keys = {key for mapping in maps for key in mapping}
    return sorted(key for key in keys if len({mapping.get(key) for mapping in maps}) > 1)


def _config_of(run: Run) -> dict[str, str]:
    config: dict[str, str] = {}
    for view in feature_table.parts("views"):
        config |= view.implied_config(run.params)
    return config | essential_params(run.params)


def _distinct_suffixes(arms: Sequence[Arm]) -> list[str]:
    """Return a different suffix for each of several arms that have the same name.

    The suffixes show what differs in the configs. If that does not tell all the arms apart, they
    show the environments, then the sweeps, and as a last resort the id of a run. The versions of
    the code in one sweep are numbered, which is easier to read than their hashes.
    """
    if explained_labels(arms) and len({arm.code_version for arm in arms}) == len(arms):
        return [f"(code {arm.code_version})" if arm.code_version else "(no code)" for arm in arms]
    sweeps = [{"sweep": arm.runs[0].sweep or arm.runs[0].id} for arm in arms]
    environments = [arm.environment for arm in arms]
    # If the commits tell the arms apart, the hashes of their scripts add nothing.
    plain = [{k: v for k, v in each.items() if k != "script hash"} for each in environments]
    for maps in ([arm.config for arm in arms], plain, environments, sweeps):
        keys = differing_keys(maps)[:_MAX_KEYS_IN_NAME]
        suffixes = [" ".join(f"{k}={shorten_hash(m.get(k, '-'))}" for k in keys) for m in maps]
        if len(set(suffixes)) == len(arms):
            return suffixes
    return [arm.runs[0].id for arm in arms]


def _code_histories(runs: Sequence[Run]) -> dict[str | None, code_changes.CodeHistory]:
    """Return the history of each sweep's code, by the sweep's id."""
    by_sweep = defaultdict(list)
    for run in runs:
        by_sweep[run.sweep].append(run)
    return {sweep: code_changes.history(points) for sweep, points in by_sweep.items() if sweep}


def _in_first_order(arms: list[Arm], selections: Sequence[Sequence[Run]]) -> list[Arm]:
    """Give each arm its place even if its first run is left out, so that the baseline stays."""
    places: dict[object, int] = {}
    for index, runs in enumerate(selections):
        for run in runs:
            places.setdefault((index, run.name, frozenset(_config_of(run).items())), len(places))
    return sorted(
        arms, key=lambda arm: places[arm.selection, arm.runs[0].name, frozenset(arm.config.items())]
    )


def group(selections: Sequence[Sequence[Run]]) -> list[Arm]:
    """Group the runs into arms, in the order in which they first appear.

    Runs of different selections are never in the same arm. Excluded and deleted runs are left
    out, unless no other run is left, as in such a run's own report.
    """
    kept = [counted(runs) for runs in selections]
    if not any(kept):
        kept = [without_replaced(runs) for runs in selections]
    arms: dict[object, Arm] = {}
    arms_by_name = defaultdict(list)
    for index, runs in enumerate(kept):
        histories = _code_histories(runs)
        for run in runs:
            history = histories.get(run.sweep) or code_changes.CodeHistory()
            version = history.versions.get(run.id)
            config = _config_of(run)
            environment = labelled_tags(run.tags, _ENVIRONMENT_LABELS)
            masked = run.tags.get(tag_names.MASKED_VALUES)
            facts = (frozenset(config.items()), masked, *environment.items())
            # A sweep whose code never changed ran the first version.
            key = (index, run.kind, run.name, version or 1, facts)
            if key not in arms:
                arms[key] = Arm(run.name, [], config, environment, index, version, history.text)
                arms_by_name[run.name].append(arms[key])
            arms[key].runs.append(run)
    for same_name in arms_by_name.values():
        if len(same_name) > 1:
            for arm, suffix in zip(same_name, _distinct_suffixes(same_name), strict=True):
                arm.name += f" {suffix}"
    return _in_first_order(list(arms.values()), selections)


def families(arms: Iterable[Arm], *keys: str) -> list[list[Arm]]:
    """Return each set of two or more arms that differ only in the given config keys."""
    by_other_keys = defaultdict(list)
    for arm in arms:
        others = frozenset((key, value) for key, value in arm.config.items() if key not in keys)
        same = (others, arm.tags.get(tag_names.MASKED_VALUES), *arm.environment.items())
        by_other_keys[same, arm.code_version or 1].append(arm)
    return [family for family in by_other_keys.values() if len(family) > 1]
