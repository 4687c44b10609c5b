"""Explain what limits a comparison: arms without a value, and arms that are not comparable."""

import re
from collections.abc import Collection, Iterator, Sequence

from mltrace.comparison.arms import (
    CODE_LABELS,
    Arm,
    differing_keys,
    explained_labels,
    labelled_tags,
    shorten_hash,
)
from mltrace.comparison.view import NotableTag, all_views
from mltrace.record import tag_names
from mltrace.record.catalogue import in_words
from mltrace.record.model import Outcome
from mltrace.record.notes import Note
from mltrace.record.run import NAMES, Run
from mltrace.record.stored_result import notes_in
from mltrace.wording import listing

# These metrics are measured over the steady phase, so they are missing whenever the step time is.
_NEEDS_STEP_TIME = re.compile(r"^(samples|tokens)_.*per_s$|per_sample$|steady|^warmup_s$")
# The findings that put a run's figures in doubt, with the words for the warning.
DISTURBANCES = {
    "throttled": "was throttled",
    "shared": "shared its GPU with another process",
    "busy_host": "had a busy host",
    "suspended": "was suspended",
}


def peaks_are_comparable(runs: Sequence[Run]) -> bool:
    """Return whether all runs or none evaluated. Under `until`, only a fast one may get so far."""
    return len({"paused/evaluation_s" in run.metrics for run in runs}) < 2


def why_no_value(arm: Arm, metric: str) -> str:
    """Return a short sentence, without its full stop, such as "bs=64 ended as oom"."""
    if arm.outcome not in list(Outcome) and not arm.good:
        return f"{arm.name} has no result yet"
    if not arm.good:
        return f"{arm.name} ended as {arm.outcome}"
    if arm.is_partial(metric):
        return f"{arm.name} has a {metric} in only {arm.runs_with(metric)} of {len(arm.good)} runs"
    if metric in arm.metrics and not arm.values(metric):
        return f"{arm.name} has a {metric} of 0 or less"
    return f"{arm.name} has no {metric}"


def evidence_for_no_value(arm: Arm, metric: str) -> str:
    """Return the cause of the arm's failure, or its notes on the metric, or else ""."""
    if not arm.good:
        failed = next((run for run in arm.runs if run.cause), None)
        return f"Its outcome is {failed.outcome}: {failed.cause}" if failed else ""
    if metric in arm.metrics:
        return ""
    run = next(run for run in arm.good if metric not in run.metrics)
    if "step_time_s" not in run.metrics and _NEEDS_STEP_TIME.search(metric):
        metric = "step_time_s"
    return " ".join(note for note in notes_of(run) if metric in note.metrics)


def notes_of(run: Run) -> list[Note]:
    try:
        return notes_in(run.read_json(NAMES.summary))
    except (ValueError, KeyError, TypeError):
        # A damaged summary costs only this explanation, and not the comparison.
        return []


def package_changes(first: Arm, second: Arm) -> str:
    """List the packages that only the first arm has, and those that only the second has."""
    paths = [arm.runs[0].artifact(NAMES.packages) for arm in (first, second)]
    before, after = (set(path.read_text().splitlines()) if path else set() for path in paths)
    if not (before and after):
        return "a list of packages is missing"
    removed, added = listing(sorted(before - after)), listing(sorted(after - before))
    return f"{removed or '-'} against {added or '-'}"


def _swept_keys(arms: Sequence[Arm]) -> set[str]:
    """Return the keys that differ on purpose: within one sweep, or in names such as "bs=32"."""
    swept = {word.partition("=")[0] for arm in arms for word in arm.name.split() if "=" in word}
    for sweep in {arm.runs[0].sweep for arm in arms} - {None}:
        swept.update(differing_keys([arm.config for arm in arms if arm.runs[0].sweep == sweep]))
    return swept


