"""What all charts share: their size, their colours, and how they become part of the page.

A chart consists of panels, and each panel is an SVG as wide as a phone. A wider page puts panels
side by side, so their text is never scaled down. Titles and legends are HTML, which can wrap.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure, SubplotParams
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

# Draw in this colour to get the colour of the page's text, in light and in dark mode.
INK = "#010203"
# matplotlib's settings, which must hold from when a figure is made until it is saved.
STYLE: Any = {
    # A $ in an arm's name must not start a formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.15,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), INK),
}
# The thickness of a bar in a `bar_panel`. The rest of its row holds its label.
BAR_HEIGHT = 0.42
_WIDTH_INCHES = 3.7
_ROW_INCHES = 0.38
# Where the axes begin before the layout. Being about right, they get their final ticks at once.
_EDGES = {"left": 0.16, "right": 0.97, "bottom": 0.17, "top": 0.97}
# How many characters fit across a panel.
_MAX_LABEL_LENGTH = 52


class Drawing(NamedTuple):
    """A finished chart, as page.html takes it."""

    caption: str
    note: str
    legend: dict[str, str]
    # The title and the SVG of each panel.
    panels: list[tuple[str, str]]


@dataclass
class Chart:
    """A chart that is being drawn. Ask it for panels, and draw on them with matplotlib."""

    caption: str
    # A sentence under the caption, on how to read the chart.
    note: str = ""
    # The colour of each label.
    legend: dict[str, str] = field(default_factory=dict)
    _figures: list[tuple[str, Figure]] = field(default_factory=list)

    def figure(self, title: str = "", height_inches: float = 2.5) -> Figure:
        """Add a panel that has no axes yet."""
        figure = Figure(figsize=(_WIDTH_INCHES, height_inches), subplotpars=SubplotParams(**_EDGES))
        FigureCanvasSVG(figure)
        self._figures.append((title, figure))
        return figure

    def panels(self, titles: Sequence[str]) -> list[Axes]:
        """Add a panel for each title."""
        return [self.figure(title).subplots() for title in titles]

    def bar_panel(self, labels: Sequence[str], title: str = "") -> Axes:
        """Add a panel for horizontal bars. The bar of `labels[n]` goes at y=n, from the top."""
        panel = self.figure(title, 0.5 + _ROW_INCHES * len(labels)).subplots()
        for row, label in enumerate(_fitted(labels)):
            y, place = row - BAR_HEIGHT / 2 - 0.09, panel.get_yaxis_transform()
            panel.text(0, y, label, transform=place, in_layout=False)
        panel.set(yticks=[], ylim=(len(labels) - 0.55, -0.7))
        panel.spines["left"].set_visible(False)
        panel.locator_params(axis="x", nbins=5)
        return panel

    def drawing(self) -> Drawing:
        panels = [(title, _as_svg(figure)) for title, figure in self._figures]
        return Drawing(self.caption, self.note, self.legend, panels)


def _fitted(labels: Sequence[str]) -> list[str]:
    """Cut the middle out of labels that are too long. If that makes two alike, number them."""
    half = _MAX_LABEL_LENGTH // 2 - 2
    printable = ["".join(filter(str.isprintable, label)) for label in labels]
    cut = [t if len(t) <= _MAX_LABEL_LENGTH else f"{t[:half]}…{t[-half:]}" for t in printable]
    if len(set(cut)) < len(set(labels)):
        return [f"{number}. {label}" for number, label in enumerate(cut, 1)]
    return cut


def use_plain_numbers(figure: Figure) -> None:
    """Label the axes with ordinary numbers, where matplotlib would write LaTeX or "1e7"."""
    for axis in (axis for panel in figure.axes for axis in (panel.xaxis, panel.yaxis)):
        low, high = sorted(axis.get_view_interval())
        if axis.get_scale() != "log":
            if max(-low, high) >= 1e6:
                axis.set_major_formatter(EngFormatter())
            continue
        if high < 30 * low and getattr(axis.get_transform(), "base", None) == 10:
            # So short an axis may have only one power of ten, or none.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())


def _as_svg(figure: Figure) -> str:
    """Return the figure's <svg> element, without the XML header and the metadata."""
    text = io.StringIO()
    use_plain_numbers(figure)
    # A layout engine that belongs to the figure would have it drawn twice.
    TightLayoutEngine(pad=0.5).execute(figure)
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata, transparent=True)
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    for paint in ("fill", "stroke"):
        svg = svg.replace(f"{paint}: {INK}", f"{paint}: currentColor")
    return svg
