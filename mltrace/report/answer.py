"""Put a comparison into sentences: which arm won, by how much, and how sure that is."""

from collections import Counter
from collections.abc import Sequence

from mltrace.comparison import losses
from mltrace.comparison.arms import code_change_remarks
from mltrace.comparison.caveats import disturbances, why_no_value
from mltrace.comparison.compare import Comparison, Entry
from mltrace.comparison.confounders import Confounder, Kind
from mltrace.comparison.view import Sameness, all_views
from mltrace.record.catalogue import in_words, is_speed
from mltrace.report.layout import cell, stated
from mltrace.wording import listing

_UNDECIDED = (None, "inconclusive")
# A factor gets more decimals if its interval needs them. A larger one says only that it is huge.
_MAX_DECIMALS, _MAX_FACTOR = 3, 10_000


def _factors(values: Sequence[float]) -> list[str]:
    """Format a factor and its interval, with the decimals that tell 1 and the two ends apart."""
    decimals, apart = 1 if values[0] >= 2 else 2, [1, *(values[1:] or values)]
    while decimals < _MAX_DECIMALS and len({round(v, decimals) for v in apart}) < len(apart):
        decimals += 1
    return [f"{v:,.{decimals}f}" if v < _MAX_FACTOR else f"over {_MAX_FACTOR:,}" for v in values]


def _lead(entry: Entry, comparison: Comparison) -> str:
    """Say how far the better of an arm and its baseline is ahead, with the interval."""
    assert entry.against
    first, second, metric = entry.arm.name, entry.against.name, comparison.metric or ""
    ratios = [entry.ratio, *(entry.interval or ())]
    if comparison.loss(entry.ratio) > 0:
        first, second, ratios = second, first, [1 / ratio for ratio in ratios]
    ratios[1:] = sorted(ratios[1:], key=comparison.loss, reverse=True)
    if is_speed(metric, comparison.better):
        size, *ends = _factors([r if comparison.better == "higher" else 1 / r for r in ratios])
        claim = f"{size} times as fast as"
    else:
        gains = [-comparison.loss(ratio) for ratio in ratios]
        size, *ends = (f"{g:,.1%}" if abs(g) < _MAX_FACTOR else "no limit" for g in gains)
        claim = f"{size} better than"
    interval = f" (95% interval: {' to '.join(ends)})" if ends else ""
    return f"{first} is {claim} {second} in {in_words(metric)}{interval}"


def change_in_words(entry: Entry, comparison: Comparison) -> str:
    """Return words such as "b is 25.0% worse than its baseline in step time"."""
    loss, metric = comparison.loss(entry.ratio), in_words(comparison.metric or "")
    amount = f"{abs(loss):,.1%} {'worse' if loss > 0 else 'better'}"
    return f"{entry.arm.name} is {amount} than its baseline in {metric}"


def answer(comparison: Comparison) -> str | None:
    """Say which arm is the best, or why that is not known. Return None if there is only one arm."""
    parts = sentences(comparison)
    # An answer with a blank line has its own layout.
    return ("\n" if "" in parts else " ").join(parts) or None


def sentences(comparison: Comparison) -> list[str]:
    """Return the answer as its headline, and then the sentences that qualify it."""
    found = comparison.confounders
    if comparison.search_answer:
        # A search's trials are meant to differ in their work, and need not all be timed.
        loaded = _explained("But", [c for c in found if c.kind is Kind.LOADED])
        doubts = loaded + _other_checks(comparison) + _disturbed(comparison)
        # After an answer in paragraphs, they get a paragraph of their own.
        gap = [""] if doubts and "" in comparison.search_answer else []
        return code_change_remarks(comparison.arms) + comparison.search_answer + gap + doubts
    if len(comparison.entries) < 2:
        return _explained("The repeats are not comparable:", found)
    if comparison.paired:
        parts = [_answer_for_pairs(comparison), *_explained("Not comparable:", found)]
    else:
        parts = _explained("No winner:", found) or _answer_for_arms(comparison)
    parts += _other_checks(comparison) + _disturbed(comparison)
    if comparison.passed_over and comparison.ranked:
        reason = why_no_value(comparison.passed_over, comparison.metric or "")
        parts.append(f"The baseline is {comparison.arms[0].name}, because {reason}.")
    return code_change_remarks(comparison.arms) + parts


