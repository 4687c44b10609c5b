"""Draw the plots of an HTML report, as SVG.

An arm has the same colour in every plot.
"""

import io
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mltrace.analysis.comparison.compare import BY_SHAPE, Comparison, Entry
from mltrace.analysis.kernels.attention import SHAPE_COUNT, stored_rows
from mltrace.record.run import NAMES
from mltrace.report import attention

# More arms than this cannot be told apart by colour. page.html tells the reader of this limit.
_MAX_ARMS = 10
_MAX_LABEL_LENGTH = 40
_LOSS = "train/loss"
_GPU_LABELS = {"util_pct": "GPU busy, %", "memory_mib": "memory, MiB", "power_w": "power, W"}
_PHASE_COLORS = {"start-up": "#e4e4e4", "warm-up": "#ffe2b8", "steady": "#d9f0d9"}
# Each of these is a metric kernel/NAME_pct.
_COUNTERS = ("compute", "memory", "dram", "tensor", "l1_hit", "l2_hit", "occupancy")
# parse_math is off so that a $ in an arm's name does not start a formula.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}


class _PlottedArm:
    """What the plots show of one arm. `number` is its position in the comparison."""

    def __init__(self, number: int, entry: Entry, metric: str) -> None:
        self.number = number
        self.color = f"C{number}"
        name = "".join(filter(str.isprintable, entry.arm.name))
        self.label = name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…"
        self.outcome = entry.arm.outcome
        self.metrics = entry.arm.metrics
        # The compared metric's value in each run.
        self.values = entry.arm.values(metric)
        self.shapes = entry.changes if metric == BY_SHAPE else []
        # A run's overview has each phase's start and end, and each series as its xs and its ys.
        path = entry.arm.representative.artifact(NAMES.timeline)
        overview = json.loads(path.read_bytes()) if path else {"phases": {}, "series": {}}
        self.phases = overview["phases"]
        self.series = overview["series"]


def _figure_with_legend(arms: Sequence[_PlottedArm], height: float) -> tuple[Figure, Axes]:
    """Return a figure and its only panel, with a legend of the arms on the right."""
    figure = Figure(figsize=(9, height))
    panel = figure.subplots()
    handles = [Patch(color=arm.color) for arm in arms]
    panel.legend(handles, [arm.label for arm in arms], loc="center left", bbox_to_anchor=(1, 0.5))
    return figure, panel


def _plot_metric(arms: Sequence[_PlottedArm], metric: str, better: str) -> Figure:
    """Plot the compared metric, with a bar for each arm's mean and a dot for each run."""
    figure = Figure(figsize=(9, 0.7 + 0.3 * len(arms)))
    panel = figure.subplots()
    for arm in arms:
        if arm.values:
            panel.barh(arm.number, arm.metrics[metric], color=arm.color, alpha=0.45)
            panel.plot(arm.values, [arm.number] * len(arm.values), "o", color=arm.color, ms=4)
        else:
            panel.text(0, arm.number, f" {arm.outcome}", va="center")
    panel.set_yticks(range(len(arms)), [arm.label for arm in arms])
    xlabel = f"{metric} ({better} is better); a bar is the mean, and a dot is one run"
    panel.set(xlabel=xlabel, ylim=(len(arms) - 0.5, -0.5))
    return figure


def _plot_losses(arms: Sequence[_PlottedArm]) -> Figure:
    figure, panel = _figure_with_legend(arms, height=2.8)
    for arm in arms:
        # Different dashes keep a curve visible where it lies on another.
        style = ("-", "--", ":")[arm.number % 3]
        panel.plot(*arm.series[_LOSS], style, color=arm.color, gid=f"loss-{arm.number}")
    panel.set(xlabel="step", ylabel="loss")
    return figure


