"""Charts of traced arms: what a step consists of, and a waterfall of each difference."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mltrace.comparison.compare import Comparison
from mltrace.features.traces import modules, run_profile, view
from mltrace.features.traces.why import IDLE, REST, Breakdown
from mltrace.record.colors import GREY, arm_color
from mltrace.report.layout import cell
from mltrace.report.plots.arms import PlottedArm, choose
from mltrace.report.plots.chart import BAR_HEIGHT, INK, Chart

_MAX_BARS = 20
_MAX_PARTS = 8
_MAX_MODULES = 30
_SHOWN_MODULE_SHARE = 0.01
_SMALLER = "smaller parts"
_SLOWER, _FASTER = "#e0474c", "#2ca04a"


def parts(_: Comparison, arms: Sequence[PlottedArm]) -> Iterator[Chart]:
    """Chart a stacked bar for each arm. Time in which the job computes nothing comes last."""
    breakdowns = {arm: Breakdown.of(arm.entry.arm) for arm in arms}
    seconds = {arm: breakdown.by_label() for arm, breakdown in breakdowns.items() if breakdown}
    if not seconds:
        return
    chart = Chart("What a step consists of")
    arms = choose(chart, list(seconds), _MAX_BARS)
    shares: Counter[str] = Counter()
    for arm in arms:
        step_s = sum(seconds[arm].values())
        shares |= Counter({label: round(200 * s / step_s) for label, s in seconds[arm].items()})
    unused = [label for label in (IDLE, REST) if shares.pop(label, 0)]
    colors = {label: arm_color(n) for n, (label, _) in enumerate(shares.most_common(_MAX_PARTS))}
    if len(shares) > _MAX_PARTS:
        colors[_SMALLER] = arm_color(_MAX_PARTS)
    chart.legend = colors | dict.fromkeys(unused, GREY)
    panel = chart.bar_panel([arm.label for arm in arms])
    for row, arm in enumerate(arms):
        smaller_s = sum(s for label, s in seconds[arm].items() if label not in chart.legend)
        left_ms = 0.0
        for label, color in chart.legend.items():
            width_ms = 1000 * max(smaller_s if label == _SMALLER else seconds[arm].get(label, 0), 0)
            panel.barh(row, width_ms, BAR_HEIGHT, left_ms, color=color)
            left_ms += width_ms
    panel.set(xlabel="ms a step")
    yield chart


def waterfalls(comparison: Comparison, arms: Sequence[PlottedArm]) -> Iterator[Chart]:
    """Chart how the causes lead from the baseline's step time to each arm's."""
    chart = Chart(
        "From the baseline's step to the arm's", "Each bar begins where the last one ends."
    )
    labels = {each.entry.arm: each.label for each in arms}
    pairs = view.explained(comparison)
    for baseline, arm, why in pairs:
        causes = view.main_causes(why.causes)
        first_ms, last_ms = (1000 * a.metrics["step_time_s"] for a in (baseline, arm))
        rows = [f"{labels[baseline]}: {cell(first_ms)} ms"]
        rows += [f"{cause.label}: {view.signed_ms(cause.delta_s)}" for cause in causes]
        panel = chart.bar_panel([*rows, f"{labels[arm]}: {cell(last_ms)} ms"], labels[arm])
        panel.barh([0, len(rows)], [first_ms, last_ms], BAR_HEIGHT, color=INK, alpha=0.45)
        left_ms = first_ms
        for row, cause in enumerate(causes, 1):
            color = _SLOWER if cause.delta_s > 0 else _FASTER
            panel.barh(row, 1000 * cause.delta_s, BAR_HEIGHT, left_ms, color=color, ec=color)
            left_ms += 1000 * cause.delta_s
        panel.set(xlabel="ms a step")
    if pairs:
        yield chart


def module_tree(comparison: Comparison, _: Sequence[PlottedArm]) -> Iterator[Chart]:
    """Chart one arm's modules, each with a bar under that of the module which holds it."""
    profile = run_profile.of_only_arm(comparison.arms)
    tree = list(modules.tree(profile)) if profile else []
    longest = sorted((time.seconds for _, time in tree), reverse=True)[:_MAX_MODULES]
    if not any(longest):
        return
    least_s = max(longest[-1], _SHOWN_MODULE_SHARE * longest[0])
    shown = [(start_s, time) for start_s, time in tree if time.seconds >= least_s][:_MAX_MODULES]
    chart = Chart("The modules by time", "A bar spans the bars of the modules within it.")
    chart.legend = {"forward": arm_color(0), "backward": arm_color(1)}
    panel = chart.bar_panel([f"{time.label}: {cell(1000 * time.seconds)} ms" for _, time in shown])
    for row, (start_s, time) in enumerate(shown):
        widths_ms = [1000 * time.forward_s, 1000 * time.backward_s]
        lefts_ms = [1000 * start_s, 1000 * start_s + widths_ms[0]]
        panel.barh(row, widths_ms, BAR_HEIGHT, lefts_ms, color=list(chart.legend.values()))
    panel.set(xlabel="ms a step")
    panel.set_xlim(left=0)
    yield chart


CHARTS = [parts, module_tree, waterfalls]
