"""Compare the runs that a command line names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mltrace.comparison import history
from mltrace.comparison.compare import Comparison, Gate, compare, with_sweeps
from mltrace.console import say
from mltrace.errors import UsageError, damage_warnings
from mltrace.finding.selection import selected
from mltrace.record.catalogue import better_direction
from mltrace.record.files import write_text
from mltrace.report import history as history_forms
from mltrace.report.gate import regressions

_NO_MATCH = "No mltrace run matches the filter. Check it, and --uri."
_DAMAGED = "something damaged was left out of the comparison"


def _write_report(path: Path, html: str) -> None:
    try:
        write_text(path, html)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def _with_directions(
    metrics: Sequence[str], directions: Sequence[str]
) -> list[tuple[str | None, str | None]]:
    """Pair each metric with its --better. Among several, a lone one is for the unknown metrics."""
    named: Sequence[str | None] = [*metrics] or [None]
    if len(directions) == len(named):
        return list(zip(named, directions, strict=True))
    if directions[1:]:
        raise UsageError("Give --better once, or once for each --metric.")
    better = directions[0] if directions else None
    return [(metric, None if better_direction(metric or "") else better) for metric in named]


def compare_named(
    names: Sequence[str],
    condition: str | None,
    uri: str | None,
    *,
    min_effect: float,
    metrics: Sequence[str],
    baseline: str | None,
    directions: Sequence[str],
    max_regression: float | None,
    html: Path | None,
    of_code: bool,
) -> Comparison:
    """Compare the runs that are named or pass the filter `condition`. Write a report to `html`.

    The comparison is by the first of the metrics. Its gate holds all of them to `max_regression`.
    """
    if not names and condition is None:
        raise UsageError("There is nothing to compare. Give a sweep's id, runs, or --filter.")
    with damage_warnings(say) as damage, selected(names, condition, uri) as (selections, sweeps):
        if not selections:
            raise UsageError(_NO_MATCH)
        emptied = [runs[0] for runs in selections if all(run.why_left_out for run in runs)]
        if len(emptied) == len(selections):
            raise UsageError(
                f"Every run is left out: {emptied[0].id}, for one, was {emptied[0].why_left_out}. "
                "Use `mltrace exclude RUN --undo`, restore it in MLflow, or name other runs."
            )
        comparisons = []
        for metric, better in _with_directions(metrics, directions):
            comparison = compare(selections, min_effect, metric, baseline, better, of_code)
            if metric and not (comparison.entries[0].difference or comparison.confounders):
                raise UsageError(
                    f"No run that is ok has a {metric} above 0. Choose from the metrics of --json."
                )
            comparisons.append(comparison)
        comparison, *others = comparisons
        is_as_run = len(selections) == 1 and not (metrics or baseline or condition)
        comparison = with_sweeps(comparison, sweeps, with_answer=is_as_run)
        # Damage that is found later affects only the report, and not the comparison.
        omissions = [_DAMAGED] if damage else []
        omissions += [f"{run.sweep or run.id} is left out entirely" for run in emptied]
        warnings = [*damage, *comparison.warnings]
        comparison = replace(comparison, warnings=warnings, omissions=omissions)
        if max_regression is not None:
            reasons = (
                r for each in (comparison, *others) for r in regressions(each, max_regression)
            )
            comparison = replace(
                comparison, gate=Gate(max_regression, list(dict.fromkeys(reasons)))
            )
        if html:
            # The template's library is slow to import, and only a report needs it.
            from mltrace.report import page

            _write_report(html, page.render("mltrace compare", comparison, html.parent))
    if history.is_one_job_over_time(comparison.arms):
        say("These are one job at several commits. To see where it changed, add --history.")
    return comparison


def history_of(
    names: Sequence[str],
    condition: str | None,
    uri: str | None,
    *,
    min_effect: float,
    metrics: Sequence[str],
    directions: Sequence[str],
    max_regression: float | None,
    html: Path | None,
) -> history.History:
    """Follow each job among the runs through time, by each metric. By default all runs count."""
    with damage_warnings(say) as damage, selected(names, condition, uri, True) as (selections, _):
        if not selections:
            raise UsageError(
                _NO_MATCH if condition else "There is no run. Name a store with --uri."
            )
        runs = [run for runs in selections for run in runs]
        found = history.of(runs, _with_directions(metrics, directions), min_effect)
        found = replace(found, warnings=[*damage, *found.warnings])
        if max_regression is not None:
            reasons = history_forms.regressions(found, max_regression)
            found = replace(found, gate=Gate(max_regression, reasons + [_DAMAGED] * bool(damage)))
        if html:
            _write_report(html, history_forms.as_html(found, html.parent))
    return found
