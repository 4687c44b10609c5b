"""Run one invocation, from its first point to its table, its link and its exit status."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from mltrace.console import say, show
from mltrace.jobs.kinds import kind_named
from mltrace.process.supervised import keepers_reused
from mltrace.record import clock, tag_names
from mltrace.record.files import write_json
from mltrace.record.model import Answer
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.record.secrets import fingerprint
from mltrace.runner.liveness import sweep_ending
from mltrace.runner.signals import Interrupts
from mltrace.sweep import summaries
from mltrace.sweep.mlflow_project import Project, outputs_folder
from mltrace.sweep.parallel import ParallelRunner
from mltrace.sweep.points import PointGroup, points_in
from mltrace.sweep.resume import Resume
from mltrace.sweep.runs import PointResult, RunRegistry
from mltrace.sweep.search import InterruptedSearchError, Search, drive
from mltrace.sweep.serial import SerialRunner
from mltrace.sweep.slurm import DetachedError, SlurmRunner
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor, whereabouts
from mltrace.upload.uploader import report_rejected

_Table = Callable[[list[Run]], str]


def _preflight(groups: Sequence[PointGroup]) -> None:
    """Run the plans' checks: print each warning once, and raise UsageError for a real obstacle."""
    # Repeats are the same object, so they are checked only once.
    points = dict.fromkeys(points_in(groups))
    for warning in dict.fromkeys(warning for point in points for warning in point.check()):
        say(warning)
    for problem in {point.plan.gpus.problem for point in points} - {None, "gpus=0"}:
        say(f"No GPU metrics: {problem}.")