def _plot_gpu_use(arms: Sequence[_PlottedArm]) -> Figure:
    """Plot the GPU samples over time. Each arm gets a row, because each has its own phases."""
    figure = Figure(figsize=(9, 0.9 + 1.25 * len(arms)))
    grid = figure.subplots(len(arms), len(_GPU_LABELS), sharex=True, sharey="col", squeeze=False)
    for panels, arm in zip(grid, arms, strict=True):
        panels[0].set_title(arm.label, loc="left", fontsize=9, fontweight="bold")
        for panel, field in zip(panels, _GPU_LABELS, strict=True):
            for phase, (start, end) in arm.phases.items():
                panel.axvspan(start, end, color=_PHASE_COLORS[phase], linewidth=0)
            times, values = arm.series.get(field, [[], []])
            panel.plot(times, values, color=arm.color, linewidth=1, gid=f"{field}-{arm.number}")
            panel.set_ylabel(_GPU_LABELS[field])
    for panel in grid[-1]:
        panel.set(xlabel="seconds", xlim=(0, None), ylim=(0, None))
    handles = [Patch(color=color) for color in _PHASE_COLORS.values()]
    figure.legend(handles, list(_PHASE_COLORS), loc="outside upper right", ncols=3, frameon=False)
    return figure


def _plot_counters(arms: Sequence[_PlottedArm]) -> Figure:
    """Plot a group of bars for each kernel counter, with one bar for each arm."""
    figure, panel = _figure_with_legend(arms, height=2.8)
    width = 0.8 / len(arms)
    for slot, arm in enumerate(arms):
        for tick, name in enumerate(_COUNTERS):
            value = arm.metrics.get(f"kernel/{name}_pct")
            if value is not None:
                panel.bar(tick - 0.4 + slot * width, value, width, align="edge", color=arm.color)
    panel.set_xticks(range(len(_COUNTERS)), [name.replace("_", " ") for name in _COUNTERS])
    panel.set(ylabel="%")
    return figure


def _plot_shapes(arms: Sequence[_PlottedArm]) -> Figure:
    """Plot a dot for each attention shape: its ratio to the baseline, by the baseline's time."""
    figure, panel = _figure_with_legend(arms, height=3.2)
    for arm in arms:
        baseline_us = [change.before for change in arm.shapes]
        ratios = [change.ratio for change in arm.shapes]
        panel.scatter(baseline_us, ratios, s=8, alpha=0.6, color=arm.color)
    panel.axhline(1, color="black", linewidth=1)
    panel.set(xlabel="the baseline's time, µs", ylabel="time relative to the baseline")
    return figure


def _as_svg(figure: Figure) -> str:
    """Return the figure's <svg> element, without the XML header and the metadata."""
    text = io.StringIO()
    figure.set_layout_engine("constrained")
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    """Yield the caption and the figure of each plot for which there is data."""
    metric, first_run = comparison.metric or "", comparison.arms[0].representative
    arms = [_PlottedArm(n, entry, metric) for n, entry in enumerate(comparison.entries[:_MAX_ARMS])]
    if len(arms) == 1 and SHAPE_COUNT in first_run.metrics:
        for name, figure in attention.figures(stored_rows(first_run)).items():
            yield name.capitalize(), figure
    if metric != BY_SHAPE and sum(bool(arm.values) for arm in arms) > 1:
        yield "Result of each run", _plot_metric(arms, metric, comparison.better)
    # Each of these plots shows the arms that have data for it.
    for caption, plot, shown in (
        ("Shape by shape", _plot_shapes, [a for a in arms if a.shapes]),
        ("Kernel counters", _plot_counters, [a for a in arms if "kernel/compute_pct" in a.metrics]),
        ("GPU use over time", _plot_gpu_use, [a for a in arms if a.series.keys() & _GPU_LABELS]),
        ("Loss", _plot_losses, [a for a in arms if _LOSS in a.series]),
    ):
        if shown:
            yield caption, plot(shown)


def draw(comparison: Comparison) -> dict[str, str]:
    """Return the plots for which there is data, as SVG, by caption."""
    # matplotlib warns of glyphs that its own font lacks, but the browser will have them.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        return {caption: _as_svg(figure) for caption, figure in _figures(comparison)}
