"""Write a history as plain text, Markdown, CSV, JSON or HTML, and judge it for a gate."""

import json
from collections.abc import Iterator
from pathlib import Path

from mltrace.comparison.arms import shorten_hash
from mltrace.comparison.caveats import DISTURBANCES
from mltrace.comparison.history import History, Point, Series, Shift
from mltrace.comparison.levels import MIN_VALUES
from mltrace.comparison.view import SideBySide, Table
from mltrace.record.catalogue import in_words
from mltrace.record.model import Outcome
from mltrace.record.run import UNFINISHED
from mltrace.report import forms, sections
from mltrace.report.layout import cell, columns, csv_text, local_time, stated
from mltrace.report.table import percent
from mltrace.wording import listing, one_line

_BAR_WIDTH = 30
# A table has this many of the newest points, and the two sides of every earlier change.
_MAX_ROWS = 30


def _place(point: Point) -> str:
    return f"commit {shorten_hash(point.commit)}" if point.commit else f"run {point.run.id}"


def _amount(series: Series, before: float, after: float) -> str:
    loss = series.loss(after / before)
    direction = "worse" if loss > 0 else "better"
    values = f"{cell(before)} to {cell(after)}"
    return f"{abs(loss):,.1%} {direction} in {in_words(series.metric)} ({values})"


def _cautions(*points: Point) -> Iterator[str]:
    for kind, words in DISTURBANCES.items():
        if places := [_place(p) for p in points if any(kind in r.findings for r in p.arm.good)]:
            yield f"Caution: a run {words}, at {listing(places)}."


def _about_shift(series: Series, shift: Shift) -> Iterator[str]:
    old, new = shift.sides
    amount = _amount(series, shift.before.end, shift.after.start)
    yield f"{series.name} became {amount} at {_place(new)}, on {local_time(new.run.created)}."
    yield from _cautions(old, new)
    others = listing(shift.other_differences)
    if old.commit == new.commit:
        subject = "The commit is that of the level before" if new.commit else "It has no commit"
        yield f"{subject}, and {f'these changed: {others}' if others else 'no change is recorded'}."
        return
    if others:
        yield f"These changed too: {others}."
    if old.commit and new.commit and series.loss(shift.ratio) > 0:
        ends = f"{shorten_hash(old.commit)} {shorten_hash(new.commit)}"
        yield f"To search the commits since the level before: mltrace bisect {ends} JOB ..."


def _about_series(series: Series) -> Iterator[str]:
    """Yield a series' changes, the newest first, and then what else its levels do not show."""
    name, metric, count = series.name, in_words(series.metric), len(series.measured)
    for shift in reversed(series.shifts):
        yield from _about_shift(series, shift)
    drifts = [level for level in series.levels if level.start != level.end]
    for level in drifts:
        span = f"from {_place(level.points[0])} to {_place(level.points[-1])}"
        yield f"{name} gradually became {_amount(series, level.start, level.end)}, {span}."
    last, level = series.points[-1], series.levels[-1]
    if last.value is None:
        yield f"The last run of {name}, at {_place(last)}, {_why_no_value(last)}."
    elif last not in level.points:
        amount = _amount(series, level.end, last.value)
        yield f"The last run of {name}, at {_place(last)}, is {amount}. Run it again to be sure."
        yield from _cautions(last)
    elif count >= MIN_VALUES and not (series.shifts or drifts):
        yield f"{name} shows no change of level in {metric}, in {count} runs."


def _why_no_value(point: Point) -> str:
    outcome = point.arm.outcome
    return "has no value" if outcome in (Outcome.OK, UNFINISHED) else f"ended as {outcome}"


def sentences(history: History) -> list[str]:
    """Return the answer. The jobs that have changed come first."""
    changed_first = sorted(history.series, key=lambda series: not series.shifts)
    lines = [line for series in changed_first for line in _about_series(series)]
    if short := [s.name for s in history.series if len(s.measured) < MIN_VALUES]:
        lines.append(f"A change shows from {MIN_VALUES} runs on. {listing(short)}: too few so far.")
    return lines


def regressions(history: History, limit: float) -> list[str]:
    """Return why a gate fails: a job is now worse than its best level by more than the limit."""
    reasons = []
    for series in history.series:
        last, level = series.points[-1], series.levels[-1]
        if last.value is None or last.arm.outcome != Outcome.OK:
            reasons.append(f"the last run of {series.name} {_why_no_value(last)}")
        elif len(series.measured) < MIN_VALUES:
            reasons.append(f"{series.name} has fewer than {MIN_VALUES} runs to compare")
        else:
            now, is_sure = (level.end, True) if last in level.points else (last.value, False)
            values = [value for each in series.levels for value in (each.start, each.end)]
            best = max(values) if series.better == "higher" else min(values)
            if series.loss(now / best) > limit:
                doubt = "" if is_sure else ", though one run may be noise"
                amount = _amount(series, best, now)
                reasons.append(f"since its best level, {series.name} became {amount}{doubt}")
    return reasons