def _disturbed(comparison: Comparison) -> list[str]:
    clauses = disturbances(*comparison.arms) if comparison.ranked else []
    return [f"Caution: {'; '.join(clauses)}."] if clauses else []


def _explained(opening: str, confounders: Sequence[Confounder]) -> list[str]:
    """Return each reason why arms are not comparable, followed by its remedy."""
    parts: list[str] = []
    for confounder in confounders:
        parts += [f"{'Also,' if parts else opening} {confounder.reason}.", confounder.remedy]
    return parts


def about_one_arm(comparison: Comparison) -> list[str]:
    """Return the headline of a report that compares nothing, and then the rest of a long cause."""
    arm, metric = comparison.arms[0], comparison.metric or ""
    run = arm.representative
    if run.cause:
        return [f"{run.outcome}: {run.cause.text}", *filter(None, [run.cause.detail])]
    for view in all_views():
        if headline := view.headline(run):
            return [f"{run.outcome}. {headline}"]
    if arm.good and metric in arm.metrics:
        mean = f", the mean of {len(arm.good)} runs" if len(arm.good) > 1 else ""
        return [f"{run.outcome}: {stated(metric, arm.metrics[metric])}{mean}"]
    return [run.outcome]


def _answer_for_pairs(comparison: Comparison) -> str:
    """Sum up two sweeps that are compared arm by arm."""
    later = [entry for entry in comparison.entries if not entry.is_baseline]
    counts = Counter(entry.verdict or "without a verdict" for entry in later)
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    comparable = [entry for entry in comparison.ranked if not entry.is_confounded]
    worst = max(comparable, key=lambda entry: comparison.loss(entry.ratio), default=None)
    if worst:
        text += f". At worst, {change_in_words(worst, comparison)}"
    return f"Each arm against the arm of the same name: {text}."


def _why_no_comparison(comparison: Comparison) -> str:
    metric, baseline = comparison.metric, comparison.entries[0]
    good = [arm for arm in comparison.arms if arm.good]
    if comparison.measurement.why_empty and not baseline.difference and len(good) > 1:
        return comparison.measurement.why_empty
    if not good:
        return "no arm has a run that is ok"
    if len(good) == 1:
        return f"only {good[0].name} has a run that is ok"
    if baseline.difference:
        return f"only {baseline.arm.name} has a run that is ok and a {metric} above 0"
    return f"no run that is ok has {f'a {metric} above 0' if metric else 'a steady-state figure'}"


def _answer_for_arms(comparison: Comparison) -> list[str]:
    """Sum up arms that are all compared with the same baseline."""
    baseline, ranked, winner = comparison.entries[0], comparison.ranked, comparison.winner
    metric, name = comparison.metric, baseline.arm.name
    if not ranked:
        return [f"No comparison: {_why_no_comparison(comparison)}."]

    if winner is baseline:
        headline = _lead(ranked[0], comparison) + (
            ", and beats the others too" if ranked[1:] else ""
        )
        return [f"{headline}.", *ranked[0].main_cause(metric), *_doubts_about(baseline, comparison)]
    if winner:
        parts = _with_check(_lead(winner, comparison), winner) + winner.main_cause(metric)
        close = [e.arm.name for e in ranked if e is not winner and _are_tied(winner, e, comparison)]
        if close:
            parts.append(f"It is too close to {listing(close)} to say which is better.")
        return parts + _doubts_about(winner, comparison)

    candidate = next((entry for entry in ranked if entry.verdict in _UNDECIDED), None)
    if candidate is None:
        margin = f"in {in_words(metric or '')} by {100 * comparison.min_effect:g}% or more"
        return [f"No arm beats {name} {margin}.", *_doubts_about(baseline, comparison)]

    change = _lead(candidate, comparison)
    cause = _on_result(candidate, comparison) + candidate.main_cause(metric)
    if candidate.verdict == "inconclusive":
        headline = f"No winner: {change}, which may be noise or too small to matter."
        return [headline, *cause, "Add repeats."]
    identical = [entry.arm.name for entry in (baseline, candidate) if entry.identical_repeats]
    if identical:
        return [
            f"{change}, but there is no verdict: the repeats of {' and '.join(identical)} are "
            "identical, so they are one sample.",
            "Make them differ, for example with a new seed each.",
        ]
    kind = candidate.arm.representative.kind
    if any(kind == view.file_kind for view in all_views()):
        return [f"{change}, but one {kind} gives no verdict.", *cause]
    return [f"{change}, but one run gives no verdict.", *cause, "Add repeats=5."]


