"""The gate of `compare --max-regression`."""

from mltrace.comparison.caveats import disturbances
from mltrace.comparison.compare import Comparison
from mltrace.report.answer import change_in_words


def regressions(comparison: Comparison, limit: float) -> list[str]:
    """Return the reasons why --max-regression fails. A missing measurement is one of them."""
    if len(comparison.entries) < 2:
        return ["there is only one arm, so nothing was compared", *comparison.omissions]
    baselines = {entry.against for entry in comparison.entries if entry.against is not entry.arm}
    reasons = [f"{c.reason}. {c.remedy.removesuffix('.')}" for c in comparison.confounders]
    for entry in comparison.entries:
        arm, baseline, change = entry.arm, entry.against, entry.difference
        if baseline is None or (baseline is arm and arm not in baselines):
            reasons.append(f"{arm.name} has no arm of the same name in the other sweep")
        elif arm.outcome != "ok" and not (comparison.paired and arm.outcome == baseline.outcome):
            reasons.append(f"{arm.name} has a run that is not ok: {arm.outcome}")
        elif not (arm.good or baseline.good):
            continue  # An arm that runs out of memory in both sweeps has not regressed.
        elif change is None:
            metric = comparison.metric or "any steady-state figure"
            reasons.append(f"{arm.name} gives no ratio of {metric}")
        elif comparison.loss(change.ratio) > limit and not entry.is_confounded:
            doubt = "" if change.verdict == "worse" else ", though that may be noise"
            doubt += "".join(f", but {clause}" for clause in disturbances(baseline, arm)[:1])
            reasons.append(change_in_words(entry, comparison) + doubt)
        if entry.reference and entry.check and entry.check.is_different:
            reason = entry.check.reason.removesuffix(".")
            reasons.append(
                f"{arm.name} does not compute what {entry.reference.name} does. {reason}"
            )
    return reasons + comparison.omissions
