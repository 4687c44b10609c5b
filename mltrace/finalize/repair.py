"""Put back what damage has taken from a run directory. Every repair is reported."""

import csv
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from mltrace.analysis.series import StepSeries, in_batches, time_series
from mltrace.formats.logs.observations import Reading
from mltrace.record import manifest, tag_names
from mltrace.record.files import read_lines, replacing
from mltrace.record.journal import (
    Event,
    History,
    Note,
    Points,
    Started,
    Tags,
    append_events,
    parse_event,
    read_history,
)
from mltrace.record.model import Result
from mltrace.record.rundir import RunDir, parse_result
from mltrace.tracking.cursor import Cursor

_NOT_DERIVED = "Tags and notes that were in the damaged part are missing."


def _surviving_events(run: RunDir) -> list[Event]:
    # Damage that took a line's end leaves the next event at the end of the same line.
    lines = (line[max(line.rfind(b'{"event": '), 0) :] for line, _ in read_lines(run.journal))
    return [event for event in map(parse_event, lines) if event]


def _start_time(run: RunDir, events: Iterable[Event]) -> float:
    """Recover when the job started. Uploaded points match derived ones only if this is exact."""
    for event in events:
        if isinstance(event, Points) and event.offsets and event.points:
            # Its step is its second of the run, and its time was rounded down to a millisecond.
            return (event.points[0].time_ms + 0.5) / 1000 - event.points[0].step
    with suppress(OSError, ValueError, IndexError), run.host_samples.open("rb") as samples:
        samples.readline()
        return float(samples.readline().split(b",")[0])
    return run.header.created


def _facts(run: RunDir, events: list[Event]) -> list[Event]:
    """Return the events that are not derived from other files, with a start if that was lost."""
    facts: list[Event] = [event for event in events if not isinstance(event, Points)]
    has_run = run.log.exists() or run.gpu_samples.exists()
    if has_run and not any(isinstance(event, Started) for event in facts):
        facts.insert(0, Started(_start_time(run, events)))
    return facts


def _replace_journal(run: RunDir, events: Iterable[Event]) -> None:
    # Offsets into the old journal mean nothing now. MLflow ignores points that it already has.
    for cursor in Cursor.all_of(run):
        replace(cursor, journal_offset=0, done=False).save(run)
    if run.journal.exists():
        shutil.copyfile(run.journal, run.damaged_journal)
    with replacing(run.journal) as scratch:
        scratch.unlink(missing_ok=True)
        append_events(scratch, events)


def _damage_of_open_journal(run: RunDir) -> str | None:
    # The cursors are read first, because an upload may move them on at any time.
    uploaded = max((cursor.journal_offset for cursor in Cursor.all_of(run)), default=0)
    history = read_history(run.journal)
    if history.damaged_lines:
        return f"had {history.damaged_lines} damaged lines"
    if history.started is None and (history.logged or history.offsets):
        return "had lost its start"
    size = run.journal.stat().st_size if run.journal.exists() else 0
    return "was cut short" if size < uploaded else None


def repair_open_journal(run: RunDir) -> None:
    """Before finalizing: drop the points of a damaged journal, so that all are derived again."""
    damage = _damage_of_open_journal(run)
    if damage is None:
        return
    note = (
        f"The journal {damage}, so the series were derived again from the log and the samples. "
        f"{_NOT_DERIVED}"
    )
    with run.lock("sync"):
        facts = _facts(run, _surviving_events(run))
        _replace_journal(run, [*facts, Note(note), Tags({tag_names.REPAIRED: note})])


def _readings(run: RunDir) -> Iterator[Reading]:
    with run.artifacts.series.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            time = float(row["time"]) if row["time"] else None
            yield Reading(row["key"], float(row["value"]), int(row["step"]), time)


def _derive_points(run: RunDir, started: Started) -> list[Points]:
    history, derived = History(started), list[Points]()
    if manifest.is_intact(run.artifacts, run.artifacts.series):
        steps = StepSeries(history, started.time)
        derived += in_batches(steps.points(_readings(run)))
        derived += in_batches(steps.close())
    for series in time_series(run, history):
        # A sample file may be damaged too.
        with suppress(ValueError, IndexError):
            derived += [*series.advance(), *series.close()]
    return derived


def _derive_journal(run: RunDir) -> list[Event]:
    surviving = _surviving_events(run)
    events = _facts(run, surviving)
    started = next((event for event in events if isinstance(event, Started)), None)
    derived = _derive_points(run, started) if started else []
    keys = {point.key for event in derived for point in event.points}
    # What has no other source, such as an attention curve, is kept as far as it survived.
    for event in surviving:
        if isinstance(event, Points):
            events.append(replace(event, points=[p for p in event.points if p.key not in keys]))
    return [*events, *derived]


def repair_final_journal(run: RunDir) -> str | None:
    """Before uploading, under the run's sync lock. Returns a note if the journal was damaged."""
    result = run.result()
    if result is None or not run.journal_is_damaged(result):
        return None
    copy = run.read_journal_copy()
    if copy is None:
        events = _derive_journal(run)
        note = (
            "The journal was damaged, so the series were derived again from series.csv and the "
            f"samples, as far as those are intact. {_NOT_DERIVED}"
        )
    else:
        events = [event for event in map(parse_event, copy.splitlines()) if event]
        note = "The journal was damaged, and was restored in full from its copy."
    _replace_journal(run, [*events, Note(note), Tags({tag_names.REPAIRED: note})])
    run.commit(replace(result, notes=[*result.notes, note]))
    return note


def restore_result(run: RunDir) -> Result | None:
    """Give a run that was final its deleted result back. Returns None if that is not possible."""
    summary = run.artifacts.summary
    if run.remembers_secrets or not manifest.is_intact(run.artifacts, summary):
        return None
    content = json.loads(summary.read_bytes())
    del content["started"]
    result = parse_result(content)
    seal = {tag_names.MANIFEST_SHA256: manifest.digest(run.artifacts.manifest)}
    note = "result.json was missing, and was restored from summary.json."
    result = replace(result, tags=result.tags | seal, notes=[*result.notes, note])
    run.write_result(result)
    return result