class SweepSession:
    """Runs the points that a search yields, and then reports on them."""

    def __init__(
        self,
        search: Search,
        project: Project | None = None,
        resume: Resume | None = None,
        own_folders: bool = True,
    ) -> None:
        """With `own_folders`, each run gets a folder of its own under the outputs that it names."""
        self._own_folders = own_folders
        self.runs = RunRegistry(outputs_folder(project), project)
        self.interrupts = Interrupts()
        self._search = search
        self._resume = resume
        self._first = search.first
        self._sweep_lacks_result = False
        self._runner = self._choose_runner(search.groups)
        _preflight(search.groups)

    def _choose_runner(self, groups: list[PointGroup]) -> Callable[[list[PointGroup]], None]:
        """A runner records its results in `runs`. After an interruption it starts no more jobs."""
        if self._first.draft.launcher:
            return SlurmRunner(self.runs, self.interrupts, groups).run
        if any(group[0].config.parallel for group in groups):
            return ParallelRunner(self.runs, self.interrupts, groups).run
        return SerialRunner(self.runs, self.interrupts).run

    def run(self, table: _Table | None = None) -> int:
        """Run the search to its end, and return the exit status.

        `table` formats the results in place of the usual comparison.
        """
        self.interrupts.install()
        answer = None
        with suppress(DetachedError):
            with self.runs.sweep_lock, keepers_reused():
                if self._resume and self._resume.take_over(self.runs):
                    answer = self._resume.drive(self._run_groups)
                else:
                    self._search.start(self.runs)
                    answer = drive(self._search.steps(), self._run_groups)
                self._close_sweep(answer)
                if not self._first.plan.node_rank:
                    self._show_results(table, answer)
            self._finish_upload()
        return self._exit_status() or (1 if answer and not answer.succeeded else 0)

    def as_json(self) -> str | None:
        """Return what `mltrace compare --json` would print, or None if no run was recorded."""
        sweep = self.runs.sweep
        if sweep and (stored := sweep.artifacts.comparison.with_suffix(".json")).exists():
            return stored.read_text().rstrip()
        runs = self.runs.all_runs()
        return self._compared(runs, as_json=True) if runs else None

    def _compared(self, runs: list[Run], answer: Sequence[str] = (), as_json: bool = False) -> str:
        # These are imported late, so that the first job starts sooner.
        from mltrace.comparison.compare import as_configured
        from mltrace.report import forms

        comparison = replace(as_configured(runs, self._first.hints), search_answer=list(answer))
        return forms.as_json(comparison) if as_json else forms.as_text(comparison)

    def _run_groups(self, groups: list[PointGroup]) -> list[PointResult]:
        runs, points = self.runs, points_in(groups)
        runs.total = max(runs.total, runs.started + len(points))
        if any(tag_names.MASKED_VALUES in point.tags for point in points):
            # If the folder cannot be written, creating the runs says so.
            with suppress(OSError):
                fingerprint.save_key(runs.outputs)
        earlier = len(runs.results)
        self._runner([runs.with_ids(group, self._own_folders) for group in groups])
        if self.interrupts.first:
            raise InterruptedSearchError
        return runs.results[earlier:]

    def _close_sweep(self, answer: Answer | None) -> None:
        """Record how the sweep ended, and derive its comparison."""
        sweep, total, results = self.runs.sweep, self.runs.total, self.runs.results
        if self.interrupts.first and len(results) < total:
            advice = " Add resume=true to go on." if sweep and self._search.can_resume else ""
            say(f"Interrupted: {total - len(results)} of the points did not start.{advice}")
        if sweep:
            accepts = self._search.accepts
            failures = [f"{r.point.name}: {r.outcome}" for r in results if not accepts(r)]
            stopped_after = (len(results), total) if self.interrupts.first else None
            if answer:
                # If the disk is full or the folder is gone, finalizing says so.
                with suppress(OSError):
                    write_json(sweep.search_answer, asdict(answer))
                if not (answer.succeeded or failures):
                    failures = [" ".join(answer.sentences)]
            ended = sweep_ending(clock.now(), failures, stopped_after)
            self._sweep_lacks_result = self.runs.finalize(sweep, ended) is None
            with suppress(OSError):
                if not sweep.is_gone:
                    summaries.write(sweep)

    def _show_results(self, table: _Table | None, answer: Answer | None) -> None:
        """Show the table, and say where the HTML report is."""
        sweep, sentences = self.runs.sweep, answer.sentences if answer else []
        if not table and sweep and sweep.artifacts.comparison.exists():
            show("\n" + sweep.artifacts.comparison.read_text(errors="surrogateescape").rstrip())
        elif not (runs := self.runs.all_runs()):
            for sentence in sentences:
                say(sentence)
        elif table:
            show(f"\n{table(runs)}")
        else:
            show(f"\n{self._compared(runs, sentences)}")
        main_run = sweep or next((item.run for item in self.runs.results), None)
        if main_run and main_run.artifacts.report.exists():
            name = main_run.artifacts.report.name
            say(f"The report: {OUTPUTS}/{main_run.header.id}/artifacts/{name}")

    def _finish_upload(self) -> None:
        """Wait for the upload, and say where the runs are. A further signal ends the wait."""
        uploader, uploading = self.runs.uploader, self.runs.uploading
        signals = self.interrupts.count
        uploader.finish(self._first.config.tracking.wait_s, lambda: self.interrupts.count > signals)
        cursors = {run: Cursor.load(run, uri) for run, uri in uploading if not run.is_gone}
        self._show_links(cursors)
        for run, _ in uploading:
            if run.is_gone:
                say(f"{OUTPUTS}/{run.path.name} is gone. {uploader.fate_of(run)}")
        kept = {item.run.path for item in self.runs.results if item.run and not item.run.is_gone}
        if not all(cursor.done for cursor in cursors.values()):
            reason = uploader.problem or "the upload was cut short"
            say(
                f"Not all is uploaded: {reason}. What was recorded is kept in {OUTPUTS}/; "
                f"to upload it, run `{uploader.command}`."
            )
        elif self._first.plan.node_rank:
            for item in self.runs.results:
                if item.result:
                    say(f"{item.point.name} on this node: {item.outcome}")
            say("Node 0 adds this node's log and samples to its run.")
        elif kept - {run.path for run in cursors}:
            where = "" if self._first.store == address.OFFLINE else " on the login node"
            say(f"Recorded in {OUTPUTS}/ only. To upload, run `mltrace sync`{where}.")

    def _show_links(self, cursors: dict[RunDir, Cursor]) -> None:
        """Show one link for each MLflow experiment that received runs."""
        links: dict[tuple[str, str], str] = {}
        for run, cursor in cursors.items():
            report_rejected(run, cursor)
            if cursor.done and cursor.experiment_id and cursor.run_id:
                # The first link is kept. It is that of the sweep's run, which has the saved view.
                link = whereabouts(cursor, self.runs.sweep_id)
                links.setdefault((cursor.store, cursor.experiment_id), link)
        for link in links.values():
            show(f"\n{link}")

    def _exit_status(self) -> int:
        """Return the status. As in a shell, an end by a signal gives 128 plus its number."""
        if self.interrupts.first:
            return 128 + self.interrupts.first
        if all(map(self._search.accepts, self.runs.results)):
            return 1 if self._sweep_lacks_result else 0
        ended = self.runs.results[0].ended
        uses_job_status = kind_named(self._first.plan.kind).takes_command and not self.runs.sweep
        if uses_job_status and ended and ended.exit_code and not ended.stopped:
            return ended.exit_code if ended.exit_code > 0 else 128 - ended.exit_code
        return 1
