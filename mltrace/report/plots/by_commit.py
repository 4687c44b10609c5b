"""The charts of a history: each job's metric by commit, with its levels."""

import warnings

import matplotlib

from mltrace.comparison.arms import shorten_hash
from mltrace.comparison.history import History, Series
from mltrace.record.catalogue import in_words
from mltrace.record.colors import arm_color
from mltrace.report.layout import axis_label
from mltrace.report.plots.chart import INK, STYLE, Chart, Drawing

_MAX_TICKS, _MAX_CHARTS = 16, 30
_RUN, _LEVEL = arm_color(0), arm_color(1)


def _chart(series: Series) -> Chart:
    caption = f"{series.name}: {in_words(series.metric)}"
    chart = Chart(caption, f"{series.better.title()} is better.", {"run": _RUN, "level": _LEVEL})
    (panel,) = chart.panels([""])
    points = series.points
    places = {point: n for n, point in enumerate(points)}
    for level in series.levels:
        ends = [places[level.points[0]] - 0.5, places[level.points[-1]] + 0.5]
        panel.plot(ends, [level.start, level.end], color=_LEVEL)
    values = [point.value or 0 for point in series.measured]
    panel.plot([places[p] for p in series.measured], values, "o", color=_RUN, ms=3, gid="runs")
    # The commit of each change has a tick, and the others get theirs where there is room.
    ticks = [places[shift.sides[1]] for shift in series.shifts]
    for place in ticks:
        panel.axvline(place, color=INK, linewidth=0.5, linestyle=":")
    for place in range(len(points)):
        if all(abs(place - tick) >= len(points) / _MAX_TICKS for tick in ticks):
            ticks.append(place)
    labels = [shorten_hash(points[n].commit or f"run {n + 1}") for n in ticks]
    panel.set_xticks(ticks, labels, rotation=90, family="monospace")
    panel.set(ylim=(0, 1.08 * max(values)), ylabel=axis_label(series.metric))
    return chart


def draw(history: History) -> list[Drawing]:
    """Return a chart for each job that ran more than once. Those that have changed come first."""
    drawn = sorted((s for s in history.series if s.points[1:]), key=lambda s: not s.shifts)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        return [_chart(series).drawing() for series in drawn[:_MAX_CHARTS]]
