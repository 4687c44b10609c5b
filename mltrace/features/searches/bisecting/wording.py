"""Put what a bisection found into sentences. The first is the headline."""

from collections.abc import Callable

from mltrace.comparison import caveats
from mltrace.comparison.arms import group
from mltrace.features.searches.bisecting.bisection import Finding, Slowdown
from mltrace.record.catalogue import better_direction, in_words, is_speed
from mltrace.record.run import Run


def _words(metric: str) -> tuple[str, str]:
    """Return the adjective for a poor value of the metric, and its comparative."""
    return ("slow", "slower") if is_speed(metric, better_direction(metric)) else ("bad", "worse")


def _amount(slowdown: Slowdown, metric: str) -> str:
    low, high = slowdown.interval
    slow, _ = _words(metric)
    return (
        f"{slowdown.new[:8]} is {slowdown.ratio:.3f} times as {slow} as {slowdown.old[:8]} "
        f"(95% interval: {low:.3f} to {high:.3f})"
    )


def failure(commit: str, run: Run | None, metric: str) -> list[str]:
    """Say why the last run of a commit gave no value."""
    if run is None:
        return [f"No commit is blamed: no run of {commit[:8]} was recorded."]
    (arm,) = group([[run]])
    advice = "Fix the cause, or choose another commit."
    if arm.good:
        advice = "Choose what to compare with compare.metric=NAME."
    evidence = caveats.evidence_for_no_value(arm, metric) if arm.good else str(run.cause or "")
    headline = f"No commit is blamed: {caveats.why_no_value(arm, metric)}."
    return [headline, *([f"{evidence.rstrip('.')}."] if evidence else []), advice]


def no_candidate(finding: Finding, metric: str, min_effect: float, rounds: int) -> list[str]:
    """Say why the search has arrived at no commit, although the ends were measured."""
    assert finding.ends
    measured = f"By {in_words(metric)}, {_amount(finding.ends, metric)}."
    advice = f"To measure more closely, add repeats={2 * rounds}."
    if finding.step:
        return [
            "No commit is blamed: the ends differ, but no single commit was confirmed.",
            measured,
            f"Where the search ended, {_amount(finding.step, metric)}.",
            f"The difference may be spread over many commits. {advice}",
        ]
    if finding.ends.verdict == "better":
        return ["No commit is blamed: BAD is better than GOOD.", measured]
    if finding.ends.verdict == "same":
        return [
            f"No commit is blamed: the ends differ by less than {100 * min_effect:g}%.",
            measured,
        ]
    return ["No commit is blamed: the ends differ by no more than noise.", measured, advice]


def blame(
    finding: Finding, metric: str, min_effect: float, describe: Callable[[str], str]
) -> list[str]:
    """Name the culprit or the candidates, and say if there is more to find."""
    ends, step = finding.ends, finding.step
    assert ends and step
    names = ", ".join(map(describe, finding.candidates))
    _, slower = _words(metric)
    sentences = [f"Commit {names} made the job {slower}."]
    if not finding.culprit:
        sentences = [
            f"No commit is blamed: the change came with one of {names}.",
            "Only the last of them runs, so they cannot be told apart.",
        ]
    sentences.append(f"By {in_words(metric)}, {_amount(step, metric)}.")
    if step.interval[1] < ends.interval[0] and ends.ratio / step.ratio > 1 + min_effect:
        ranges = [(ends.old, step.old), (step.new, ends.new)]
        others = " and ".join(f"`{old[:8]} {new[:8]}`" for old, new in ranges if old != new)
        sentences.append(f"That is only a part of the difference, as {_amount(ends, metric)}.")
        sentences += [f"To find the rest, bisect {others}."] if others else []
    return sentences
