"""The chart of what the arms achieved in the compared metric."""

from collections.abc import Iterator, Sequence

from mltrace.comparison.compare import Comparison
from mltrace.report.layout import axis_label
from mltrace.report.plots.arms import PlottedArm, choose
from mltrace.report.plots.chart import BAR_HEIGHT, INK, Chart

_MAX_BARS = 30


def metric(comparison: Comparison, arms: Sequence[PlottedArm]) -> Iterator[Chart]:
    """Chart the compared metric. An arm that failed has its outcome in place of a bar."""
    key = comparison.metric or ""
    if comparison.measurement.is_derived or len(comparison.measurement.values) < 2:
        return
    chart = Chart("Result of each run", "A bar is the mean, and a dot is one run.")
    arms = choose(chart, arms, _MAX_BARS)
    winner = comparison.winner
    panel = chart.bar_panel([arm.label + " (winner)" * (arm.entry is winner) for arm in arms])
    for row, plotted in enumerate(arms):
        arm, color = plotted.entry.arm, plotted.color
        values = arm.values(key)
        if values:
            panel.barh(row, arm.metrics[key], BAR_HEIGHT, color=color, gid=f"bar-{plotted.number}")
            panel.plot(values, [row] * len(values), "o", color=INK, ms=3, mew=0)
        else:
            panel.text(0, row, "no value" if arm.good else arm.outcome, va="center", style="italic")
    panel.set(xlabel=f"{axis_label(key)} ({comparison.better} is better)")
    yield chart
