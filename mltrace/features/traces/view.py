"""Put into words why the arms differ: by their traces, or else by what else was measured."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mltrace.comparison.arms import Arm
from mltrace.comparison.compare import Comparison, Entry
from mltrace.comparison.view import SPEEDS, WITH_PAUSES, Explanation, Sections, View
from mltrace.features.traces import as_run, clues
from mltrace.features.traces.run_profile import RunProfile
from mltrace.features.traces.why import KERNELS, OPERATORS, REST, Cause, Why, explain
from mltrace.record import tag_names
from mltrace.record.run import Run
from mltrace.report.layout import cell
from mltrace.wording import listing

# A cause is shown if it has this share of the largest one.
_SHOWN_SHARE = 0.05
_MAX_SHOWN = 6
_MAX_OPERATORS = 3
# A sweep of many arms explains only the best and the worst. The JSON has them all.
_MAX_ARMS = 8
_MAX_CUT_SHARE = 0.5
_CUT = (
    "The traces cannot tell the main cause: without a GPU the profiler slows the operators, and "
    "too much of their time had to be cut to fit the untraced steps."
)


def main_causes(causes: Sequence[Cause]) -> list[Cause]:
    """Return the causes that are worth showing. The last may stand for all the others."""
    shown = [
        c for c in causes[:_MAX_SHOWN] if abs(c.delta_s) >= _SHOWN_SHARE * abs(causes[0].delta_s)
    ]
    rest_s = sum(cause.delta_s for cause in causes[len(shown) :])
    label = "smaller changes"
    return [*shown, Cause(label, rest_s, label, label)] if len(shown) < len(causes) else shown


def signed_ms(seconds: float) -> str:
    return f"{'-' if seconds < 0 else '+'}{cell(abs(1000 * seconds))} ms"


def _more_or_less(seconds: float) -> str:
    return f"{cell(abs(1000 * seconds))} ms {'more' if seconds > 0 else 'less'}"


def _by_group(causes: Sequence[Cause]) -> str:
    """Return words such as "kernels +11.3 ms, idle -4.6 ms"."""
    sums: dict[str, float] = {}
    for cause in causes:
        sums[cause.group] = sums.get(cause.group, 0.0) + cause.delta_s
    largest = max(map(abs, sums.values()))
    groups = sorted(sums, key=lambda group: -abs(sums[group]))
    return ", ".join(f"{g} {signed_ms(sums[g])}" for g in groups if abs(sums[g]) >= 0.01 * largest)


def _cause_line(cause: Cause) -> str:
    if cause.group not in (KERNELS, OPERATORS):
        return f"{cause.group} {signed_ms(cause.delta_s)}{cause.what.removeprefix(cause.group)}"
    operators = [
        f"{name} {signed_ms(seconds)}"
        for name, seconds in list(cause.operators.items())[:_MAX_OPERATORS]
        if abs(seconds) >= _SHOWN_SHARE * abs(cause.delta_s)
    ]
    detail = f": {', '.join(operators)}" if operators else ""
    modules = [f"{name} {signed_ms(cause.modules[name])}" for name in cause.main_modules]
    detail += f"; in {', '.join(modules)}" if modules else ""
    return f"{cause.label} {cause.group} {signed_ms(cause.delta_s)}{detail}"


def _json_of(causes: Sequence[Cause]) -> list[dict[str, object]]:
    return [
        {"what": cause.what, "delta_s": cause.delta_s, "group": cause.group}
        | {"operators": [{"what": name, "delta_s": s} for name, s in cause.operators.items()]}
        | {"modules": [{"what": name, "delta_s": s} for name, s in cause.modules.items()]}
        for cause in causes
    ]


def _may_be_from_cut(why: Why, label: str) -> bool:
    """Return whether a cause may come from how the operators were cut to fit the step."""
    cause = next((cause for cause in why.causes if cause.label == label), None)
    if cause is None or cause.group not in (OPERATORS, REST):
        return False
    return why.cut_s >= _MAX_CUT_SHARE * abs(cause.delta_s)


@dataclass(frozen=True)
class _Traced(Explanation):
    why: Why
    # Whether repeats show that the change is no noise.
    is_confirmed: bool
    # The headline may name either arm first, so the sentence says which one it is about.
    arm: str

    def main_cause(self, metric: str | None) -> list[str]:
        """Return a sentence on the largest cause in the direction of the metric's change."""
        unit, causes = "a step", self.why.causes
        if metric != "step_time_s" and self.why.per_sample is not None:
            unit, causes = self.why.sample, self.why.per_sample
        total_s = sum(cause.delta_s for cause in causes)
        cause = next((cause for cause in causes if cause.delta_s * total_s > 0), None)
        # A trace does not explain the pauses.
        if cause is None or metric not in WITH_PAUSES:
            return []
        if _may_be_from_cut(self.why, cause.label):
            return [_CUT]
        size = f"at {signed_ms(cause.delta_s)} {unit} in {self.arm}"
        if self.is_confirmed or (cause.group == KERNELS and self.why.has_other_kernels):
            return [f"The main cause, {size}, is {cause.what}."]
        return [f"If that is not noise, the likely cause, {size}, is {cause.what}."]

    def as_json(self) -> dict[str, object]:
        per_sample = self.why.per_sample
        key = "why_per_1000_tokens" if self.why.is_per_tokens else "why_per_sample"
        more = {key: _json_of(per_sample)} if per_sample else {}
        return {"why": _json_of(self.why.causes), **more}


