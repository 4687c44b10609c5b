"""Find the reasons why arms are not comparable. With any of them, a comparison has no winner."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from mltrace.comparison import work
from mltrace.comparison.arms import Arm
from mltrace.comparison.view import without_pauses
from mltrace.comparison.work import Change, Effect
from mltrace.formats.observer import StepKind
from mltrace.record import tag_names
from mltrace.record.catalogue import in_words
from mltrace.record.run import Run
from mltrace.wording import listing

# A file's time may lie this long after the end of the job that wrote it, as on a file server.
_SAVE_SLACK_S = 2.0
# For each metric that mltrace may choose by itself: the changes that it does not allow for.
_BLIND_TO: dict[str, set[Effect]] = {
    "tokens_per_s": set(),
    "samples_per_s": {Effect.SAMPLE_SIZE},
    "step_time_s": {Effect.SAMPLES_PER_STEP, Effect.SAMPLE_SIZE, Effect.UNKNOWN},
    "wall_s": set(Effect),
    "client_s": set(Effect),
}
# For each rate: its count in a step, and the tag that says where that count is from.
_COUNTS = {
    "tokens_per_s": ("tokens_per_step", tag_names.TOKENS_PER_STEP_FROM),
    "samples_per_s": ("samples_per_step", tag_names.SAMPLES_PER_STEP_FROM),
}


class Kind(StrEnum):
    WORK = "work"
    PARTIAL = "partial"
    UNTIMED = "untimed"
    LOADED = "loaded"


class Confounder(NamedTuple):
    """Why some arms get no verdict, and how to get one."""

    kind: Kind
    arms: list[Arm]
    # These words can follow "No winner: ".
    reason: str
    remedy: str


def _if_same_work(metric: str) -> str:
    return f"rank by {metric} anyway with compare.metric={metric} (--metric in `mltrace compare`)"


def _ignored_by_count(
    baseline: Arm, arm: Arm, changes: Sequence[Change], rate: str
) -> list[Change]:
    """Return what may change the batch, if a count from the config stays the same."""
    count, source_tag = _COUNTS[rate]
    counts = {each.metrics.get(count) for each in (baseline, arm)}
    sources = {each.tags.get(source_tag) for each in (baseline, arm)}
    if len(counts) > 1 or sources.isdisjoint(tag_names.FROM_CONFIG):
        return []
    sizes = (Effect.SAMPLES_PER_STEP, Effect.SAMPLE_SIZE)[: 1 + (rate == "tokens_per_s")]
    of_batch = [change for change in changes if change.effect in sizes]
    # A smaller batch with more accumulation or more processes can give the same count.
    rises = {int(c.after) > int(c.before) for c in of_batch if (c.before + c.after).isdecimal()}
    unknown = [change for change in changes if change.effect is Effect.UNKNOWN]
    return unknown if len(rises) > 1 else of_batch + unknown


def _work_confounder(arms: list[Arm], changes: list[Change], metric: str) -> Confounder:
    names, effects = listing(c.name for c in changes), {c.effect for c in changes}
    anyway, plain = _if_same_work(metric), without_pauses(metric)
    words = f"the {in_words(metric)}" if plain not in _COUNTS else "a rate of samples"
    count, _ = _COUNTS.get(plain, _COUNTS["samples_per_s"])
    if metric in ("wall_s", "client_s"):
        reason = f"{names} may change how much work a run does, which {words} does not show"
        remedy = "Make the job print its steps, and set samples_per_step. If the work is the same, "
    elif Effect.SAMPLE_SIZE in effects and plain != "tokens_per_s":
        reason = f"{names} may change the size of a sample, which {words} does not show"
        remedy = (
            "Give each arm its tokens or pixels in a step as tokens_per_step. If the size does not "
            "matter, "
        )
    else:
        keys = [c.name for c in changes if c.name.startswith(("args.", "vars.", "env."))]
        example = f", as in '{count}=${{{keys[0]}}}' if that is the count" if keys else ""
        reason = f"{names} may change the samples in a step, " + (
            "and their number is not known"
            if plain == "step_time_s"
            else f"but {count} is the same in each arm"
        )
        remedy = f"Give each arm its own {count}{example}. If the work is the same, "
    return Confounder(Kind.WORK, arms, reason, f"{remedy}{anyway}.")


def of_work(pairs: Sequence[tuple[Arm, Arm]], metric: str) -> Iterator[Confounder]:
    """Find the arms that may do other work than their baselines, in a way that the metric hides."""
    found, plain = {}, without_pauses(metric)
    for baseline, arm in pairs if plain in _BLIND_TO else ():
        clocks = {each.tags.get(tag_names.STEP_TIME_FROM) for each in (baseline, arm)}
        times_training = (
            clocks <= {StepKind.OPTIMIZER, StepKind.BACKWARD}
            and Effect.STEPS not in _BLIND_TO[plain]
        )
        changes = list(work.changes(baseline.config, arm.config, times_training))
        hidden = [change for change in changes if change.effect in _BLIND_TO[plain]]
        if plain in _COUNTS:
            hidden += _ignored_by_count(baseline, arm, changes, plain)
        if hidden:
            found[arm] = hidden
    if found:
        yield _work_confounder(list(found), [c for each in found.values() for c in each], metric)


def of_missing_counts(arms: Sequence[Arm], metric: str) -> Iterator[Confounder]:
    """Find the arms that were timed, but that lack the count of work which the others have."""
    uncounted = [a for a in arms if a.values("step_time_s") and not a.runs_with(metric)]
    if metric in _COUNTS and uncounted:
        (count, _), unit = _COUNTS[metric], metric.removesuffix("_per_s")
        reason = f"the {unit} in a step are not known in {listing(a.name for a in uncounted)}"
        remedy = f"Set {count}. If the work is the same, {_if_same_work('step_time_s')}."
        yield Confounder(Kind.WORK, uncounted, reason, remedy)


def of_kinds_of_step(pairs: Sequence[tuple[Arm, Arm]], metric: str) -> Iterator[Confounder]:
    """Find the arms in which the observer took something else for a step than in the baseline."""

    def kinds(*arms: Arm) -> set[str | None]:
        return {arm.tags.get(tag_names.STEP_TIME_FROM) for arm in arms} & set(StepKind)

    others = [arm for baseline, arm in pairs if len(kinds(baseline, arm)) > 1]
    if others and without_pauses(metric) == "step_time_s":
        reason = f"a step is not the same thing in {listing(arm.name for arm in others)}"
        yield Confounder(Kind.WORK, others, reason, "Set step_on, or samples_per_step.")


def of_partial_values(arms: Sequence[Arm], metric: str) -> Iterator[Confounder]:
    """Find the arms that have the metric in only some of their runs."""
    partial = [arm for arm in arms if arm.is_partial(metric)]
    if partial:
        counts = (f"{a.runs_with(metric)} of the {len(a.good)} runs of {a.name}" for a in partial)
        lacking = next(run for run in partial[0].good if metric not in run.metrics)
        remedy = (
            f"Those may be the slowest or the fastest. `mltrace show {lacking.id}` says why that "
            "run has none. Fix the cause, and run the sweep again."
        )
        yield Confounder(Kind.PARTIAL, partial, f"{metric} is in only {listing(counts)}", remedy)


def of_untimed_arms(pairs: Sequence[tuple[Arm, Arm]], arms: Sequence[Arm]) -> Iterator[Confounder]:
    """Find the arms that ran well, but have no step time. The fastest is the likeliest to."""
    untimed = [arm for arm in arms if arm.good and not arm.runs_with("step_time_s")]
    if untimed and any(baseline is not arm for baseline, arm in pairs):
        reason = f"{listing(arm.name for arm in untimed)} was not timed, and may be the fastest"
        remedy = f"`mltrace show {untimed[0].good[0].id}` says why. Fix that, and sweep again."
        yield Confounder(Kind.UNTIMED, untimed, reason, remedy)


def _times(run: Run, tag: str) -> dict[str, float]:
    """Return the Unix times in a tag that holds JSON. Anybody can edit a tag in a store."""
    with suppress(ValueError, TypeError, AttributeError):
        return {key: float(time) for key, time in json.loads(run.tags.get(tag, "{}")).items()}
    return {}


def _may_have_saved(run: Run, time: float, runs: Sequence[Run]) -> bool:
    span = _times(run, tag_names.WORK_SPAN)
    start, end = span.get("start", math.inf), span.get("end", -math.inf)
    # The next run may write files of its own as soon as it starts.
    is_within = start <= time <= end + _SAVE_SLACK_S
    return is_within and not any(end < other.created <= time for other in runs)


def of_loaded_files(arms: Sequence[Arm], runs: Sequence[Run]) -> Iterator[Confounder]:
    """Find the arms with a run that loaded what another run saved, even one that is left out."""
    loads = [
        (arm, run, path, saver)
        for arm in arms
        for run in arm.good
        for path, time in _times(run, tag_names.LOADED).items()
        for saver in runs
        if saver.id != run.id and _may_have_saved(saver, time, runs)
    ]
    if loads:
        _, run, path, saver = loads[0]
        reason = f"{run.id} ({run.name}) loaded {path}, which {saver.id} ({saver.name}) had saved"
        others = len({loader.id for _, loader, _, _ in loads}) - 1
        if others:
            reason += f", and {others} more {'runs' if others > 1 else 'run'} did likewise"
        remedy = (
            "A run that resumes from another does different work. Pass the output path as a flag, "
            "such as args.output_dir, which gives each run its own folder."
        )
        yield Confounder(Kind.LOADED, list(dict.fromkeys(a for a, *_ in loads)), reason, remedy)
