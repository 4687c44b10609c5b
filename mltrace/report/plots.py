"""The plots of a report, as SVG."""

import io
import json
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mltrace.analysis.comparison.arms import Arm
from mltrace.analysis.comparison.compare import BY_SHAPE, Comparison, attention_rows
from mltrace.record.run import NAMES
from mltrace.report import attention

# Beyond this, lines cannot be told apart by colour.
MAX_ARMS = 10
_LOSS = "train/loss"
_LABELS = {"util_pct": "GPU busy, %", "memory_mib": "memory, MiB", "power_w": "power, W"}
_SHADES = {"start-up": "#e4e4e4", "warm-up": "#ffe2b8", "steady": "#d9f0d9"}
_SHARES = ("compute", "memory", "dram", "tensor", "l1_hit", "l2_hit", "occupancy")
# Names are text: no $ starts a formula.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}

Timelines = Sequence[tuple[int, str, dict[str, Any]]]


def _label(arm: Arm) -> str:
    name = "".join(c for c in arm.name if c.isprintable())
    return name if len(name) <= 40 else f"{name[:39]}…"


def _legend(panel: Axes, arms: Sequence[tuple[int, str]]) -> None:
    handles = [Patch(color=f"C{number}") for number, _ in arms]
    panel.legend(handles, [name for _, name in arms], loc="center left", bbox_to_anchor=(1, 0.5))


def _runs(comparison: Comparison) -> Figure | None:
    metric, arms = comparison.metric or "", comparison.arms[:MAX_ARMS]
    if metric == BY_SHAPE or sum(bool(arm.values(metric)) for arm in arms) < 2:
        return None
    figure = Figure(figsize=(9, 0.7 + 0.3 * len(arms)))
    panel = figure.subplots()
    for number, arm in enumerate(arms):
        if values := arm.values(metric):
            panel.barh(number, arm.metrics[metric], color=f"C{number}", alpha=0.45)
            panel.plot(values, [number] * len(values), "o", color=f"C{number}", ms=4)
        else:
            panel.text(0, number, f" {arm.outcome}", va="center")
    panel.set_yticks(range(len(arms)), list(map(_label, arms)))
    panel.set(xlabel=f"{metric} ({comparison.better} is better); a dot is a run")
    panel.set_ylim(len(arms) - 0.5, -0.5)
    return figure


def _losses(timelines: Timelines) -> Figure | None:
    curves = [(n, name, t["series"][_LOSS]) for n, name, t in timelines if _LOSS in t["series"]]
    if not curves:
        return None
    figure = Figure(figsize=(9, 2.8))
    panel = figure.subplots()
    for number, _, (steps, losses) in curves:
        # Dashes let a curve show that lies on another.
        style = ("-", "--", ":")[number % 3]
        panel.plot(steps, losses, style, color=f"C{number}", gid=f"loss-{number}")
    panel.set(xlabel="step", ylabel="loss")
    _legend(panel, [(number, name) for number, name, _ in curves])
    return figure


def _telemetry(timelines: Timelines) -> Figure | None:
    """A row for each arm, as each has its own phases."""
    rows = [row for row in timelines if row[2]["series"].keys() & _LABELS]
    if not rows:
        return None
    figure = Figure(figsize=(9, 0.9 + 1.25 * len(rows)))
    grid = figure.subplots(len(rows), len(_LABELS), sharex=True, sharey="col", squeeze=False)
    for panels, (number, name, timeline) in zip(grid, rows, strict=True):
        panels[0].set_title(name, loc="left", fontsize=9, fontweight="bold")
        for panel, field in zip(panels, _LABELS, strict=True):
            for phase, (start, end) in timeline["phases"].items():
                panel.axvspan(start, end, color=_SHADES[phase], linewidth=0)
            times, values = timeline["series"].get(field, ([], []))
            panel.plot(times, values, color=f"C{number}", linewidth=1, gid=f"{field}-{number}")
            panel.set_ylabel(_LABELS[field])
    for panel in grid[-1]:
        panel.set(xlabel="seconds", xlim=(0, None), ylim=(0, None))
    shades = [Patch(color=color) for color in _SHADES.values()]
    figure.legend(shades, list(_SHADES), loc="outside upper right", ncols=3, frameon=False)
    return figure


def _counters(arms: Sequence[Arm]) -> Figure | None:
    captured = [(n, arm) for n, arm in enumerate(arms) if "kernel/compute_pct" in arm.metrics]
    if not captured:
        return None
    figure, width = Figure(figsize=(9, 2.8)), 0.8 / len(captured)
    panel = figure.subplots()
    for place, (number, arm) in enumerate(captured):
        for at, name in enumerate(_SHARES):
            if (value := arm.metrics.get(f"kernel/{name}_pct")) is not None:
                panel.bar(at - 0.4 + place * width, value, width, align="edge", color=f"C{number}")
    panel.set_xticks(range(len(_SHARES)), [name.replace("_", " ") for name in _SHARES])
    panel.set(ylabel="%")
    _legend(panel, [(number, _label(arm)) for number, arm in captured])
    return figure


def _shapes(comparison: Comparison) -> Figure | None:
    entries = [(n, e) for n, e in enumerate(comparison.entries[:MAX_ARMS]) if e.changes]
    if comparison.metric != BY_SHAPE or not entries:
        return None
    figure = Figure(figsize=(9, 3.2))
    panel = figure.subplots()
    for number, entry in entries:
        before, ratios = [c.before for c in entry.changes], [c.ratio for c in entry.changes]
        panel.scatter(before, ratios, s=8, alpha=0.6, color=f"C{number}")
    panel.axhline(1, color="black", linewidth=1)
    panel.set(xlabel="µs in the baseline", ylabel="time, as a multiple of that")
    _legend(panel, [(number, _label(entry.arm)) for number, entry in entries])
    return figure


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.set_layout_engine("constrained")
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]


def draw(comparison: Comparison) -> dict[str, str]:
    """By their captions. Of an arm's repeats, the first that is ok is drawn."""
    arms = comparison.arms[:MAX_ARMS]
    shown = [(arm.good or arm.runs)[0] for arm in arms]
    timelines = [
        (number, _label(arm), json.loads(path.read_bytes()))
        for number, (arm, run) in enumerate(zip(arms, shown, strict=True))
        if (path := run.artifact(NAMES.timeline))
    ]
    # The browser has the glyphs that matplotlib's own font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figures = {
            "The runs": _runs(comparison),
            "Shape by shape": _shapes(comparison),
            "Kernel counters": _counters(arms),
            "Timelines": _telemetry(timelines),
            "Loss": _losses(timelines),
        }
        if len(arms) == 1 and shown[0].kind == "attention":
            own = attention.figures(attention_rows(shown[0]))
            figures = {name.capitalize(): figure for name, figure in own.items()} | figures
        return {caption: _svg(figure) for caption, figure in figures.items() if figure}
