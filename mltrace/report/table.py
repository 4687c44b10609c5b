"""Build the table that sums up a run or a comparison: its cells, and the remarks under it."""

from collections.abc import Mapping, Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.compare import Comparison, Entry
from mltrace.comparison.view import WITH_PAUSES, Change, Columns, Table, all_views, has_long_pauses
from mltrace.report.layout import SPEED_COLUMNS, cell

_STEADY_UTIL, _MEAN_UTIL = "gpu/steady_util_pct", "gpu/mean_util_pct"

START_UP = {"start-up s": ["startup_s"]}
RESOURCES = {
    "wall s": ["wall_s"],
    "peak memory MiB": ["gpu/peak_memory_mib"],
    "util %": [_STEADY_UTIL, _MEAN_UTIL],
    "energy J": ["gpu/energy_j"],
}


def _step_columns(arms: Sequence[Arm]) -> Columns:
    columns = {title: [metric] for title, metric in SPEED_COLUMNS.items()}
    if any(map(has_long_pauses, arms)):
        columns["with pauses s"] = ["step_time_with_pauses_s"]
    return columns | {"padding %": ["padding_pct"]}


def metric_columns(comparison: Comparison) -> Columns:
    """Choose the columns by the metrics that the arms have. The compared one is always shown."""
    chosen = filter(None, (view.columns(comparison.arms) for view in all_views()))
    columns = next(chosen, _step_columns(comparison.arms) | START_UP | RESOURCES)
    metric = None if comparison.measurement.is_derived else comparison.metric
    if metric and not any(metric in keys for keys in columns.values()):
        title = next(
            (f"{t} with pauses" for t, m in SPEED_COLUMNS.items() if WITH_PAUSES[m] == metric),
            metric,
        )
        return {title: [metric]} | columns
    return columns


def percent(ratio: float) -> str:
    """Format a ratio as a change: 1.05 is "+5.0%"."""
    return f"{ratio - 1:+,.1%}" if ratio < 100 else "over 100 times"


def change_line(change: Change, unit: str = "") -> str:
    values = f"{cell(change.before)} to {cell(change.after)}{unit}"
    return f"{change.subject}: {percent(change.ratio)} ({values})"


def _is_left_out(entry: Entry) -> bool:
    """Return whether an arm's figures come from runs that are not ok, and so are not compared."""
    return not (entry.arm.good or entry.difference)


def _metric_cell(metrics: Mapping[str, float], keys: Sequence[str], in_brackets: bool) -> str:
    """Return the first of the metrics that was measured. The remarks explain the marks."""
    key = next((key for key in keys if key in metrics), None)
    if key is None:
        return "-"
    is_count = any(key in view.counts for view in all_views())
    text = f"{metrics[key]:,.0f}" if is_count else cell(metrics[key])
    text += "*" if key == _MEAN_UTIL else ""
    return f"[{text}]" if in_brackets else text


def _outcome_cell(arm: Arm) -> str:
    text = arm.outcome
    if 0 < len(arm.good) < len(arm.runs):
        text = f"{len(arm.good)} ok, {len(arm.runs) - len(arm.good)} {text}"
    return f"{text} ({arm.profiler})" if arm.profiler else text


def _runs_cell(entry: Entry, metric: str) -> str:
    arm = entry.arm
    if arm.is_partial(metric):
        return f"{len(arm.runs)} ({arm.runs_with(metric)} measured)"
    if arm.outlier:
        return f"{len(arm.runs)} (1 left out)"
    return str(len(arm.runs)) + (" (identical)" if entry.identical_repeats else "")


def _comparison_cells(entry: Entry, metric: str) -> dict[str, str]:
    """Return the cells that do not hold a metric, by title."""
    change = "baseline" if entry.is_baseline else percent(entry.ratio)
    return {
        "arm": entry.arm.name,
        "outcome": _outcome_cell(entry.arm),
        "runs": _runs_cell(entry, metric),
        "change": change if entry.difference else "-",
        "95% interval": " to ".join(map(percent, entry.interval)) if entry.interval else "-",
        "verdict": entry.verdict or "-",
        "check": entry.check.verdict.value if entry.check else "-",
    }


def cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """Return the table's titles and rows, without empty columns. The first two are text."""
    columns, entries = metric_columns(comparison), comparison.entries
    has_repeats = any(len(entry.arm.runs) > 1 for entry in entries)
    has_ratios = sum(entry.difference is not None for entry in entries) > 1
    titles = ["arm", "outcome", "runs"] if has_repeats else ["arm", "outcome"]
    if has_ratios or comparison.passed_over:
        titles.append("change")
    if has_ratios and has_repeats:
        titles += ["95% interval", "verdict"]
    titles.append("check")
    rows = []
    for entry in entries:
        texts = _comparison_cells(entry, comparison.metric or "")
        row = [text for title, text in texts.items() if title in titles]
        marked = len(entries) > 1 and _is_left_out(entry)
        rows.append(row + [_metric_cell(entry.arm.metrics, k, marked) for k in columns.values()])
    titles += columns
    filled = [n for n in range(len(titles)) if n == 0 or any(row[n] != "-" for row in rows)]
    return [titles[n] for n in filled], [[row[n] for n in filled] for row in rows]


def remarks(comparison: Comparison) -> list[str]:
    """Return the lines under the table, which say how to read its figures."""
    arms, entries = comparison.arms, comparison.entries
    lines = [line for view in all_views() for line in view.remarks(arms)]
    if any(_MEAN_UTIL in arm.metrics and _STEADY_UTIL not in arm.metrics for arm in arms):
        lines.append("* Mean over the whole run, because it has no steady phase")
    for profiler in dict.fromkeys(arm.profiler for arm in arms if arm.profiler):
        lines.append(f"({profiler}): the profiler distorts these times, so they are not the job's")
    keys = {key for column in metric_columns(comparison).values() for key in column}
    if len(arms) > 1 and any(_is_left_out(e) and keys & set(e.arm.metrics) for e in entries):
        lines.append("[ ] From runs that are not ok, and so not compared")
    return lines


def further_tables(comparison: Comparison) -> list[Table]:
    return [table for view in all_views() for table in view.tables(comparison.arms)]
