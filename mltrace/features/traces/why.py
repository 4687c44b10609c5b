"""Explain the difference between two traced arms' step times, in parts that add up to it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from mltrace.comparison.arms import Arm
from mltrace.comparison.verdict import difference
from mltrace.features.traces import anomaly, classes, modules
from mltrace.features.traces.findings import LAUNCH_S, commonest_sync
from mltrace.features.traces.profile import NO_OPERATOR, PYTHON, Phase, Profile

KERNELS, OPERATORS = "kernels", "operators"
COMMUNICATION, COPIES, DATA_WAIT = "communication", "copies", "data wait"
IDLE, REST, ANOMALY = "idle", "the rest", "anomaly mode"
_REST_TEXT = f"{REST}, which is time outside the operators, such as Python code and waiting"
# Operators are not comparable if this share of an arm's work is compiled or in CUDA graphs.
_MAX_OPAQUE_SHARE = 0.2
_OPAQUE_OPERATORS = ("Compiled", "triton_", "Torch-Compiled")
# Two runs of the same work can differ by this share, so without repeats a smaller one is no cause.
_NOISE = 0.1
_NAMED_OPERATORS = 3
# An operator is named if it has this share of the change of its class.
_NAMED_SHARE = 0.1
_NAMED_MODULES = 2
_NAMED_MODULE_SHARE = 0.2
# Anomaly mode slows every call of the host, but that hardly shows in the long calls of these.
_LONG_CALLS = (classes.MATMUL, "convolution", "attention", classes.COMMUNICATION, classes.OPTIMIZER)
_NEGLIGIBLE_S = 1e-12
_FITTED_METRICS = {"step/compute_s", "step/operators_s"}

# A part of a step: its group, and within the kernels or operators also its class and operator.
_Key = tuple[str, str, str]


@dataclass(frozen=True)
class Cause:
    what: str
    delta_s: float
    group: str
    # A short name: the class of work, or else the group.
    label: str
    # The change of each operator in a class of work, largest first. They add up to delta_s.
    operators: dict[str, float] = field(default_factory=dict)
    # The change of each module's time in it, largest first. Repeated layers are summed.
    modules: dict[str, float] = field(default_factory=dict)

    @property
    def main_modules(self) -> list[str]:
        changes = self.modules.items()
        names = [name for name, s in changes if _makes_up(s, _NAMED_MODULE_SHARE, self.delta_s)]
        return names[:_NAMED_MODULES]


@dataclass(frozen=True)
class Why:
    # The difference in step_time_s.
    delta_s: float
    # The largest first. There are none if the difference may be noise.
    causes: list[Cause]
    # The same for one sample, if the arms have different batch sizes.
    per_sample: list[Cause] | None = None
    # If the arms' samples have different lengths, a thousand tokens stand for a sample.
    is_per_tokens: bool = False
    # Without a GPU: how much of the two arms' operators was cut to fit their untraced steps.
    cut_s: float = 0.0
    # Whether the arms run other kernels, whose times hardly vary from run to run.
    has_other_kernels: bool = False

    @property
    def sample(self) -> str:
        return "per 1,000 tokens" if self.is_per_tokens else "a sample"


class Breakdown:
    """The mean step of an arm, from the profiles of its repeats."""

    def __init__(self, arm: Arm, profiles: Sequence[Profile]) -> None:
        self.profile = profiles[0]
        self.step_s = arm.metrics["step_time_s"]
        self.syncs = fmean(profile.syncs for profile in profiles)
        self.launches = fmean(profile.launches for profile in profiles)
        self.seconds: dict[_Key, float] = defaultdict(float)
        self.calls: dict[_Key, float] = defaultdict(float)
        # The seconds of each class of work in each module.
        self.modules: dict[tuple[str, str], float] = defaultdict(float)
        self.cut_s = fmean(profile.cut_s for profile in profiles)
        self.has_anomaly_mode = anomaly.FINDING in arm.representative.tags
        for profile in profiles:
            self._add(profile, 1 / len(profiles))
        # This comes last, so that the parts add up even if some repeats have no profile.
        rest = IDLE if self.profile.on_gpu else REST
        self.seconds[rest, "", ""] = self.step_s - sum(self.seconds.values())

    def _add(self, profile: Profile, weight: float) -> None:
        # Kernels on several streams overlap, so their durations add up to more than compute_s.
        rows = profile.compute_rows
        scale = profile.compute_s / (sum(row.seconds for row in rows) or 1)
        for row in rows:
            key = (KERNELS if profile.on_gpu else OPERATORS, row.work_class, row.operator)
            self.seconds[key] += weight * scale * row.seconds
            self.calls[key] += weight * row.calls
        self.seconds[COMMUNICATION, "", ""] += weight * profile.communication_s
        self.seconds[COPIES, "", ""] += weight * profile.copy_s
        self.seconds[DATA_WAIT, "", ""] += weight * profile.idle_for_data_s
        names = modules.names(profile, are_summed=True)
        for place in profile.fitted_places:
            if place.module:
                name = f"{names[place.module]} ({profile.modules[place.module]})"
                label = name if names[place.module] else profile.modules[place.module]
                work_class = REST if place.work_class == PYTHON else place.work_class
                self.modules[work_class, label] += weight * place.seconds

    @classmethod
    def of(cls, arm: Arm) -> "Breakdown | None":
        """Return the arm's breakdown, or None if none of its runs that are ok has a profile."""
        fitted = (run for run in arm.usual if run.metrics.keys() & _FITTED_METRICS)
        profiles = list(filter(None, map(Profile.of_run, fitted)))
        return cls(arm, profiles) if profiles and "step_time_s" in arm.metrics else None

    def by_label(self) -> dict[str, float]:
        """Return the seconds of each class of work, and of each other group."""
        parts: dict[str, float] = defaultdict(float)
        for (group, work_class, _), seconds in self.seconds.items():
            parts[work_class or group] += seconds
        return parts

    @property
    def has_operators(self) -> bool:
        opaque_s = sum(
            seconds
            for (group, _, operator), seconds in self.seconds.items()
            if group == KERNELS and (not operator or operator.startswith(_OPAQUE_OPERATORS))
        )
        return opaque_s <= _MAX_OPAQUE_SHARE * self.profile.compute_s

    @property
    def has_modules(self) -> bool:
        compiled_s = sum(place.seconds for place in self.profile.fitted_places if place.is_compiled)
        return bool(self.modules) and compiled_s <= _MAX_OPAQUE_SHARE * self.profile.compute_s


