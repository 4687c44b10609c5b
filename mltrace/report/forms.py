"""Write a comparison as plain text, Markdown, CSV or JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from mltrace.comparison.arms import Arm, differing_keys
from mltrace.comparison.compare import Comparison, Entry, Gate
from mltrace.comparison.view import Sections, Tradeoff, all_views
from mltrace.record.findings import figures_in
from mltrace.record.run import Run
from mltrace.report import answer, sections, table
from mltrace.report.layout import columns, csv_text

# What Markdown could take for formatting, HTML, a formula, a link, a mention or a list's marker.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&#!$@]|:(?=//)|(?<=www)\.|^[-+=]")


def as_text(comparison: Comparison) -> str:
    """Return the report for a terminal. Failures and the answer come last, to be seen first."""
    parts = ["\n".join([columns(*table.cells(comparison), left=2), *table.remarks(comparison)])]
    for each in (each for view in all_views() for each in view.side_by_side(comparison.arms)):
        titles = ["", *(arm.name for arm in compress(comparison.arms, each.has_figures))]
        rows = [[label, *compress(row, each.has_figures)] for label, row in each.rows.items()]
        parts.append("\n".join([columns(titles, rows, left=1), *each.notes]))
    for more in table.further_tables(comparison):
        parts.append(f"{more.heading}\n{columns(more.titles, more.rows, more.text_columns)}")
    lists = sections.after_table(comparison) | sections.problems(comparison)
    parts += ["\n- ".join([heading, *lines]) for heading, lines in lists.items()]
    return "\n\n".join(filter(None, [*parts, answer.answer(comparison)]))


def markdown_text(text: str) -> str:
    """Put text on one line, and escape it so that Markdown shows it as it is."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _markdown_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def markdown_sections(lists: Sections) -> Iterator[str]:
    for heading, lines in lists.items():
        if lines:
            yield f"### {markdown_text(heading)}\n\n{_markdown_list(lines)}"


def markdown_table(titles: list[str], rows: list[list[str]], left: int = 2) -> str:
    header, *body = (_markdown_row(map(markdown_text, row)) for row in (titles, *rows))
    alignment = _markdown_row(["---"] * left + ["---:"] * (len(titles) - left))
    return "\n".join([header, alignment, *body])


def gate_as_markdown(gate: Gate | None) -> str:
    if gate is None:
        return ""
    limit = f"The limit is a regression of {100 * gate.limit:g}%."
    if not gate.reasons:
        return f"**The performance gate passed.** {limit}"
    reasons = _markdown_list(f"{reason}." for reason in gate.reasons)
    return f"**The performance gate failed.** {limit}\n\n{reasons}"


def gate_as_json(gate: Gate | None) -> dict[str, object]:
    return {"gate": {"passed": not gate.reasons, "reasons": gate.reasons}} if gate else {}


def as_markdown(comparison: Comparison) -> str:
    doubts, lists = sections.doubts_and_rest(comparison)
    parts = [
        gate_as_markdown(comparison.gate),
        markdown_text(answer.answer(comparison) or ""),
        *markdown_sections(sections.problems(comparison) | {"Warnings": doubts}),
        markdown_table(*table.cells(comparison)),
        _markdown_list(table.remarks(comparison)),
        *(
            f"{markdown_text(more.heading)}\n\n"
            + markdown_table(more.titles, more.rows, more.text_columns)
            for more in table.further_tables(comparison)
        ),
        *markdown_sections(lists),
    ]
    return "\n\n".join(filter(None, parts))


def _table_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics of the table's columns, without those that no arm has."""
    keys = [key for column in table.metric_columns(comparison).values() for key in column]
    return [key for key in keys if any(key in arm.metrics for arm in comparison.arms)]


def as_csv(comparison: Comparison) -> str:
    metrics = _table_metrics(comparison)
    titles = ["arm", "outcome", "runs", "ratio", "interval_low", "interval_high", "verdict"]
    has_checks = any(entry.check for entry in comparison.entries)
    rows: list[Iterable[object]] = [titles + ["check"] * has_checks + metrics]
    for entry in comparison.entries:
        arm = entry.arm
        low, high = entry.interval or (None, None)
        result = [entry.ratio if entry.difference else None, low, high, entry.verdict]
        result += [entry.check and entry.check.verdict] * has_checks
        rows.append([arm.name, arm.outcome, len(arm.runs), *result, *map(arm.metrics.get, metrics)])
    return csv_text(rows, line_end="\n").rstrip("\n")


def _json_of_failure(runs: Sequence[Run], metric: str | None) -> dict[str, object]:
    return {
        "outcome": runs[0].outcome,
        "cause": runs[0].cause and str(runs[0].cause),
        "ids": [run.id for run in runs],
        # What these runs measured of the metric. It is not compared.
        "values": [run.metrics[metric] for run in runs if metric and metric in run.metrics],
    }


def _json_of_findings(arm: Arm, tradeoffs: Sequence[Tradeoff]) -> list[dict[str, object]]:
    """Return an arm's findings: each kind once, from the first of its runs that has it."""
    first_with = {kind: run for run in reversed(arm.runs) for kind in run.findings}
    found = [(each.name, each.figures, each.text) for each in tradeoffs if each.arm == arm.name]
    found += [(k, figures_in(run.tags, k), run.findings[k]) for k, run in first_with.items()]
    return [{"kind": kind, "figures": figures, "text": text} for kind, figures, text in found]


def _json_of_arm(entry: Entry, comparison: Comparison) -> dict[str, object]:
    metric = comparison.metric
    return {
        "name": entry.arm.name,
        "outcome": entry.arm.outcome,
        "runs": len(entry.arm.runs),
        "measured_runs": entry.arm.runs_with(metric or ""),
        "metrics": entry.arm.metrics,
        "ratio": entry.ratio if entry.difference else None,
        "interval": entry.interval,
        "verdict": entry.verdict,
        "against": entry.against.name if entry.against else None,
        "ids": [run.id for run in entry.arm.runs],
        "changes": [change._asdict() for change in entry.changes],
        "identical_repeats": entry.identical_repeats,
        "outlier": entry.arm.outlier and entry.arm.outlier.id,
        "why_no_figure": entry.why_no_figure,
        "failures": [_json_of_failure(runs, metric) for runs in sections.runs_not_ok(entry.arm)],
        "findings": _json_of_findings(entry.arm, comparison.findings),
        **entry.explained_as_json(),
        **({"check": entry.check._asdict()} if entry.check else {}),
    }


def as_json(comparison: Comparison) -> str:
    document: dict[str, object] = {
        "metric": comparison.metric,
        "better": comparison.better,
        "answer": answer.answer(comparison),
        "winner": comparison.winner.arm.name if comparison.winner else None,
        "not_comparable": [
            confounder._asdict() | {"arms": [arm.name for arm in confounder.arms]}
            for confounder in comparison.confounders
        ],
        "not_started": comparison.not_started,
        "passed_over_baseline": comparison.passed_over.name if comparison.passed_over else None,
        "arms": [_json_of_arm(entry, comparison) for entry in comparison.entries],
        "differing_params": differing_keys([arm.config for arm in comparison.arms]),
        "columns": _table_metrics(comparison),
        "findings": sections.findings(comparison),
        "warnings": comparison.warnings,
    }
    return json.dumps(document | gate_as_json(comparison.gate), indent=1)