def _unintended_differences(arms: Sequence[Arm], of_code: bool) -> Iterator[str]:
    """Yield a warning for each thing that differs between the arms, apart from the swept keys."""
    notable = [NotableTag(tag_names.HOST, "host")]
    notable += [each for view in all_views() for each in view.notable_tags]
    labels = {each.tag: each.label for each in notable}
    follows_from = {"script hash": "script"} | {each.label: each.follows_from for each in notable}
    facts = {arm: {**arm.environment, **labelled_tags(arm.tags, labels)} for arm in arms}
    swept, explained = _swept_keys(arms), CODE_LABELS if of_code else explained_labels(arms)
    for label in differing_keys(list(facts.values())):
        if follows_from.get(label) in swept or label in explained:
            continue
        first_arm_with: dict[str, Arm] = {}
        for arm in arms:
            first_arm_with.setdefault(facts[arm].get(label, "none"), arm)
        if label == "packages":
            first, second, *_ = first_arm_with.values()
            detail = f"{first.name} and {second.name}: {package_changes(first, second)}"
        else:
            detail = listing(f"{shorten_hash(v)} ({arm.name})" for v, arm in first_arm_with.items())
        yield f"The arms differ in {label}: {detail}."
    keys = [key for key in differing_keys([arm.config for arm in arms]) if key not in swept]
    if keys:
        yield f"The arms' configs differ in {listing(keys)}."


def _where(names: Collection[str], arms: Sequence[Arm]) -> str:
    return "every arm" if len(names) == len(arms) > 2 else listing(names)


def disturbance_warnings(arms: Sequence[Arm]) -> Iterator[str]:
    """Yield a warning for each kind of disturbance, with the finding of one run as evidence."""
    if len(arms) < 2:
        return
    for finding, words in DISTURBANCES.items():
        texts = {a.name: r.findings[finding] for a in arms for r in a.runs if finding in r.findings}
        if texts:
            name, text = next(iter(texts.items()))
            example = f"In {name}: {text}" if len(texts) > 1 else text
            yield f"A run {words}, in {_where(texts, arms)}. {example}"


def outlier_warnings(arms: Sequence[Arm], metric: str) -> Iterator[str]:
    for arm in arms:
        if run := arm.outlier:
            ratio = run.metrics[metric] / arm.metrics[metric]
            yield (
                f"Run {run.id} of {arm.name} is left out of the figures: it was "
                f"{max(ratio, 1 / ratio):,.1f} times as slow as the other repeats, which agree."
            )


def disturbances(*arms: Arm) -> list[str]:
    """Return a clause for each kind of disturbance in the counted runs."""
    clauses = []
    for kind, words in DISTURBANCES.items():
        if names := [a.name for a in arms if any(kind in run.findings for run in a.good)]:
            clauses.append(f"a run {words} in {_where(names, arms)}")
    outliers = listing(arm.name for arm in arms if arm.outlier)
    return clauses + [f"a far slower repeat of {outliers} is left out"] * bool(outliers)


def not_started(sweep: Run) -> Iterator[str]:
    """Yield a sentence if a sweep's own run shows that it ended before all its jobs started."""
    count = sweep.cause.not_started if sweep.cause else None
    if sweep.outcome == Outcome.INTERRUPTED and count and count > 0:
        runs = "1 run" if count == 1 else f"{count} runs"
        yield f"{runs} never started, because sweep {sweep.id} was interrupted."
    elif sweep.outcome in (Outcome.LOST, Outcome.INTERRUPTED, Outcome.TIMEOUT) and count is None:
        yield f"Sweep {sweep.id} was cut short, so some of its runs may never have started."


def comparability_warnings(arms: Sequence[Arm], metric: str, of_code: bool) -> Iterator[str]:
    """Yield a warning for each reason why comparing these arms on the metric may mislead."""
    if len(arms) < 2:
        return
    yield from _unintended_differences(arms, of_code)
    for view in all_views():
        yield from view.warnings(arms)
    profiled = [f"{arm.name} ({arm.profiler})" for arm in arms if arm.profiler]
    if profiled and not any(metric.startswith(view.undistorted) for view in all_views()):
        yield f"These arms ran under a profiler, which distorts their times: {listing(profiled)}."
    zeros = [a.name for a in arms if a.good and metric in a.metrics and not a.values(metric)]
    if zeros:
        yield f"A run's {metric} is 0 or less, which gives no ratio, in {listing(zeros)}."
    batch_sizes = {arm.metrics.get("samples_per_step") or arm.config.get("bs") for arm in arms}
    if metric in ("step_time_s", "step_time_with_pauses_s", "wall_s") and len(batch_sizes) > 1:
        yield f"The batch sizes differ, so a lower {in_words(metric)} does not mean a faster job."
