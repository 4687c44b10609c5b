"""Show a traced run's profile in full, and the main figures of several arms side by side."""

from collections.abc import Iterator, Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.compare import Comparison
from mltrace.comparison.view import Sections, SideBySide, Table, View
from mltrace.features.traces import summary, tables
from mltrace.features.traces.profile import Profile, is_traced
from mltrace.record.run import NAMES, Run
from mltrace.report.layout import cell

# The metric of each row, and its factor.
_FIGURES = {
    "forward ms": ("step/forward_s", 1000),
    "backward ms": ("step/backward_s", 1000),
    "optimizer ms": ("step/optimizer_s", 1000),
    "TFLOP/s": ("tflops_per_s", 1),
    "MFU %": ("mfu_pct", 1),
}


def of_only_arm(arms: Sequence[Arm]) -> Profile | None:
    return Profile.of_run(arms[0].representative) if len(arms) == 1 else None


def _where_trace_is(run: Run, profile: Profile) -> list[str]:
    stored = run.artifact(NAMES.step_profile)
    if not (stored and profile.trace):
        return []
    path = stored.parent / profile.trace
    where = path if path.exists() else f"the artifact {NAMES.traces / profile.trace}"
    return [f"The trace, which https://ui.perfetto.dev opens, is {where}"]


class RunProfile(View):
    rank = 16

    def tables(self, arms: Sequence[Arm]) -> list[Table]:
        profile = of_only_arm(arms)
        return tables.of_profile(profile) if profile else []

    def sections(self, comparison: Comparison) -> Sections:
        profile = of_only_arm(comparison.arms)
        if profile is None:
            return {}
        where = _where_trace_is(comparison.arms[0].representative, profile)
        return {summary.HEADING: summary.sentences(profile) + where}

    def details(self, run: Run) -> str:
        profile = Profile.of_run(run)
        return summary.without_findings(profile, _where_trace_is(run, profile)) if profile else ""

    def side_by_side(self, arms: Sequence[Arm]) -> Iterator[SideBySide]:
        rows = {
            label: [cell(factor * arm.metrics[key] if key in arm.metrics else None) for arm in arms]
            for label, (key, factor) in _FIGURES.items()
            if any(key in arm.metrics for arm in arms)
        }
        if rows and len(arms) > 1:
            has_figures = [any(key in arm.metrics for key, _ in _FIGURES.values()) for arm in arms]
            yield SideBySide("A step's phases and FLOPs", rows, has_figures, [])

    def has_charts(self, run: Run) -> bool:
        return is_traced(run)
