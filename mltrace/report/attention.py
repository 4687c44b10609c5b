"""Plot one attention profile: decode latency, prefill latency, and distance from the roofline."""

import math
from collections import defaultdict
from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from mltrace.analysis.kernels.attention import impossible_rates, latencies_us, roofline_pct
from mltrace.formats.attention import AttentionRow

# The most lines in a decode panel. If there are more KV lengths, only every n-th one is plotted.
_MAX_LINES = 10


def _figure_with_panels(heading: str, titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, one for each title, side by side with one y axis."""
    figure = Figure(figsize=(max(4.8 * len(titles), 6.4), 4), layout="constrained")
    figure.suptitle(heading)
    panels = list(figure.subplots(1, len(titles), squeeze=False, sharey=True)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        panel.grid(alpha=0.3)
    return figure, panels


def _decode(rows: Sequence[AttentionRow]) -> Figure | None:
    """Plot latency against batch size, with a panel for each TP size and a line per KV length."""
    times = {cell: us for cell, us in sorted(latencies_us(rows).items()) if cell.kind == "decode"}
    if not times:
        return None
    # Each line maps batch size to latency. Its key is (TP size, KV length).
    lines: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for cell, latency in times.items():
        lines[cell.tp, cell.decode[0].cached][cell.decode[0].sequences] = latency
    tp_sizes = sorted({tp for tp, _ in lines})
    lengths = sorted({length for _, length in lines})
    lengths = lengths[:: math.ceil(len(lengths) / _MAX_LINES)]
    titles = [f"TP {tp}" for tp in tp_sizes]
    figure, panels = _figure_with_panels("Decode latency by batch and KV length", titles)
    for panel, tp in zip(panels, tp_sizes, strict=True):
        for index, length in enumerate(lengths):
            line, color = lines[tp, length], colormaps["viridis"](index / len(lengths))
            panel.plot(list(line), list(line.values()), "o-", ms=3, color=color, label=str(length))
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set_xlabel("batch size")
    panels[0].set(ylabel="µs", ylim=(0, 1.05 * max(times.values())))
    panels[0].legend(title="KV length", fontsize="small")
    return figure


def _prefill(rows: Sequence[AttentionRow]) -> Figure | None:
    """Plot latency against the number of tokens, with a line for each TP size."""
    lines: dict[int, dict[int, float]] = defaultdict(dict)
    for cell, latency in sorted(latencies_us(rows).items()):
        if cell.kind == "prefill" and cell.prefill[0].cached == 0:
            lines[cell.tp][cell.prefill[0].tokens] = latency
    if not lines:
        return None
    figure, (panel,) = _figure_with_panels("Prefill latency by length", [""])
    for tp, line in lines.items():
        panel.plot(list(line), list(line.values()), "o-", ms=3, label=f"TP {tp}")
    panel.set(xlabel="tokens", ylabel="µs", ylim=(0, None))
    panel.legend()
    return figure


def _roofline(rows: Sequence[AttentionRow]) -> Figure | None:
    """Plot the percentage of the roofline that each call reached, against the call's ideal time.

    The ideal time is what the call would take at the GPU's peak bandwidth or peak compute,
    whichever limits it. The usual x axis, arithmetic intensity, is not used: calls of very
    different sizes can have the same intensity, so their points would overlap.
    """
    # The (x, y) points, by phase (prefill or decode) and then by TP size.
    points: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(dict)
    for row in rows:
        for phase, timing in row.timings.items():
            reached_pct = roofline_pct(timing)
            if reached_pct:
                ideal_us = 1000 * timing["ms"] * reached_pct / 100
                points[phase].setdefault(row.cell.tp, []).append((ideal_us, reached_pct))
    if not points or impossible_rates(rows):
        return None
    figure, panels = _figure_with_panels("Distance from the measured roofline", list(points))
    for panel, points_by_tp in zip(panels, points.values(), strict=True):
        for tp, tp_points in points_by_tp.items():
            xs, ys = zip(*tp_points, strict=True)
            panel.scatter(xs, ys, s=10, alpha=0.6, label=f"TP {tp}")
        panel.axhline(100, color="black", linewidth=1)
        panel.set(xscale="log", xlabel="ideal time at the roofline (µs)")
        panel.xaxis.set_minor_formatter(NullFormatter())
    panels[0].set(ylabel="% of the roofline reached", ylim=(0, None))
    panels[0].legend()
    return figure


def figures(rows: Sequence[AttentionRow]) -> dict[str, Figure]:
    """Return the plots for which there is data, by name."""
    drawn = {"decode": _decode(rows), "prefill": _prefill(rows), "roofline": _roofline(rows)}
    return {name: figure for name, figure in drawn.items() if figure}
