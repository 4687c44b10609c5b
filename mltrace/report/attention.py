"""Plots of an attention profile."""

from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from mltrace.analysis.kernels.attention import impossible_rates, latencies_us, roofline_pct
from mltrace.formats.attention import AttentionRow

_MAX_LINES = 10


def _panels(titles: Sequence[str], heading: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(4.8 * len(titles), 6.4), 4), layout="constrained")
    figure.suptitle(heading)
    panels = list(figure.subplots(1, len(titles), squeeze=False, sharey=True)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        panel.grid(alpha=0.3)
    return figure, panels


def _decode(rows: Sequence[AttentionRow]) -> Figure | None:
    times = {cell: us for cell, us in latencies_us(rows).items() if cell.kind == "decode"}
    sizes = sorted({cell.tp for cell in times})
    if not sizes:
        return None
    lengths = sorted({cell.decode[0].cached for cell in times})
    lengths = lengths[:: -(-len(lengths) // _MAX_LINES)]
    figure, panels = _panels([f"TP {tp}" for tp in sizes], "Decode latency by batch and KV length")
    for panel, tp in zip(panels, sizes, strict=True):
        for n, length in enumerate(lengths):
            line = {
                cell.decode[0].sequences: us
                for cell, us in sorted(times.items())
                if (cell.tp, cell.decode[0].cached) == (tp, length)
            }
            color = colormaps["viridis"](n / len(lengths))
            panel.plot(list(line), list(line.values()), "o-", ms=3, color=color, label=str(length))
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set_xlabel("batch size")
    panels[0].set(ylabel="µs", ylim=(0, 1.05 * max(times.values())))
    panels[0].legend(title="KV length", fontsize="small")
    return figure


def _prefill(rows: Sequence[AttentionRow]) -> Figure | None:
    lines: dict[int, dict[int, float]] = {}
    for cell, us in sorted(latencies_us(rows).items()):
        if cell.kind == "prefill" and cell.prefill[0].cached == 0:
            lines.setdefault(cell.tp, {})[cell.prefill[0].tokens] = us
    if not lines:
        return None
    figure, (panel,) = _panels([""], "Prefill latency by length")
    for tp, line in lines.items():
        panel.plot(list(line), list(line.values()), "o-", ms=3, label=f"TP {tp}")
    panel.set(xlabel="tokens", ylabel="µs", ylim=(0, None))
    panel.legend()
    return figure


def _roofline(rows: Sequence[AttentionRow]) -> Figure | None:
    """Calls of one intensity can differ in size, so the distance is shown against the work."""
    clouds: dict[str, dict[int, list[tuple[float, float]]]] = {}
    for row in rows:
        for phase, timing in row.timings.items():
            if share := roofline_pct(timing):
                # What the call would take at the ceiling.
                point = (timing["ms"] * 10 * share, share)
                clouds.setdefault(phase, {}).setdefault(row.cell.tp, []).append(point)
    if not clouds or impossible_rates(rows):
        return None
    figure, panels = _panels(list(clouds), "Distance from the measured roofline")
    for panel, by_tp in zip(panels, clouds.values(), strict=True):
        for tp, points in by_tp.items():
            ideal_us, shares = zip(*points, strict=True)
            panel.scatter(ideal_us, shares, s=10, alpha=0.6, label=f"TP {tp}")
        panel.axhline(100, color="black", linewidth=1)
        panel.set(xscale="log", xlabel="µs at the roofline")
        panel.xaxis.set_minor_formatter(NullFormatter())
    panels[0].set(ylabel="% of the nearer ceiling", ylim=(0, None))
    panels[0].legend()
    return figure


def figures(rows: Sequence[AttentionRow]) -> dict[str, Figure]:
    """By name, those for which there is data."""
    drawn = {"decode": _decode(rows), "prefill": _prefill(rows), "roofline": _roofline(rows)}
    return {name: figure for name, figure in drawn.items() if figure}
