"""A run or a comparison as one HTML file that needs nothing else."""

import json
from pathlib import Path

import jinja2

from mltrace.analysis.comparison.arms import differing, short
from mltrace.analysis.comparison.compare import Comparison
from mltrace.formats.logs.lines import file_lines
from mltrace.record import tag_names
from mltrace.record.run import NAMES, Run
from mltrace.report import answer, forms, table
from mltrace.report.layout import cell

_TAIL_LINES, _LINE_LENGTH = 40, 400


def _drawings(comparison: Comparison) -> dict[str, str]:
    """Importing matplotlib takes a second, which a run with nothing to draw is spared."""
    run = comparison.arms[0].runs[0]
    if len(comparison.arms) == 1 and run.kind != "attention" and tag_names.KERNEL not in run.tags:
        path = run.artifact(NAMES.timeline)
        if not (path and json.loads(path.read_bytes())["series"]):
            return {}
    from mltrace.report.plots import draw

    return draw(comparison)


def _of_one(run: Run, metric: str | None) -> dict[str, object]:
    summary, log = run.artifact(NAMES.summary), run.artifact(NAMES.log(run.kind))
    tail = list(file_lines(log, last_bytes=1 << 16))[-_TAIL_LINES:] if log else []
    headline = run.outcome + (f": {run.cause}" if run.cause else "")
    if bound := run.tags.get(tag_names.KERNEL_BOUND):
        headline += f". The kernel is bound by {bound}."
    elif metric and metric in run.metrics and not run.cause:
        headline += f": {metric} is {cell(run.metrics[metric])}"
    return {
        "answer": headline,
        "notes": json.loads(summary.read_bytes())["notes"] if summary else [],
        "log": "\n".join(line[:_LINE_LENGTH] for line in tail),
    }


def render(title: str, comparison: Comparison) -> str:
    arms = comparison.arms
    facts = [{**arm.config, **arm.setting} for arm in arms]
    keys = differing(facts) if len(arms) > 1 else list(facts[0])
    titles, rows = table.cells(comparison)
    values: dict[str, object] = {
        "title": title,
        "answer": answer.answer(comparison),
        "titles": titles,
        "rows": rows,
        "remarks": table.remarks(arms),
        "sections": forms.sections(comparison),
        "drawings": _drawings(comparison),
        "names": [arm.name for arm in arms],
        "config": {key: [short(one.get(key, "-")) for one in facts] for key in keys},
    }
    if len(arms) == 1 and len(arms[0].runs) == 1:
        values |= _of_one(arms[0].runs[0], comparison.metric)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    return environment.from_string(Path(__file__).with_name("page.html").read_text()).render(values)
