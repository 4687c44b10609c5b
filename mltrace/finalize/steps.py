"""Derive a run's series, summary and artifacts from its evidence, and mark the run final.

This works on finished, dead and imported runs alike, and may be killed and repeated at any point.
It runs as a process of its own, so that the measuring process never loads its heavy libraries.
"""

import csv
import json
import resource
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.gpu.bulk_series import BulkTimeSeries
from mltrace.analysis.part import presentable
from mltrace.analysis.series import StepSeries, in_batches, time_series
from mltrace.analysis.training import Training
from mltrace.errors import UsageError, describe
from mltrace.finalize import repair, reports
from mltrace.finalize.collector import LIVE_STAGES, Stage
from mltrace.finalize.collectors import collect
from mltrace.finalize.evidence import Evidence
from mltrace.finalize.nodes import OtherNodes
from mltrace.formats.logs.observations import CSV_COLUMNS, Observation, ProfileLine, Readings
from mltrace.imports import lean_analysis
from mltrace.record import manifest
from mltrace.record.arrivals import TimedLog
from mltrace.record.artifacts import Artifacts
from mltrace.record.causes import Cause, CauseKind
from mltrace.record.files import replacing, write_json
from mltrace.record.journal import History, Journal, Started, read_history
from mltrace.record.model import Place, Result
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor
from mltrace.record.stored_result import as_json
from mltrace.report.log_text import publish_log


def finalize(run: RunDir) -> Result:
    """Make the run final, unless it is already, and return its result."""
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
            result = presentable(_derive_result(run, history, journal, redactor), redactor)
        publish_log(run.log, run.artifacts.log(run.header.kind), redactor)
        publish_log(run.client_log, run.artifacts.client_log, redactor)
        write_json(run.artifacts.summary, {"started": run.header.created, **as_json(result)})
        result = reports.write(run, history, result).added_to(result)
        manifest.write(run.artifacts)
        result = repair.sealed(run, result)
        run.commit(result)
        shutil.rmtree(run.preview.root, ignore_errors=True)
        return result


def _derive_result(run: RunDir, history: History, journal: Journal, redactor: Redactor) -> Result:
    """Read the evidence, run the collectors, and add the series that the journal lacks."""
    if history.started is None and run.log.exists() and run.log.stat().st_size:
        # mltrace died in the moment between starting the job and recording that.
        history.started = Started(run.header.created)
        journal.write(history.started)
    others = None
    place = Place.of(run.header.tags)
    if place and place.rank == 0 and history.started:
        others = OtherNodes(run, place, redactor)
        others.copy_evidence(history)
    reporter = others.reporting_node() if others else run

    def read_log(training: Training) -> None:
        if history.started:
            observations = training.read(TimedLog(reporter.log, reporter.arrivals).read_rest())
            _derive_series(run, _save_readings(observations, run.artifacts), history, journal)

    own_log = others.own_log if others else None
    evidence = Evidence(run, history, redactor, run.artifacts, read_log, own_log)
    if history.started:
        for stage in [Stage.IMPORTED] if run.header.hints.imported else LIVE_STAGES:
            collect(evidence, stage)
    if others:
        evidence.result = others.conclude(evidence.result)
    collect(evidence, Stage.FINAL)
    # An earlier attempt may have written some of the collectors' points.
    for event in in_batches(p for p in evidence.points if (p.key, p.step) not in history.logged):
        journal.write(event)
    if history.ended is None and run.damaged_journal.exists():
        cause = Cause(CauseKind.UNKNOWN_END, "its damaged journal does not say how the job ended")
        return replace(evidence.result, cause=cause)
    return evidence.result


def _derive_series(
    run: RunDir, observations: Iterable[Observation], history: History, journal: Journal
) -> None:
    """Write the points of the log and of the samples that are not in the journal yet."""
    assert history.started is not None
    steps = StepSeries(history, history.started.time)
    sources = [in_batches(steps.points(observations)), in_batches(steps.close())]
    for series in time_series(run, history, BulkTimeSeries):
        sources += [series.advance(), series.close()]
    for source in sources:
        try:
            for event in source:
                journal.write(event)
        except OSError:
            raise
        except Exception as error:
            history.notes.append(f"A fault in deriving a series ({describe(error)}) cut it short.")


def _save_readings(log: Iterable[Observation], artifacts: Artifacts) -> Iterator[Observation]:
    """Pass a log's observations on, while saving every reading and profile line as an artifact."""
    types_found = set()
    with (
        replacing(artifacts.series) as series_path,
        replacing(artifacts.profile) as profile_path,
        series_path.open("w", newline="", encoding="utf-8") as series,
        profile_path.open("w", encoding="utf-8") as profile,
    ):
        rows = csv.writer(series)
        rows.writerow(CSV_COLUMNS)
        for observation in log:
            types_found.add(type(observation))
            if isinstance(observation, Readings):
                rows.writerows(observation.rows())
            elif isinstance(observation, ProfileLine):
                profile.write(observation.text + "\n")
            yield observation
    if Readings not in types_found:
        artifacts.series.unlink()
    if ProfileLine not in types_found:
        artifacts.profile.unlink()


def _serve() -> None:
    """Finalize each run that a line of standard input names, as `sweep.finalizer` asks."""
    for line in sys.stdin:
        finalize(RunDir(Path(json.loads(line))))
        print("finalized", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, flush=True)


if __name__ == "__main__":
    try:
        with lean_analysis():
            finalize(RunDir(Path(sys.argv[1]))) if sys.argv[1:] else _serve()
    except (OSError, UsageError) as failure:
        sys.exit(describe(failure))
