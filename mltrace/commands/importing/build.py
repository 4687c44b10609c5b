"""Make the run directory of an old run, or of its sweep, ready for finalize.

A directory is filled out of sight and then moved into outputs/. So a kill leaves none that
`mltrace sync` would close with half its evidence.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mltrace.analysis.comparison.arms import in_common
from mltrace.commands.importing import evidence, monitor_files
from mltrace.commands.importing.monitor_files import Converted, Options, Times
from mltrace.commands.importing.source import Find, Source, sweep_of
from mltrace.formats.text import FormatError
from mltrace.record import tag_names
from mltrace.record.journal import Ended, Note, Started, append_events
from mltrace.record.model import Header, Hints, Imported, Outcome
from mltrace.record.rundir import RunDir
from mltrace.record.secrets.redact import Redactor

# Old runs whose files state no settings must not be averaged as repeats of one another.
ID_PARAM = "import_id"
_OF_THE_WHOLE_JOB = ["wall_s", "gpu/mean_", "gpu/energy_j"]


def _imported(source: Source, times: Times | None, has_wall: bool, retried: bool) -> Imported:
    monitor = source.monitor if times not in (None, Times.UNREAD, Times.EMPTY) else None
    withheld = [] if has_wall else ["wall_s"]
    withheld += ["gpu/energy_j"] * bool(monitor and monitor.partial)
    withheld += ["gpu/", "wall_s"] * bool(monitor and retried)
    return Imported(
        source.outcome,
        source.cause,
        times != Times.NONE,
        withheld,
        _OF_THE_WHOLE_JOB if monitor and monitor.outlives_failure else [],
    )


@dataclass(frozen=True)
class Builder:
    """Of the runs of one Find."""

    find: Find
    find_id: str
    outputs: Path
    experiment: str
    store: str | None
    options: Options
    redactor: Redactor

    @contextmanager
    def _staged(self, run_id: str) -> Iterator[RunDir]:
        """The caller holds the import's lock, so what is here was left by a kill."""
        staging = self.outputs / ".importing"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            run = RunDir(staging / run_id)
            run.path.mkdir(parents=True)
            yield run
            if (target := self.outputs / run_id).exists():
                target.rename(staging / "replaced")
            run.path.rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _header(self, run_id: str, kind: str, name: str, created: float, path: Path) -> Header:
        return Header(
            run_id,
            kind,
            self.redactor.text(name),
            created,
            self.experiment,
            self.store,
            sweep_of(run_id) if self.find.is_sweep else None,
            {ID_PARAM: sweep_of(run_id)},
            {
                tag_names.IMPORTED: self.redactor.text(str(path)),
                tag_names.IMPORTED_LAYOUT: self.find.layout,
            },
        )

    def _samples(self, source: Source, target: Path, origin: float) -> Converted | None:
        if source.monitor is None:
            return None
        if not source.monitor.path.stat().st_size:
            return Converted(
                Times.EMPTY, [f"No gpu/ figures: {source.monitor.path.name} is empty."]
            )
        try:
            return monitor_files.convert(source.monitor, target, origin, self.options)
        except FormatError as error:
            if source.evidence == [source.monitor.path]:
                raise
            note = f"No gpu/ figures, as {source.monitor.path.name} cannot be read: {error}."
            return Converted(Times.UNREAD, [note])

    def run(self, source: Source, run_id: str, earlier_start: float | None) -> RunDir:
        """A copy has other file times, so `earlier_start`, of an earlier import, goes first."""
        started = source.started or earlier_start or source.evidence[0].stat().st_mtime
        # MLflow keeps milliseconds, and a time that comes back from it must be the same.
        started = started if source.started else float(int(started))
        with self._staged(run_id) as run:
            samples = run.path / run.gpu_samples.name
            converted = self._samples(source, samples, started)
            span, monitor = converted and converted.span, source.monitor
            notes = source.notes + (converted.notes if converted else [])
            if span and not source.started:
                started = span[0]
            elif not source.started:
                main = source.evidence[0].name
                notes.append(f"No date is stated, so its start time is {main}'s file time.")
            ended, has_wall = source.ended or (span[1] if span else started), source.times_job
            if span and monitor and monitor.spans_job:
                started, has_wall = span[0], True
                notes.append("Any wall_s is the span of the GPU trace, and good to two samples.")
            if span and monitor and monitor.partial:
                notes.append("The gpu/ figures are of the time in which any client ran.")
            header = self._header(run_id, source.kind, source.name, started, source.path)
            tags = {tag_names.GPU: converted.gpu_names} if converted and converted.gpu_names else {}
            tags |= source.tags | (
                {tag_names.GPU_SAMPLE_TIMES: converted.times} if converted else {}
            )
            start = evidence.last_attempt(source)
            times = converted.times if converted else None
            imported = _imported(source, times, has_wall, retried=start > 0)
            if "gpu/" in imported.withheld:
                notes.append("No gpu/ figures or wall_s: the trace may be of several attempts.")
            header = replace(
                header,
                params=self.redactor.tree(source.params) | header.params,
                tags=self.redactor.tree(tags) | header.tags,
                hints=Hints(capture=source.capture, attention=source.attention, imported=imported),
            )
            run.create(header, self.redactor).release()
            if samples.exists():
                samples.rename(run.gpu_samples)
            notes += evidence.bring(source, self.find, run, self.redactor, start)
            sizes = source.gpu_memory_mib | (converted.gpu_memory_mib if converted else {})
            texts = map(self.redactor.text, notes)
            append_events(
                run.journal,
                [Started(started, sizes), *map(Note, texts), Ended(max(ended, started), None)],
            )
        return RunDir(self.outputs / run_id)

    def sweep(self, points: Sequence[RunDir]) -> RunDir:
        """`points` are final."""
        headers = [point.header for point in points]
        results = [result for point in points if (result := point.result())]
        bad = [
            (source.name, result.outcome)
            for source, result in zip(self.find.sources, results, strict=True)
            if result.outcome not in source.allow
        ]
        folder, created = self.find.folder, min(header.created for header in headers)
        header = self._header(self.find_id, "sweep", f"sweep {self.find_id}", created, folder)
        shared = in_common([one.params for one in headers])
        shared.pop("name", None)
        time = max(result.ended for result in results)
        how = Outcome.LOST if all(outcome == Outcome.LOST for _, outcome in bad) else "error"
        detail = self.redactor.text(", ".join(f"{name}: {outcome}" for name, outcome in bad))
        ended = Ended(time, None, how, detail) if bad else Ended(time, 0)
        with self._staged(self.find_id) as run:
            run.create(replace(header, params=shared), self.redactor).release()
            files = evidence.as_imported(self.find.shared, folder, run)
            append_events(run.journal, [*map(Note, evidence.keep(files, self.redactor)), ended])
        return RunDir(self.outputs / self.find_id)