def _makes_up(part: float, share: float, whole: float) -> bool:
    """Return whether a change has the sign of the whole change, and at least this share of it."""
    return part * whole >= share * whole**2


def _idle_text(before: Breakdown, after: Breakdown, delta_s: float) -> str:
    """Name idle time, with the change on the host that can account for it, if there is one."""
    if _makes_up(before.profile.busy_s - after.profile.busy_s, 0.5, delta_s):
        # Longer kernels have filled the idle time, or shorter ones have left it.
        return IDLE
    worse, better = (after, before) if delta_s > 0 else (before, after)
    more_syncs, more_launches = worse.syncs - better.syncs, worse.launches - better.launches
    # A wait can cost at most the lead that the host had, which is less than the GPU's work.
    if more_syncs >= 0.5 and abs(delta_s) <= worse.profile.busy_s + LAUNCH_S * more_syncs:
        counts = f"{round(after.syncs, 1):,g} syncs a step, against {round(before.syncs, 1):,g}"
        return f"{IDLE}, as the host waits for the GPU: {counts}{commonest_sync(worse.profile)}"
    if more_launches >= 0.05 * better.launches and abs(delta_s) <= LAUNCH_S * more_launches:
        added: dict[str, float] = defaultdict(float)
        for sign, breakdown in ((1, worse), (-1, better)):
            for (_, work_class, _), calls in breakdown.calls.items():
                added[work_class] += sign * calls
        counts = f"{after.launches:,.0f} launches a step, against {before.launches:,.0f}"
        most = max(added, key=lambda work_class: added[work_class])
        is_most = added[most] >= more_launches / 2 and after.has_operators and before.has_operators
        where = f", mostly for {most} kernels" if is_most else ""
        return f"{IDLE}, as the host launches kernels: {counts}{where}"
    return IDLE


def _largest_first(deltas: Mapping[str, float]) -> dict[str, float]:
    changed = [item for item in deltas.items() if abs(item[1]) > _NEGLIGIBLE_S]
    return dict(sorted(changed, key=lambda item: -abs(item[1])))


def _work_cause(
    group: str, work_class: str, deltas: Mapping[str, float], by_operator: bool
) -> Cause:
    """Return the change of one class of work, with the operators that make most of it."""
    delta_s = sum(deltas.values())
    named = {operator or NO_OPERATOR: seconds for operator, seconds in deltas.items()}
    operators = _largest_first(named) if by_operator else {}
    main = [name for name, s in operators.items() if _makes_up(s, _NAMED_SHARE, delta_s)]
    names = f" ({', '.join(main[:_NAMED_OPERATORS])})" if main else ""
    return Cause(f"{work_class} {group}{names}", delta_s, group, work_class, operators)


def _with_modules(cause: Cause, deltas: Mapping[str, float]) -> Cause:
    cause = replace(cause, modules=_largest_first(deltas))
    names = " and ".join(cause.main_modules)
    return replace(cause, what=f"{cause.what}, most of all in {names}") if names else cause


