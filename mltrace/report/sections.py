"""The lists of sentences in a report. The text, Markdown and HTML forms all show them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mltrace.comparison.arms import Arm
from mltrace.comparison.caveats import DISTURBANCES, notes_of
from mltrace.comparison.compare import Comparison, Gate
from mltrace.comparison.view import Sections, Tradeoff, all_views
from mltrace.record.model import Outcome
from mltrace.record.run import UNFINISHED, Run
from mltrace.wording import AMOUNT, listing, once, without_figures

# A run with one of these outcomes is not ok, but that is not its job's fault.
_NOT_FINISHED = (UNFINISHED, Outcome.INTERRUPTED)
# The notes of a run in a store must be downloaded.
_MAX_RUNS_READ = 10


def problems(comparison: Comparison) -> Sections:
    """Return the runs that failed or did not finish. They are shown next to the answer."""
    arms = comparison.arms
    failed, unfinished, failed_arms = [], [], set()
    for arm in arms:
        for runs in runs_not_ok(arm):
            name, run = arm.name, runs[0]
            if len(arm.runs) > 1:
                name += f" ({len(runs)} of {len(arm.runs)} runs)"
            if run.outcome in _NOT_FINISHED:
                unfinished.append((name, str(run.cause or run.outcome)))
            else:
                failed.append((name, str(run.cause or run.outcome)))
                failed_arms.add(arm)
    heading = f"Failed in {len(failed_arms)} of {len(arms)} arms" if len(arms) > 1 else "Failed"
    lists = {
        heading: _cause_lines(failed),
        "Not finished": [*comparison.not_started, *_cause_lines(unfinished)],
    }
    return {heading: lines for heading, lines in lists.items() if lines}


def gate_failures(gate: Gate | None) -> Sections:
    if not (gate and gate.reasons):
        return {}
    return {f"The gate of {100 * gate.limit:g}% failed": [f"{reason}." for reason in gate.reasons]}


def doubts_and_rest(comparison: Comparison) -> tuple[list[str], Sections]:
    """Return all that puts the figures in doubt, for the top of a page, and the other lists."""
    arms, metric, views = comparison.arms, comparison.metric or "", all_views()
    kinds = {*DISTURBANCES, *(kind for view in views for kind in view.doubts)}
    others = {kind for arm in arms for run in arm.runs for kind in run.findings} - kinds
    lines = [*comparison.warnings, *_run_finding_lines(arms, replaced=others)]
    counted = ((arm, run) for arm in arms for run in arm.good[:_MAX_RUNS_READ] or arm.runs[:1])
    notes = ((arm.name, note) for arm, run in counted for note in notes_of(run) if note.is_doubt)
    lines += [f"{listing(names)}: {text}" if arms[1:] else text for names, text in once(notes)]
    # Of several arms, the warnings say this.
    if arms[0].profiler and not (arms[1:] or any(metric.startswith(v.undistorted) for v in views)):
        lines.append(f"It ran under {arms[0].profiler}, which distorts its times.")
    rest = {k: [t for t in texts if t not in lines] for k, texts in after_table(comparison).items()}
    return lines, {heading: texts for heading, texts in rest.items() if texts}


def runs_not_ok(arm: Arm) -> list[list[Run]]:
    """Return the arm's runs that are not ok, in groups that went wrong in the same way."""
    alike = defaultdict(list)
    for run in arm.runs:
        if run.outcome != Outcome.OK:
            alike[run.outcome, without_figures(str(run.cause), AMOUNT)].append(run)
    return list(alike.values())


def _cause_lines(causes: Sequence[tuple[str, str]]) -> list[str]:
    return [f"{listing(names)}: {cause}" for names, cause in once(causes, AMOUNT)]


def after_table(comparison: Comparison) -> Sections:
    """Return the lists that follow the table, in their order."""
    checked = [(entry.arm.name, entry.check) for entry in comparison.entries if entry.check]
    lines = [f"{name}: {check.verdict}. {check.reason}" for name, check in checked]
    reference, *others = {e.reference for e in comparison.entries if e.check} or [None]
    name = reference.name if reference and not others else "its baseline"
    lists: Sections = {f"Does each arm compute what {name} does?": lines}
    for view in all_views():
        lists |= view.sections(comparison)
    lists |= {"Findings": findings(comparison), "Warnings": comparison.warnings}
    return {heading: lines for heading, lines in lists.items() if lines}


def findings(comparison: Comparison) -> list[str]:
    """Return the findings about several arms, and then those about single runs, each one once."""
    last = {k: lines for view in all_views() for k, lines in view.findings(comparison).items()}
    return [
        *_tradeoff_lines(comparison.findings),
        *_run_finding_lines(comparison.arms, replaced=last),
        *(line for lines in last.values() for line in lines),
    ]


def _tradeoff_lines(tradeoffs: Sequence[Tradeoff]) -> Iterator[str]:
    """Yield a line for each rule: its first finding in full, and the others in short."""
    by_rule = defaultdict(list)
    for tradeoff in tradeoffs:
        by_rule[tradeoff.name].append(tradeoff)
    for first, *others in by_rule.values():
        briefs = "; ".join(other.brief for other in others)
        yield f"{first.text} In other arms: {briefs}." if others else first.text


def _run_finding_lines(arms: Sequence[Arm], replaced: Iterable[str]) -> Iterator[str]:
    """Yield the findings of the runs. Those that differ only in their figures share a line."""
    # In a comparison, a disturbance is among the warnings.
    shown_elsewhere = {*replaced, *(DISTURBANCES if len(arms) > 1 else ())}
    by_name = defaultdict(list)
    for arm in arms:
        for name, text in (item for run in arm.runs for item in run.findings.items()):
            if name not in shown_elsewhere:
                by_name[name].append((arm.name, text))
    for names, text in (merged for texts in by_name.values() for merged in once(texts)):
        where = "Every arm" if len(names) == len(arms) else listing(names)
        yield f"{where}: {text}" if len(arms) > 1 else text
