"""A comparison in sentences: which arm won, and why."""

from collections import Counter

from mltrace.analysis.comparison import absence
from mltrace.analysis.comparison.compare import BY_SHAPE, Change, Comparison, Entry
from mltrace.analysis.kernels.ncu import listing
from mltrace.report.layout import cell
from mltrace.report.table import percent

_SHAPES_AT_EACH_END, _COUNTERS = 3, 6


def _ratio(entry: Entry) -> float:
    return entry.difference.ratio if entry.difference else 1


def _verdict(entry: Entry) -> str | None:
    return entry.difference.verdict if entry.difference else None


def _too_close(comparison: Comparison, best: Entry, other: Entry) -> bool:
    """Each arm is tested against the baseline only, so this goes by their intervals."""
    ours, theirs = (e.difference.interval if e.difference else None for e in (best, other))
    small = abs(_ratio(best) / _ratio(other) - 1) < comparison.min_effect
    return small or bool(ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1])


def _of_pairs(comparison: Comparison) -> str:
    later = [e for e in comparison.entries if e.against is not e.arm]
    counts = Counter(_verdict(entry) or "without a verdict" for entry in later)
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    measured = [entry for entry in later if entry.difference]
    if worst := max(measured, key=lambda entry: comparison.loss(_ratio(entry)), default=None):
        text += f". At worst, {comparison.metric} is {percent(_ratio(worst))} in {worst.arm.name}"
    return f"Each arm against its namesake: {text}."


def _caveats(comparison: Comparison, winner: Entry) -> str:
    """Arms that may be better still, and runs that the winner lost."""
    rivals = [
        entry.arm.name
        for entry in comparison.entries[1:]
        if entry.arm.good
        and _verdict(entry) in (None, "inconclusive")
        and (
            not entry.difference or comparison.loss(_ratio(entry)) < comparison.loss(_ratio(winner))
        )
    ]
    text = f" No verdict on {listing(rivals)}, which may be better." if rivals else ""
    if (outcome := winner.arm.outcome) != "ok":
        text += f" But {winner.arm.name} has a run that is not ok: {outcome}."
    return text


def _without_verdict(seen: str, baseline: Entry, best: Entry) -> str:
    identical = [entry.arm.name for entry in (baseline, best) if entry.identical_repeats]
    if not identical:
        return f"{seen}, but one run gives no verdict. Add repeats=5."
    return (
        f"{seen}, but there is no verdict: the repeats of {' and '.join(identical)} are "
        "identical, so they are one sample. Let the job vary between repeats, as by a new seed."
    )


def answer(comparison: Comparison) -> str | None:
    """None where there is one arm, and so no question."""
    if len(comparison.entries) < 2:
        return None
    text, skipped = _result(comparison), comparison.passed_over
    if skipped is None:
        return text
    why = absence.in_short(skipped, comparison.metric or "")
    return f"{text} The baseline is {comparison.arms[0].name}, because {skipped.name} {why}."


def _result(comparison: Comparison) -> str:
    baseline, *others = comparison.entries
    metric, name = comparison.metric, baseline.arm.name
    if comparison.paired:
        return _of_pairs(comparison)
    others = sorted((e for e in others if e.difference), key=lambda e: comparison.loss(_ratio(e)))
    if not others:
        return f"No comparison: fewer than two arms have {metric or 'a steady-state figure'}."
    verdicts = list(map(_verdict, others))
    if winners := [entry for entry in others if _verdict(entry) == "better"]:
        best = winners[0]
        close = [e.arm.name for e in others if e is not best and _too_close(comparison, best, e)]
        text = f"{best.arm.name} wins: {metric} is {percent(_ratio(best))} against {name}."
        tie = f" Too close to it to tell: {listing(close)}." if close else ""
        return text + tie + _caveats(comparison, best)
    if all(verdict in ("same", "worse") for verdict in verdicts):
        text = f"No arm beats {name} in {metric} by {100 * comparison.min_effect:g}% or more."
        if "same" not in verdicts:
            runner_up = f"{percent(_ratio(others[0]))} in {others[0].arm.name}, the next best"
            text = f"{name} wins: {metric} is {runner_up}."
        return text + _caveats(comparison, baseline)
    best = next(entry for entry in others if _verdict(entry) in (None, "inconclusive"))
    seen = f"{metric} is {percent(_ratio(best))} in {best.arm.name} against {name}"
    if _verdict(best) is None:
        return _without_verdict(seen, baseline, best)
    return f"No winner: {seen}, which may be noise or too small to matter. Add repeats."


def _change(change: Change, unit: str = "") -> str:
    values = f"{cell(change.before)} to {cell(change.after)}{unit}"
    return f"{change.subject}: {percent(change.ratio)} ({values})"


def details(comparison: Comparison) -> dict[str, list[str]]:
    """Lines by their heading: each arm's best and worst shapes, or its counters."""
    found = {}
    for entry in comparison.entries:
        changes, against = (
            entry.changes,
            f"{entry.arm.name} against {(entry.against or entry.arm).name}",
        )
        if changes and comparison.metric == BY_SHAPE:
            ends = dict.fromkeys(changes[:_SHAPES_AT_EACH_END] + changes[-_SHAPES_AT_EACH_END:])
            heading = f"{against}: the best and the worst of {len(changes)} common shapes"
            found[heading] = [_change(change, " us") for change in ends]
        elif moved := [change for change in changes if change.ratio != 1]:
            found[f"{against}: the largest changes"] = list(map(_change, moved[:_COUNTERS]))
    return found


def findings(comparison: Comparison) -> list[str]:
    """Those across arms, then each arm's own. Of the many on memory, the fullest arm's will do."""
    lines = [finding.text for finding in comparison.findings]
    arms = comparison.arms
    fullest = max(arms, key=lambda arm: bool(arm.good) * arm.metrics.get("gpu/peak_memory_pct", 0))
    estimated = any(finding.name == "largest_batch" for finding in comparison.findings)
    for arm in arms:
        own = {name: text for run in arm.runs for name, text in run.findings.items()}
        memory = own.pop("memory", None)
        texts = [*own.values(), *([memory] if memory and arm is fullest and not estimated else [])]
        lines += [f"{arm.name}: {text}" if len(arms) > 1 else text for text in texts]
    return lines
