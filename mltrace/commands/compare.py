"""`mltrace compare`."""

import argparse
from dataclasses import replace

from mltrace.analysis.comparison.compare import Comparison, compare
from mltrace.commands.selection import selected
from mltrace.errors import UsageError, damage_warnings
from mltrace.record.files import write_text
from mltrace.report import forms, table
from mltrace.report.console import say, show

_FORMS = {
    "text": forms.as_text,
    "json": forms.as_json,
    "markdown": forms.as_markdown,
    "csv": forms.as_csv,
}


def _regressions(comparison: Comparison, limit: float) -> list[str]:
    """A gate must not pass for want of a figure."""
    if len(comparison.entries) < 2:
        return ["there is only one arm, so nothing was compared"]
    found, held = [], {e.against for e in comparison.entries if e.against is not e.arm}
    for entry in comparison.entries:
        name, change = entry.arm.name, entry.difference
        if entry.against is None or (entry.against is entry.arm and entry.arm not in held):
            found.append(f"{name} has no namesake in the other sweep")
        elif entry.arm.outcome not in ("ok", comparison.paired and entry.against.outcome):
            found.append(f"{name} has a run that is not ok: {entry.arm.outcome}")
        elif not (entry.arm.good or entry.against.good):
            continue  # An arm that runs out of memory in both sweeps has not regressed.
        elif change is None:
            found.append(
                f"{name} gives no ratio of {comparison.metric or 'any steady-state figure'}"
            )
        elif comparison.loss(change.ratio) > limit:
            unsure = "" if change.verdict == "worse" else ", though that may be noise"
            found.append(f"{comparison.metric} is {table.percent(change.ratio)} in {name}{unsure}")
    return found


def run(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    if not args.runs and args.filter is None:
        raise UsageError("There is nothing to compare. Give a sweep's id, runs, or --filter.")
    if args.html and args.html.is_dir():
        raise UsageError(f"--html {args.html} is a folder. Name a file.")
    with damage_warnings(say) as damage, selected(args.runs, args.filter, args.uri) as selections:
        if not selections:
            raise UsageError("No run of mltrace's passes the filter. Check it, and --uri.")
        comparison = compare(selections, args.min_effect, args.metric, args.baseline, args.better)
        if args.metric and not comparison.entries[0].difference:
            raise UsageError(
                f"No run that is ok has a {args.metric} above 0. Choose from the metrics of --json."
            )
        comparison = replace(comparison, warnings=[*damage, *comparison.warnings])
        left_out = list(damage)
        if args.html:
            from mltrace.report import page

            html = page.render("mltrace compare", comparison)
            try:
                write_text(args.html, html)
            except OSError as error:
                raise UsageError(f"Cannot write {args.html}: {error.strerror}.") from error
    show(_FORMS[args.form](comparison))
    failures = [] if args.max_regression is None else _regressions(comparison, args.max_regression)
    if left_out and args.max_regression is not None:
        failures.append("something damaged was left out of the comparison")
    for failure in failures:
        say(f"--max-regression {100 * args.max_regression:g}%: {failure}.")
    return 1 if failures else 0