def _with_anomaly_mode(causes: list[Cause], before: Breakdown, after: Breakdown) -> list[Cause]:
    """Give anomaly mode the change in the host's short calls, if only one arm has it on."""
    of_host = [
        c for c in causes if c.group in (IDLE, REST, OPERATORS) and c.label not in _LONG_CALLS
    ]
    delta_s = sum(cause.delta_s for cause in of_host)
    if delta_s * (after.has_anomaly_mode - before.has_anomaly_mode) <= 0:
        return causes
    what = f"{ANOMALY}, which slows the host's call of every operator"
    # It adds calls only to the backward pass.
    old, new = (
        round(sum(place.calls for place in each.profile.places if place.phase is Phase.FORWARD))
        for each in (before, after)
    )
    if old != new:
        what = f"{ANOMALY}, together with {new:,} calls in the forward pass against {old:,}"
    return [Cause(what, delta_s, ANOMALY, ANOMALY), *(c for c in causes if c not in of_host)]


def _causes(
    before: Breakdown, after: Breakdown, samples: tuple[float, float] = (1, 1)
) -> list[Cause]:
    """Return the change of each part. Each arm's times are first divided by its `samples`."""
    deltas: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    of_modules: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    by_module = before.has_modules and after.has_modules
    for breakdown, factor in ((before, -1 / samples[0]), (after, 1 / samples[1])):
        for (group, work_class, operator), seconds in breakdown.seconds.items():
            deltas[group, work_class][operator] += factor * seconds
        for (label, module), seconds in breakdown.modules.items() if by_module else ():
            of_modules[label][module] += factor * seconds
    by_operator = before.has_operators and after.has_operators
    causes = []
    for (group, work_class), parts in deltas.items():
        if work_class:
            causes.append(_work_cause(group, work_class, parts, by_operator))
        else:
            is_explained = group == IDLE and samples == (1, 1)
            what = _idle_text(before, after, parts[""]) if is_explained else group
            causes.append(Cause(_REST_TEXT if group == REST else what, parts[""], group, group))
    causes = [_with_modules(cause, of_modules[cause.label]) for cause in causes]
    causes = _with_anomaly_mode(causes, before, after)
    changed = [cause for cause in causes if abs(cause.delta_s) > _NEGLIGIBLE_S]
    return sorted(changed, key=lambda cause: -abs(cause.delta_s))


def _does_other_work(before: Breakdown, after: Breakdown, min_effect: float) -> bool:
    """Return whether the arms differ in something that noise does not change."""
    calls = [{key: round(n) for key, n in each.calls.items() if n >= 1} for each in (before, after)]
    wait_s = abs(after.seconds[DATA_WAIT, "", ""] - before.seconds[DATA_WAIT, "", ""])
    counts_differ = calls[0] != calls[1] or round(before.syncs) != round(after.syncs)
    return counts_differ or wait_s >= min_effect * before.step_s


def _is_real(
    before: Sequence[float], after: Sequence[float], does_other_work: bool, min_effect: float
) -> bool:
    """Return whether two arms' times differ by more than noise, and by enough to matter."""
    change = difference(before, after, "lower", min_effect)
    if change.verdict in ("better", "worse", "same"):
        return change.verdict != "same"
    if does_other_work:
        return abs(change.ratio - 1) >= min_effect
    return change.verdict is None and abs(change.ratio - 1) >= max(_NOISE, min_effect)


def explain(baseline: Arm, arm: Arm, min_effect: float) -> Why | None:
    """Return why the arm's step differs, or None unless both arms have comparable traces."""
    before = Breakdown.of(baseline)
    after = before and Breakdown.of(arm)
    if not (before and after) or before.profile.on_gpu != after.profile.on_gpu:
        return None
    # The step of a trace file includes the profiler's own time, and that of a run does not.
    if before.profile.is_fitted != after.profile.is_fitted:
        return None
    old_kernels, new_kernels = ({row.kernel for row in b.profile.rows} for b in (before, after))
    why = Why(
        delta_s=after.step_s - before.step_s,
        causes=[],
        cut_s=before.cut_s + after.cut_s,
        has_other_kernels=old_kernels != new_kernels,
    )
    old, new = (each.values("step_time_s") for each in (baseline, arm))
    first, second = (each.metrics.get("samples_per_step", 0) for each in (baseline, arm))
    tokens = [each.metrics.get("tokens_per_step", 0) / 1000 for each in (baseline, arm)]
    has_same_samples = first and math.isclose(tokens[0] * second, tokens[1] * first, rel_tol=0.05)
    if all(tokens) and not has_same_samples:
        why, (first, second) = replace(why, is_per_tokens=True), tokens
    if first and second and abs(second / first - 1) > 0.01:
        is_real = _is_real([s / first for s in old], [s / second for s in new], True, min_effect)
        per_sample = _causes(before, after, (first, second)) if is_real else []
        return replace(why, causes=_causes(before, after), per_sample=per_sample)
    does_other_work = why.has_other_kernels or _does_other_work(before, after, min_effect)
    is_real = _is_real(old, new, does_other_work, min_effect)
    return replace(why, causes=_causes(before, after)) if is_real else why
