"""Derive a run's series, summary and artifacts from its evidence, and mark it final.

This serves finished, dead and imported runs alike, and may be killed and repeated at any point. It
is a process of its own, so that its libraries never weigh on the one that measures.
"""

import csv
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from mltrace.analysis import imported
from mltrace.analysis.outcome import judge
from mltrace.analysis.part import Part
from mltrace.analysis.series import StepSeries, in_batches, time_series
from mltrace.analysis.summary import presentable, summarise
from mltrace.analysis.training.progress import Training
from mltrace.errors import UsageError, describe
from mltrace.finalize import attention, ncu, repair, reports, serving
from mltrace.finalize.nodes import Others
from mltrace.formats.logs.observations import Observation, ProfileLine, Reading
from mltrace.record import manifest, tag_names
from mltrace.record.arrivals import TimedLog
from mltrace.record.files import replacing, write_json
from mltrace.record.journal import History, Journal, MetricPoint, Started, read_history
from mltrace.record.model import Outcome, Place, Result
from mltrace.record.rundir import Artifacts, RunDir
from mltrace.record.secrets.redact import Redactor


def finalize(run: RunDir) -> Result:
    with run.lock("finalize"):
        result = run.result() or repair.restore_result(run)
        if result:
            run.forget_secrets()
            return result
        if not run.remembers_secrets:
            raise UsageError(
                f"{run.raw}/secrets.json is missing, so the log cannot be masked. Write the job's "
                "secret values there as a JSON list, or [] if it had none."
            )
        redactor = run.redactor()
        repair.repair_open_journal(run)
        with closing(Journal(run.journal)) as journal:
            history = read_history(run.journal)
            result = _summarise(run, history, journal, redactor)
            if history.ended is None and run.damaged_journal.exists():
                result = replace(result, cause="its damaged journal does not say how the job ended")
            for part in _parts(run, result.outcome, redactor):
                result = part.added_to(result)
                _add_curves(part, result.ended, history, journal)
        result = presentable(result, redactor)
        _publish_log(run.log, run.artifacts.log(run.header.kind), redactor)
        _publish_log(run.client_log, run.artifacts.client_log, redactor)
        write_json(run.artifacts.summary, {"started": run.header.created, **asdict(result)})
        result = _with_report(run, history, result)
        manifest.write(run.artifacts)
        # With this in the store, a manifest that was rewritten to match is found out too.
        seal = {tag_names.MANIFEST_SHA256: manifest.digest(run.artifacts.manifest)}
        result = replace(result, tags=result.tags | seal)
        run.commit(result)
        shutil.rmtree(run.preview.root, ignore_errors=True)
        return result


def _summarise(run: RunDir, history: History, journal: Journal, redactor: Redactor) -> Result:
    if history.started is None and run.log.exists() and run.log.stat().st_size:
        # mltrace died in the moment between starting the job and noting that.
        history.started = Started(run.header.created)
        journal.write(history.started)
    place, logged, training = Place.of(run.header.tags), run, Training(run.header.hints, redactor)
    if others := (Others(run, place) if place and place.rank == 0 and history.started else None):
        others.take_in(history)
        own = Training(run.header.hints, redactor)
        observations = own.read(TimedLog(run.log, run.arrivals).read_rest())
        if not sum(isinstance(seen, Reading) for seen in observations):
            logged = others.with_steps() or run
    _derive_series(run, logged, history, training, journal)
    summary = imported.summarise if run.header.hints.imported else summarise
    result = summary(run, history, training, run.artifacts.telemetry)
    if others:
        outcome, cause = judge(run, history.ended, own)
        result = others.conclude(replace(result, outcome=outcome, cause=cause))
    return result


def _derive_series(
    run: RunDir, logged: RunDir, history: History, training: Training, journal: Journal
) -> None:
    """`logged` has the log that reports on the training."""
    if history.started is None:
        return
    steps = StepSeries(history, history.started.time)
    observations = training.read(TimedLog(logged.log, logged.arrivals).read_rest())
    sources = [in_batches(steps.points(_kept(observations, run.artifacts)))]
    sources.append(in_batches(steps.close()))
    for series in time_series(run, history):
        sources += [series.advance(), series.close()]
    for source in sources:
        try:
            for event in source:
                journal.write(event)
        except OSError:
            raise
        except Exception as error:
            history.notes.append(f"A fault in deriving a series ({describe(error)}) cut it short.")


def _kept(observations: Iterable[Observation], artifacts: Artifacts) -> Iterator[Observation]:
    """Pass the observations on, keeping every reading and profile line in an artifact."""
    kinds = set()
    with (
        replacing(artifacts.series) as series_path,
        replacing(artifacts.profile) as profile_path,
        series_path.open("w", newline="", encoding="utf-8") as series,
        profile_path.open("w", encoding="utf-8") as profile,
    ):
        rows = csv.writer(series)
        rows.writerow(Reading._fields)
        for seen in observations:
            kinds.add(type(seen))
            if isinstance(seen, Reading):
                rows.writerow(seen)
            elif isinstance(seen, ProfileLine):
                profile.write(seen.text + "\n")
            yield seen
    for kind, path in ((Reading, artifacts.series), (ProfileLine, artifacts.profile)):
        if kind not in kinds:
            path.unlink()


def _parts(run: RunDir, outcome: Outcome, redactor: Redactor) -> Iterator[Part]:
    hints = run.header.hints
    if run.header.kind == "serve":
        yield serving.examine(run, redactor, outcome == Outcome.OK)
    if hints.attention:
        yield attention.examine(run, hints.attention, redactor)
    if hints.capture and (hints.imported or run.log.exists()):
        yield ncu.examine(run, hints.capture, redactor)


def _add_curves(part: Part, time: float, history: History, journal: Journal) -> None:
    points = (MetricPoint(key, value, int(time * 1000), step) for key, step, value in part.curves)
    for event in in_batches(p for p in points if (p.key, p.step) not in history.logged):
        journal.write(event)


def _with_report(run: RunDir, history: History, result: Result) -> Result:
    try:
        is_sweep = run.header.is_sweep
        tags = reports.of_sweep(run) if is_sweep else reports.of_run(run, history, result)
    except OSError:
        raise
    except Exception as error:
        return replace(result, notes=[*result.notes, f"No report ({describe(error)})."])
    return replace(result, tags=result.tags | tags)


def _publish_log(log: Path, artifact: Path, redactor: Redactor) -> None:
    if log.exists():
        with replacing(artifact) as scratch, log.open("rb") as source, scratch.open("wb") as target:
            redactor.copy(source, target)


if __name__ == "__main__":
    try:
        finalize(RunDir(Path(sys.argv[1])))
    except (OSError, UsageError) as failure:
        sys.exit(describe(failure))