@dataclass(frozen=True)
class _Untraced(Explanation):
    """What else is known to differ between two arms whose speeds differ."""

    clues: list[str]
    is_guess = True

    def as_json(self) -> dict[str, object]:
        return {"clues": self.clues}


def _whys(entries: Sequence[Entry]) -> dict[Arm, Why]:
    return {e.arm: x.why for e in entries for x in e.explanations if isinstance(x, _Traced)}


def explained(comparison: Comparison) -> list[tuple[Arm, Arm, Why]]:
    """Return each baseline and arm whose difference has causes, in the table's order."""
    whys = _whys(comparison.ranked)
    ranked = [arm for arm, why in whys.items() if why.causes]
    ends = ranked[: _MAX_ARMS // 2] + ranked[-_MAX_ARMS // 2 :]
    entries = comparison.entries
    return [(e.against, e.arm, whys[e.arm]) for e in entries if e.against and e.arm in ends]


def _traced_sections(comparison: Comparison) -> Iterator[tuple[str, list[str]]]:
    for baseline, arm, why in explained(comparison):
        for unit, causes in (("a step", why.causes), (why.sample, why.per_sample)):
            if causes:
                change = _more_or_less(sum(cause.delta_s for cause in causes))
                heading = f"{arm.name} takes {change} {unit} than {baseline.name}"
                lines = list(map(_cause_line, main_causes(causes)))
                if _may_be_from_cut(why, causes[0].label):
                    lines.append(
                        f"These parts are rough: {cell(1000 * why.cut_s)} ms were cut to fit"
                    )
                yield f"{heading}: {_by_group(causes)}", lines


def _untraced_lines(entries: Sequence[Entry]) -> Iterator[str]:
    without_cause = [arm.name for arm, why in _whys(entries).items() if not why.causes]
    if without_cause:
        yield f"No cause for {listing(without_cause)}: the step times differ too little to tell."
    untraced = [(e, x.clues) for e in entries for x in e.explanations if isinstance(x, _Untraced)]
    yield from [f"{e.arm.name}: {' '.join(found)}" for e, found in untraced if found][:_MAX_ARMS]
    arms = [arm for entry, _ in untraced for arm in (entry.arm, entry.against) if arm]
    # A trace needs the observer's steps.
    arms = [arm for arm in arms if arm.tags.get(tag_names.STEP_TIME_FROM) != "log"]
    if any(arm.tags.get(tag_names.PROFILER) != "timeline" for arm in arms):
        yield "To split the difference by operator, run both arms with profiler=timeline."
    elif arms:
        yield (
            "A breakdown of the step is missing. Either a run's artifacts are not here, or "
            "`mltrace show RUN` says why it has none."
        )


class _Causes(View):
    rank = 15
    charts = "mltrace.features.traces.charts"

    def explain(
        self, baseline: Arm, entry: Entry, metric: str, min_effect: float
    ) -> Explanation | None:
        if why := explain(baseline, entry.arm, min_effect):
            return _Traced(
                why, is_confirmed=entry.verdict in ("better", "worse"), arm=entry.arm.name
            )
        if metric in SPEEDS and entry.verdict != "same" and abs(entry.ratio - 1) >= min_effect:
            return _Untraced(clues.find(baseline, entry.arm))
        return None

    def sections(self, comparison: Comparison) -> Sections:
        """Return a list of causes for each traced arm, and one list for all the other arms."""
        others = list(_untraced_lines(comparison.entries))
        return dict(_traced_sections(comparison)) | {"Why": others}


class _TraceFiles(View):
    rank = 90
    metrics = ("timeline/span_s",)
    file_kind = as_run.KIND

    def run_of_file(self, path: Path, scratch: Path) -> Run:
        return as_run.run_of_trace(path, scratch)


VIEWS = [_Causes(), RunProfile(), _TraceFiles()]
