"""A comparison as plain text, Markdown, CSV and JSON."""

import csv
import io
import json
import re
from collections.abc import Iterable

from mltrace.analysis.comparison.arms import differing
from mltrace.analysis.comparison.compare import Comparison, Entry
from mltrace.record import tag_names
from mltrace.report import answer, kernels, table
from mltrace.report.layout import columns, spreadsheet_text


def sections(comparison: Comparison) -> dict[str, list[str]]:
    found = answer.details(comparison)
    found |= {"Findings": answer.findings(comparison), "Take care": comparison.warnings}
    return {heading: lines for heading, lines in found.items() if lines}


def as_text(comparison: Comparison) -> str:
    arms = comparison.arms
    parts = ["\n".join([columns(*table.cells(comparison), left=2), *table.remarks(arms)])]
    if captured := [arm for arm in arms if tag_names.KERNEL in arm.tags]:
        parts.append(kernels.side_by_side(captured))
    for heading, lines in sections(comparison).items():
        parts.append("\n- ".join([heading, *lines]))
    # In a terminal, the end is what is seen first.
    return "\n\n".join(filter(None, [*parts, answer.answer(comparison)]))


def markdown_text(text: str) -> str:
    """Colons, dots and @ too, where they would make a link."""
    return re.sub(
        r"[\\`*_\[\]<>|~&#!$@]|:(?=//)|(?<=www)\.|^[-+=]", r"\\\g<0>", " ".join(text.split())
    )


def as_markdown(comparison: Comparison) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def items(lines: Iterable[str]) -> str:
        return "\n".join(f"- {markdown_text(line)}" for line in lines)

    titles, rows = table.cells(comparison)
    rule = row(["---"] * 2 + ["---:"] * (len(titles) - 2))
    header, *body = (row(map(markdown_text, cells)) for cells in (titles, *rows))
    parts = [markdown_text(answer.answer(comparison) or ""), "\n".join([header, rule, *body])]
    parts.append(items(table.remarks(comparison.arms)))
    for heading, lines in sections(comparison).items():
        parts += [f"### {markdown_text(heading)}", items(lines)]
    return "\n\n".join(filter(None, parts))


def _columns(comparison: Comparison) -> list[str]:
    """The table's metrics, as far as any arm has them."""
    keys = (key for keys in table.layout(comparison).values() for key in keys)
    return [key for key in keys if any(key in arm.metrics for arm in comparison.arms)]


def as_csv(comparison: Comparison) -> str:
    text, metrics = io.StringIO(), _columns(comparison)
    rows = csv.writer(text, lineterminator="\n")
    titles = ["arm", "outcome", "runs", "ratio", "interval_low", "interval_high", "verdict"]
    rows.writerow(map(spreadsheet_text, [*titles, *metrics]))
    for entry in comparison.entries:
        arm, (ratio, interval, verdict) = entry.arm, entry.difference or (None, None, None)
        about = [arm.name, arm.outcome, len(arm.runs), ratio, *(interval or (None, None)), verdict]
        rows.writerow(map(spreadsheet_text, [*about, *map(arm.metrics.get, metrics)]))
    return text.getvalue().rstrip("\n")


def _arm(entry: Entry) -> dict[str, object]:
    arm, (ratio, interval, verdict) = entry.arm, entry.difference or (None, None, None)
    return {
        "name": arm.name,
        "outcome": arm.outcome,
        "runs": len(arm.runs),
        "metrics": arm.metrics,
        "ratio": ratio,
        "interval": interval,
        "verdict": verdict,
        "against": entry.against and entry.against.name,
        "ids": [run.id for run in arm.runs],
        "changes": [change._asdict() for change in entry.changes],
        "identical_repeats": entry.identical_repeats,
        "why_no_figure": entry.why_no_figure,
    }


def as_json(comparison: Comparison) -> str:
    facts = {
        "metric": comparison.metric,
        "better": comparison.better,
        "answer": answer.answer(comparison),
        "passed_over_baseline": comparison.passed_over and comparison.passed_over.name,
        "arms": list(map(_arm, comparison.entries)),
        "differing_params": differing([arm.config for arm in comparison.arms]),
        "columns": _columns(comparison),
        "findings": answer.findings(comparison),
        "warnings": comparison.warnings,
    }
    return json.dumps(facts, indent=1)