def _records(series: Series) -> list[dict[str, object]]:
    numbers = {point: n for n, level in enumerate(series.levels) for point in level.points}
    return [
        {"id": point.run.id, "created": point.run.created, "commit": point.commit}
        | {"outcome": point.arm.outcome, "value": point.value, "level": numbers.get(point)}
        for point in series.points
    ]


def _table(series: Series) -> Table:
    """Return a row for each point, with a bar that starts at 0."""
    remarks = dict.fromkeys(series.measured, "outlier")
    remarks |= {point: "" for level in series.levels for point in level.points}
    remarks |= {shift.sides[1]: f"new level: {percent(shift.ratio)}" for shift in series.shifts}
    shown = {*series.points[-_MAX_ROWS:], *(p for shift in series.shifts for p in shift.sides)}
    top, rows = max(point.value or 0 for point in shown) or 1, []
    for point in filter(shown.__contains__, series.points):
        bar = "█" * round(_BAR_WIDTH * (point.value or 0) / top)
        remark = remarks[point] if point.value else _why_no_value(point)
        start = [local_time(point.run.created), shorten_hash(point.commit or "-"), point.run.id]
        rows.append([*start, bar, remark, cell(point.value)])
    heading = f"{series.name}: {in_words(series.metric)} ({series.better} is better)"
    if len(rows) < len(series.points):
        heading += f", in {len(rows)} of {len(series.points)} runs"
    titles = ["started", "commit", "run", "", "", series.metric]
    return Table(heading, titles, rows, text_columns=len(titles) - 1)


def _tables(history: History) -> list[Table]:
    """Return the tables. A job that ran once has no history, and is only named in the answer."""
    return [_table(series) for series in history.series if len(series.points) > 1]


def as_text(history: History) -> str:
    parts = [f"{t.heading}\n{columns(t.titles, t.rows, t.text_columns)}" for t in _tables(history)]
    parts += ["\n- ".join(["Warnings", *history.warnings])] * bool(history.warnings)
    text = "\n\n".join([*parts, "\n".join(sentences(history))])
    return "\n".join(map(one_line, text.split("\n")))


def as_markdown(history: History) -> str:
    parts = [forms.gate_as_markdown(history.gate), *map(forms.markdown_text, sentences(history))]
    for table in _tables(history):
        parts.append(f"### {forms.markdown_text(table.heading)}")
        parts.append(forms.markdown_table(table.titles, table.rows, table.text_columns))
    parts += forms.markdown_sections({"Warnings": history.warnings})
    return "\n\n".join(filter(None, parts))


def as_csv(history: History) -> str:
    rows = [{"arm": s.name, "metric": s.metric} | r for s in history.series for r in _records(s)]
    return csv_text([rows[0], *(row.values() for row in rows)], line_end="\n").rstrip("\n")


def _json_of_shift(series: Series, shift: Shift) -> dict[str, object]:
    old, new = shift.sides
    return {
        "commit": new.commit,
        "ratio": shift.ratio,
        "verdict": "worse" if series.loss(shift.ratio) > 0 else "better",
        "arm": series.name,
        "metric": series.metric,
        "before": shift.before.end,
        "after": shift.after.start,
        "id": new.run.id,
        "created": new.run.created,
        "previous_commit": old.commit,
        "also_changed": shift.other_differences,
    }


def as_json(history: History) -> str:
    shifts = [(series, shift) for series in history.series for shift in series.shifts]
    shifts.sort(key=lambda pair: pair[1].sides[1].run.created)
    document = {
        "metric": history.series[0].metric,
        "better": history.series[0].better,
        "answer": " ".join(sentences(history)),
        "changes": [_json_of_shift(*pair) for pair in shifts],
        "history": [
            {"arm": s.name, "metric": s.metric, "better": s.better, "runs": _records(s)}
            for s in history.series
        ],
        "warnings": history.warnings,
    }
    return json.dumps(document | forms.gate_as_json(history.gate), indent=1)


def _result(series: Series, point: Point) -> str:
    return stated(series.metric, point.value) if point.value else "-"


def as_html(history: History, folder: Path = Path()) -> str:
    """Return a page to be saved in `folder`. It links to each change's sides and the last run."""
    # matplotlib and the template's library are slow to import.
    from mltrace.report import evidence, page
    from mltrace.report.plots import by_commit

    linked = {
        point: series
        for series in history.series
        if series.points[1:]
        for point in (*(p for shift in series.shifts for p in shift.sides), series.points[-1])
    }
    rows = [
        [f"{s.name} at {_place(p)}", p.arm.outcome, local_time(p.run.created), _result(s, p)]
        for p, s in linked.items()
    ]
    values: dict[str, object] = {
        "title": "mltrace compare --history",
        "answer": sentences(history),
        "problems": sections.gate_failures(history.gate),
        "doubts": history.warnings,
        "titles": ["run", "outcome", "started", "result"],
        "rows": rows,
        "evidence": [evidence.of(point.arm, folder, []) for point in linked],
        "drawings": by_commit.draw(history),
        "side_by_side": [
            SideBySide(t.heading, {row[2]: row[:2] + row[4:] for row in t.rows}, [], [])
            for t in _tables(history)
        ],
    }
    return page.fill(values, [row[0] for row in rows])
