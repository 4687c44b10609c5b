"""The collectors of a training's steps."""

import json
import math
import re
from dataclasses import replace

from mltrace.analysis.part import Part, without
from mltrace.features.training import findings, log_clock, logged_series, speed
from mltrace.features.training.step_on import AUTO
from mltrace.finalize.collector import STEPPED, Collector, Stage
from mltrace.finalize.evidence import Evidence
from mltrace.record import tag_names
from mltrace.record.model import Outcome
from mltrace.record.notes import Note, NoteKind, why_no

_MAX_LOADED_FILES = 5
_ENDED_EARLY = "No step_time_s: the job ended before it had shown a steady pace."
_UNSEEN = (
    "step_on={} did not happen twice. A function must be defined at the top of a module or of a "
    "class, and be called from Python by that name."
)
_KEPT_OUT = (
    "The observer did not get into the job, so only its log can show steps. It cannot enter "
    "`python -I`, a container, or a process whose PYTHONPATH was replaced."
)
_NAME_THE_STEP = "Or name the Python function that makes a step with step_on."
_PRECISION = "After {:.0f} s of steady steps, step_time_s was known to within {:.1%}."
_LONGEST_EXIT_S = 4.0
_PRELUDE = (
    "No step_time_s: the job spent longer on other work after its loop than in it. To time the "
    "loop anyway, set step_on."
)
_NO_STEPS = (
    "The job exited with status 0, but its log shows no training step, so it may not have trained. "
    "Read the log. If it did train, describe its lines with patterns.NAME=REGEX."
)


def _observer_saw_steps(evidence: Evidence) -> bool:
    return any(process.steps for process in evidence.processes)


def _has_trained(evidence: Evidence) -> bool:
    return evidence.training.shows_a_step or _observer_saw_steps(evidence)


def _notes_on_steps(evidence: Evidence, found: Part) -> list[str]:
    log = evidence.training.log
    if evidence.result.outcome in (Outcome.OK, Outcome.DIVERGED) or found.steady:
        notes: list[str] = []
        for note in map(Note.of, log.notes):
            if note.kind != NoteKind.UNKNOWN_FORMAT or not evidence.run.observer.exists():
                notes.append(note)
            elif not _observer_saw_steps(evidence):
                command = evidence.run.artifacts.command
                is_python = command.exists() and re.search(rb"python|\.py\b", command.read_bytes())
                notes.append(note.reworded(f"{note} {_NAME_THE_STEP}") if is_python else note)
        if evidence.run.may_be_isolated.exists() and not evidence.processes:
            notes.append(_KEPT_OUT)
        return [*notes, *found.notes]
    # Advice on log formats or on the number of steps does not help a job that has failed.
    if not _has_trained(evidence):
        return log.remarks
    return log.remarks + [
        note.reworded(_ENDED_EARLY) if note.kind == NoteKind.TOO_SHORT else note
        for note in map(Note.of, found.notes)
    ]


def _is_only_a_prelude(evidence: Evidence) -> bool:
    """Return whether the job went on to other work after its loop, for longer than that took."""
    loops = [p.spans for p in evidence.processes if p.spans and p.identity.may_be_prelude]
    if not loops or evidence.result.outcome != Outcome.OK or math.isfinite(evidence.measured_until):
        return False
    first, last = min(spans[0].time for spans in loops), max(spans[-1].time for spans in loops)
    return evidence.result.ended - last > max(last - first, _LONGEST_EXIT_S)


def step_times(evidence: Evidence) -> Part:
    """Time the training steps by the observer's records, or else by when log lines arrived."""
    processes = evidence.processes if evidence.run.observer.exists() else None
    is_prelude = _is_only_a_prelude(evidence)
    found = speed.measure(evidence.training, [] if is_prelude else processes, evidence.started.time)
    if is_prelude and not found.steady:
        found = found.adding({}, why_no("step_time_s", _PRELUDE))
    if tag_names.TIMED_UNDER in evidence.run.header.tags:
        # Such a job is often not a training, and its steps are of no interest.
        return replace(found, tags=without(found.tags, tag_names.FINDING_PREFIX), notes=[])
    notes, params = _notes_on_steps(evidence, found), evidence.run.header.params
    if params.get("step_on", AUTO) != AUTO and not _observer_saw_steps(evidence):
        notes.append(why_no("step_time_s", _UNSEEN.format(params["step_on"])))
    if found.steady and math.isfinite(found.uncertainty):
        found = found.adding({"step_time_error_pct": 100 * found.uncertainty})
        if params.get("until") == "steady" and math.isfinite(evidence.measured_until):
            notes.append(_PRECISION.format(found.metrics["steady_s"], found.uncertainty))
    return replace(found, notes=notes, tags=found.tags | findings.of(found))


def work_span(evidence: Evidence) -> Part:
    """Tag the time in which the job may have saved a checkpoint that a later run loads."""
    observed = [process.spans[0].time for process in evidence.processes if process.spans]
    by_log = log_clock.first_step_time(evidence.training)
    start = min(observed, default=by_log or evidence.started.time)
    span = {"start": start, "end": evidence.result.ended}
    return Part(tags={tag_names.WORK_SPAN: json.dumps(span)})


def loaded_files(evidence: Evidence) -> Part:
    """Tag the newest files that the job read before its first step, and that its sweep changed."""
    # A log gives the first step's time only roughly, but the observer stops recording there.
    first_step = evidence.started.time + evidence.result.metrics.get("startup_s", math.inf)
    halfway = (first_step + evidence.result.ended) / 2
    reads = [one for process in evidence.processes for one in process.loaded]
    early = {(one.modified, one.path) for one in reads if one.time <= halfway}
    newest = sorted(early)[-_MAX_LOADED_FILES:]
    files = {evidence.redactor.text(path): modified for modified, path in newest}
    return Part(tags={tag_names.LOADED: json.dumps(files)} if files else {})


def missing_steps(evidence: Evidence) -> Part:
    """Warn of a training that ended well without showing a single step."""
    if evidence.result.outcome == Outcome.OK and not _has_trained(evidence):
        return Part(tags={f"{tag_names.FINDING_PREFIX}no_steps": _NO_STEPS})
    return Part()


COLLECTORS = [
    Collector("timing the steps", step_times, Stage.TIMED, STEPPED),
    Collector("timing the job's work", work_span, Stage.TIMED, STEPPED),
    Collector("looking for a step", missing_steps, Stage.MEASURED, ("train",)),
    Collector("listing the loaded files", loaded_files, Stage.MEASURED),
    Collector("reading the script's own metrics", logged_series.collect),
]
