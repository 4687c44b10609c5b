"""Put a comparison into sentences: which arm won, what changed most, and the findings."""

from collections import Counter

from mltrace.analysis.comparison.arms import code_change_remarks
from mltrace.analysis.comparison.caveats import why_no_value
from mltrace.analysis.comparison.compare import BY_SHAPE, Change, Comparison, Entry
from mltrace.analysis.kernels.ncu import listing
from mltrace.report.layout import cell
from mltrace.report.table import percent

# The details list this many of the best shapes, and as many of the worst.
_SHAPES_AT_EACH_END = 3
_MAX_COUNTERS = 6
_UNDECIDED = (None, "inconclusive")


def answer(comparison: Comparison) -> str | None:
    """Say which arm is the best, or why that is not known. Return None if there is only one arm."""
    if len(comparison.entries) < 2:
        return None
    text = _answer_for_pairs(comparison) if comparison.paired else _answer_for_arms(comparison)
    if comparison.passed_over:
        reason = why_no_value(comparison.passed_over, comparison.metric or "")
        text += f" The baseline is {comparison.arms[0].name}, because {reason}."
    return " ".join([*code_change_remarks(comparison.arms), text])


def _ranked(comparison: Comparison) -> list[Entry]:
    """Return the entries that have a ratio to a baseline, from the best to the worst."""
    compared = [entry for entry in comparison.entries if entry.difference and not entry.is_baseline]
    return sorted(compared, key=lambda entry: comparison.loss(entry.ratio))


def _answer_for_pairs(comparison: Comparison) -> str:
    """Sum up two sweeps that are compared arm by arm."""
    later = [entry for entry in comparison.entries if not entry.is_baseline]
    counts = Counter(entry.verdict or "without a verdict" for entry in later)
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    worst = max(_ranked(comparison), key=lambda entry: comparison.loss(entry.ratio), default=None)
    if worst:
        text += f". At worst, {comparison.metric} is {percent(worst.ratio)} in {worst.arm.name}"
    return f"Each arm against the arm of the same name: {text}."


def _answer_for_arms(comparison: Comparison) -> str:
    """Sum up arms that are all compared with the same baseline."""
    baseline, ranked = comparison.entries[0], _ranked(comparison)
    metric, name = comparison.metric, baseline.arm.name
    if not ranked:
        return f"No comparison: fewer than two arms have {metric or 'a steady-state figure'}."

    winner = next((entry for entry in ranked if entry.verdict == "better"), None)
    if winner:
        text = f"{winner.arm.name} wins: {metric} is {percent(winner.ratio)} against {name}."
        close = [e.arm.name for e in ranked if e is not winner and _are_tied(winner, e, comparison)]
        if close:
            text += f" It is too close to {listing(close)} to say which is better."
        return text + _doubts_about(winner, comparison)

    candidate = next((entry for entry in ranked if entry.verdict in _UNDECIDED), None)
    if candidate is None:
        if any(entry.verdict == "same" for entry in ranked):
            text = f"No arm beats {name} in {metric} by {100 * comparison.min_effect:g}% or more."
        else:
            runner_up = f"{percent(ranked[0].ratio)} in {ranked[0].arm.name}, the next best"
            text = f"{name} wins: {metric} is {runner_up}."
        return text + _doubts_about(baseline, comparison)

    change = f"{metric} is {percent(candidate.ratio)} in {candidate.arm.name} against {name}"
    if candidate.verdict == "inconclusive":
        return f"No winner: {change}, which may be noise or too small to matter. Add repeats."
    identical = [entry.arm.name for entry in (baseline, candidate) if entry.identical_repeats]
    if identical:
        return (
            f"{change}, but there is no verdict: the repeats of {' and '.join(identical)} are "
            "identical, so they are one sample. Make them differ, for example with a new seed each."
        )
    return f"{change}, but one run gives no verdict. Add repeats=5."


def _are_tied(winner: Entry, other: Entry, comparison: Comparison) -> bool:
    """Return whether two arms are too close to rank.

    Each arm is tested only against the baseline, so this goes by their ratios and intervals.
    """
    ours, theirs = winner.interval, other.interval
    overlap = bool(ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1])
    return overlap or abs(winner.ratio / other.ratio - 1) < comparison.min_effect


def _doubts_about(winner: Entry, comparison: Comparison) -> str:
    """Name the undecided arms that may be better than the winner, and any failure of its own."""
    rivals = []
    for entry in comparison.entries[1:]:
        looks_better = comparison.loss(entry.ratio) < comparison.loss(winner.ratio)
        is_undecided = entry.arm.good and entry.verdict in _UNDECIDED
        if is_undecided and (looks_better or not entry.difference):
            rivals.append(entry.arm.name)
    text = f" No verdict on {listing(rivals)}, which may be better." if rivals else ""
    if winner.arm.outcome != "ok":
        text += f" But {winner.arm.name} has a run that is not ok: {winner.arm.outcome}."
    return text


def _change_line(change: Change, unit: str = "") -> str:
    values = f"{cell(change.before)} to {cell(change.after)}{unit}"
    return f"{change.subject}: {percent(change.ratio)} ({values})"


def details(comparison: Comparison) -> dict[str, list[str]]:
    """Return a section for each arm, by heading: its best and worst shapes, or its counters."""
    sections = {}
    for entry in comparison.entries:
        if not (entry.changes and entry.against):
            continue
        changes, pair = entry.changes, f"{entry.arm.name} against {entry.against.name}"
        if comparison.metric == BY_SHAPE:
            ends = dict.fromkeys(changes[:_SHAPES_AT_EACH_END] + changes[-_SHAPES_AT_EACH_END:])
            heading = f"{pair}: the best and the worst of {len(changes)} common shapes"
            sections[heading] = [_change_line(change, " us") for change in ends]
        else:
            lines = [_change_line(change) for change in changes if change.ratio != 1]
            sections[f"{pair}: the largest changes"] = lines[:_MAX_COUNTERS]
    return sections


def findings(comparison: Comparison) -> list[str]:
    """Return the findings about several arms, and then each arm's own.

    Most arms have a finding about their memory. Only that of the arm that used the most is kept,
    and not even that if there is an estimate of the largest batch.
    """
    lines = [finding.text for finding in comparison.findings]
    arms = comparison.arms
    fullest = max(arms, key=lambda a: a.metrics.get("gpu/peak_memory_pct", 0) if a.good else 0)
    has_estimate = any(finding.name == "largest_batch" for finding in comparison.findings)
    for arm in arms:
        prefix = f"{arm.name}: " if len(arms) > 1 else ""
        texts = {name: text for run in arm.runs for name, text in run.findings.items()}
        memory = texts.pop("memory", None)
        lines += [prefix + text for text in texts.values()]
        if memory and arm is fullest and not has_estimate:
            lines.append(prefix + memory)
    return lines