def _result_doubt(entry: Entry) -> list[str]:
    """Return a clause on why an arm may not give its baseline's result, and the sentences after."""
    if entry.check and entry.check.is_different:
        return ["it does not compute what the baseline does", entry.check.reason]
    is_same = entry.check and entry.check.verdict is Sameness.SAME
    if entry.against and (worse := losses.clearly_worse(entry.against, entry.arm)):
        figures = f"{cell(worse.loss)} against {cell(worse.baseline_loss)}"
        clause = f"its loss is worse after the same {worse.unit} ({figures})"
        if is_same:
            return [clause, "Its check found no difference, but sees only the first steps."]
        if entry.check:
            return [clause, f"Its check could not decide. {entry.check.reason}"]
        return [f"{clause}, so see with check=true whether it trains the same"]
    return ["its check could not decide", entry.check.reason] if entry.check and not is_same else []


def _with_check(headline: str, winner: Entry) -> list[str]:
    """End the headline, which calls no arm the winner without a doubt that is known."""
    if doubt := _result_doubt(winner):
        return [f"{headline}, but {doubt[0]}.", *doubt[1:]]
    return [f"{headline}, and it computes the same." if winner.check else f"{headline}."]


def _on_result(candidate: Entry, comparison: Comparison) -> list[str]:
    doubt = _result_doubt(candidate) if comparison.loss(candidate.ratio) < 0 else []
    return [f"Also, {doubt[0]}.", *doubt[1:]] if doubt else []


def _other_checks(comparison: Comparison) -> list[str]:
    """Name the arms that compute something else, and the best that is known not to."""
    checks = {entry.arm.name: entry.check for entry in comparison.entries if entry.check}
    if (
        comparison.winner
        and list(checks) == [comparison.winner.arm.name]
        and not comparison.search_answer
    ):
        return []
    by_verdict = {each: [n for n, c in checks.items() if c.verdict is each] for each in Sameness}
    told = [f"{verdict} for {listing(names)}" for verdict, names in by_verdict.items() if names]
    parts = [f"The check says {'; '.join(told)}."] if told else []
    winner, same = comparison.winner, by_verdict[Sameness.SAME]
    best = next(
        (e for e in comparison.ranked if e.verdict == "better" and e.arm.name in same), None
    )
    if winner and best and best is not winner:
        lead = _lead(best, comparison)
        parts.append(f"The best that computes the same is {best.arm.name}: {lead}.")
    return parts


def _are_tied(winner: Entry, other: Entry, comparison: Comparison) -> bool:
    """Return whether two arms are too close to rank.

    Each arm is tested only against the baseline, so this goes by their ratios and intervals.
    """
    ours, theirs = winner.interval, other.interval
    overlap = bool(ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1])
    return overlap or abs(winner.ratio / other.ratio - 1) < comparison.min_effect


def _doubts_about(winner: Entry, comparison: Comparison) -> list[str]:
    """Name the undecided arms that may be better than the winner, and any failure of its own."""
    rivals = []
    for entry in comparison.entries[1:]:
        looks_better = comparison.loss(entry.ratio) < comparison.loss(winner.ratio)
        is_undecided = entry.arm.good and entry.verdict in _UNDECIDED
        if is_undecided and (looks_better or not entry.difference):
            rivals.append(entry.arm.name)
    doubts = [f"No verdict on {listing(rivals)}, which may be better."] if rivals else []
    if winner.arm.outcome != "ok":
        doubts.append(f"But {winner.arm.name} has a run that is not ok: {winner.arm.outcome}.")
    return doubts
