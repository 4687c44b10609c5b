"""Render a run or a comparison as one self-contained HTML file, from the template page.html."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from mltrace.comparison.arms import differing_keys, shorten_hash
from mltrace.comparison.caveats import notes_of
from mltrace.comparison.compare import Comparison
from mltrace.comparison.view import all_views
from mltrace.record.run import NAMES, Run
from mltrace.report import answer, evidence, labels, sections, table

if TYPE_CHECKING:
    from mltrace.report.plots.chart import Drawing

# In the table, an arm's label wraps only if it has more characters than this.
_MAX_UNWRAPPED_LENGTH = 40
_LINES_OF_FAILURE = 12


def _has_data_to_plot(run: Run) -> bool:
    is_charted = any(view.has_charts(run) for view in all_views())
    return is_charted or bool(run.read_json(NAMES.timeline).get("series"))


def _drawings(comparison: Comparison) -> list["Drawing"]:
    if len(comparison.arms) == 1 and not _has_data_to_plot(comparison.arms[0].runs[0]):
        return []
    # Importing matplotlib takes a second, so it is done only if there is something to plot.
    from mltrace.report.plots import draw

    return draw(comparison)


def _style_of(title: str, text: str) -> str:
    """Return the CSS class of a cell of the table."""
    if title == "outcome":
        return "" if text.startswith("ok") else "failed"
    return {"-": "empty", "better": "better", "worse": "worse", "different": "worse"}.get(text, "")


def render(
    title: str, comparison: Comparison, folder: Path = Path(), postmortem: Iterable[Path] = ()
) -> str:
    """Return the HTML report. A single run is passed as a comparison with one arm.

    It is to be saved in `folder`. The text files in `postmortem` are shown under the headline.
    """
    arms = comparison.arms
    names = [arm.name for arm in arms]
    settings = [{**arm.config, **arm.environment} for arm in arms]
    keys = differing_keys(settings) if len(arms) > 1 else list(settings[0])
    config = {key: [shorten_hash(each.get(key, "-")) for each in settings] for key in keys}
    side_by_side = [each for view in all_views() for each in view.side_by_side(arms)]
    titles, rows = table.cells(comparison)
    tables = table.further_tables(comparison)
    doubts, lists = sections.doubts_and_rest(comparison)
    found = [evidence.of(arm, folder, tables) for arm in arms]
    texts = {f"postmortem/{path.name}": path.read_text(errors="replace") for path in postmortem}
    values: dict[str, object] = {
        "title": title,
        "answer": answer.sentences(comparison) or answer.about_one_arm(comparison),
        "problems": sections.gate_failures(comparison.gate) | sections.problems(comparison),
        "doubts": doubts,
        "evidence": found,
        "postmortem": texts,
        "winner": comparison.winner.arm.name if comparison.winner else None,
        "titles": titles,
        "rows": rows,
        "remarks": table.remarks(comparison),
        "tables": tables,
        "sections": lists,
        "drawings": _drawings(comparison),
        "side_by_side": side_by_side,
        "config": config if labels.short_names(names) == names else {"full name": names} | config,
    }
    if len(arms) == 1 and len(arms[0].runs) == 1:
        values["notes"] = [note for note in notes_of(arms[0].runs[0]) if note not in doubts]
        if arms[0].runs[0].cause and not texts:
            texts["The end of the log"] = "\n".join(found[0].log.split("\n")[-_LINES_OF_FAILURE:])
        if not (comparison.not_started or comparison.gate):
            # The headline has the cause.
            values["problems"] = {}
    if len(arms) > 1:
        values["notes"] = [note for each in side_by_side for note in each.notes]
    return fill(values, names)


def fill(values: dict[str, object], names: list[str]) -> str:
    """Return the page with these values. `names` are those of the table's rows."""
    values = {"postmortem": {}, "sections": {}, "remarks": [], "notes": []} | values
    width = min(max(map(len, labels.short_names(names))) + 2, _MAX_UNWRAPPED_LENGTH)
    helpers = {"shorten": labels.shortener(names), "style_of": _style_of}
    return _template().render(values, names=names, name_width=width, **helpers)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["short"] = jinja2.pass_context(lambda page, text: page["shorten"](text))
    return environment.from_string(Path(__file__).with_name("page.html").read_text())
