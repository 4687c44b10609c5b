"""Run points one after another, each into its own run directory, and report on them."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.compare import as_configured
from mltrace.errors import UsageError
from mltrace.launch.group import Done, finalize, run_together
from mltrace.launch.points import Point
from mltrace.probes.nvml import Gpu
from mltrace.record import clock
from mltrace.record.files import write_text
from mltrace.record.journal import Ended, Journal
from mltrace.record.model import Header, Hints, Outcome
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir, new_id
from mltrace.report import forms
from mltrace.report.console import say, show
from mltrace.runner import gpus
from mltrace.runner.faults import describe
from mltrace.runner.signals import Interrupts
from mltrace.runner.uploader import Uploader, report_rejected
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor


class Sweep:
    """One invocation. A single job is a sweep of one point, without a run for the sweep itself."""

    def __init__(self, groups: Sequence[Sequence[Point]], is_sweep: bool) -> None:
        self._groups = groups
        self._points = [point for group in groups for point in group]
        self._id = new_id()
        self._sweep_id = self._id if is_sweep else None
        self._interrupts = Interrupts()
        self._uploader = Uploader()
        self._shipped: list[tuple[RunDir, str]] = []
        self._done: list[Done] = []
        self._memory_before: dict[Gpu, float] = {}

    def run(self) -> int:
        """Returns the exit status."""
        first = self._points[0]
        self._interrupts.install()
        for problem in {point.plan.gpus.problem for point in self._points} - {None, "gpus=0"}:
            say(f"No GPU metrics: {problem}.")
        with ExitStack() as owning:
            own = self._create(self._own_header(), first, owning) if self._sweep_id else None
            for group in self._groups:
                self._await_gpus(group)
                if self._interrupts.first:
                    left = len(self._points) - len(self._done)
                    say(f"Interrupted: {left} points were not started.")
                    break
                self._done += self._run_group(group)
            if own:
                self._close_own(own)
            self._show_table(own)
        signals = self._interrupts.count
        wait_s = first.config.tracking.wait_s
        self._uploader.finish(wait_s, lambda: self._interrupts.count > signals)
        self._report_upload()
        return self._exit_status()

    def _own_header(self) -> Header:
        headers = [point.header(self._id, self._id) for point in self._points]
        first = headers[0]

        def shared(maps: list[dict[str, str]]) -> dict[str, str]:
            return {k: v for k, v in maps[0].items() if all(m.get(k) == v for m in maps)}

        params, tags = shared([h.params for h in headers]), shared([h.tags for h in headers])
        name = f"sweep {self._id}"
        hints = Hints(metric=first.hints.metric, min_effect_pct=first.hints.min_effect_pct)
        return replace(first, kind="sweep", name=name, params=params, tags=tags, hints=hints)

    def _create(self, header: Header, point: Point, owning: ExitStack) -> RunDir:
        run = RunDir(Path(OUTPUTS) / header.id)
        try:
            owning.callback(run.create(header, point.redactor).release)
            if header.kind != "sweep":
                write_text(run.artifacts.config, point.yaml)
                write_text(run.artifacts.command, point.commands(run.out) + "\n")
        except OSError as error:
            raise UsageError(
                f"Cannot write {run.path} ({describe(error)}). Make room, or work elsewhere."
            ) from error
        if point.store != address.OFFLINE:
            uri = point.store or address.default(run.working_dir)
            self._shipped.append((run, uri))
            self._uploader.add(run, uri)
        return run

    def _await_gpus(self, group: Sequence[Point]) -> None:
        wanted = tuple({gpu for point in group for gpu in point.plan.gpus.gpus})
        # A GPU that cannot be read is reported by the run itself.
        with suppress(Exception):
            before = {gpu: mib for gpu, mib in self._memory_before.items() if gpu in wanted}
            gpus.await_release(before, lambda: self._interrupts.first is not None)
            self._memory_before |= gpus.memory_in_use(wanted)

    def _run_group(self, group: Sequence[Point]) -> list[Done]:
        members, skipped = [], []
        with ExitStack() as owning:
            for number, point in enumerate(group, len(self._done)):
                run_id = f"{self._id}.{number:03}" if self._sweep_id else self._id
                try:
                    # Hours may have passed since the first check, and a port been taken.
                    for check in point.plan.checks if self._done else ():
                        check()
                    members.append(
                        (point, self._create(point.header(run_id, self._sweep_id), point, owning))
                    )
                except UsageError as error:
                    if not self._sweep_id:
                        raise
                    say(f"{point.name} was not run. {error}")
                    skipped.append(Done(point))
                else:
                    place = f"[{number + 1}/{len(self._points)}] " if self._sweep_id else ""
                    say(f"{place}{point.name} -> {OUTPUTS}/{run_id}")
            ran = run_together(members, self._interrupts, self._uploader) if members else []
        return ran + skipped

    def _close_own(self, run: RunDir) -> None:
        bad = [
            f"{done.point.name}: {done.result.outcome if done.result else 'no result'}"
            for done in self._done
            if not done.acceptable
        ]
        ended = Ended(clock.now(), None, "error", ", ".join(bad)) if bad else Ended(clock.now(), 0)
        if self._interrupts.first:
            detail = f"stopped after {len(self._done)} of {len(self._points)} points"
            ended = Ended(clock.now(), None, Outcome.INTERRUPTED, detail)
        try:
            with closing(Journal(run.journal)) as journal:
                journal.write(ended)
        except OSError as error:
            say(f"Cannot record the sweep's end ({describe(error)}).")
        finalize(run, self._uploader)

    def _show_table(self, own: RunDir | None) -> None:
        if own and own.artifacts.comparison.exists():
            show("\n" + own.artifacts.comparison.read_text(errors="surrogateescape").rstrip())
        elif runs := [Run.of(done.run, done.result) for done in self._done if done.run]:
            show("\n" + forms.as_text(as_configured(runs, self._points[0].hints)))
        last = own or next((done.run for done in self._done), None)
        if last and last.artifacts.report.exists():
            say(f"The report: {OUTPUTS}/{last.header.id}/artifacts/{last.artifacts.report.name}")

    def _report_upload(self) -> None:
        cursors = [(run, Cursor.load(run, uri)) for run, uri in self._shipped]
        links: dict[tuple[str, str], str] = {}
        for run, cursor in cursors:
            report_rejected(run, cursor)
            if cursor.done and cursor.experiment_id and cursor.run_id:
                where = (cursor.store, cursor.experiment_id)
                if self._sweep_id:
                    # The sweep's own run comes first, and has the view.
                    links.setdefault(where, address.sweep_link(*where, self._sweep_id, cursor.view))
                else:
                    links[where] = address.run_link(*where, cursor.run_id)
        for (store, _), link in links.items():
            show(f"\nIn MLflow{address.how_to_serve(store)}:\n{link}")
        if not all(cursor.done for _, cursor in cursors):
            reason = self._uploader.problem or "the upload was cut short"
            say(f"Not all is uploaded: {reason}. It is kept in {OUTPUTS}/: run `mltrace sync`.")
        elif any(point.store == address.OFFLINE for point in self._points):
            say(f"Recorded in {OUTPUTS}/ only. To upload, run `mltrace sync`.")

    def _exit_status(self) -> int:
        if self._interrupts.first:
            return 128 + self._interrupts.first
        if all(done.acceptable for done in self._done):
            return 0
        ended = self._done[0].ended
        passes_on = self._points[0].plan.kind == "run" and not self._sweep_id
        if passes_on and ended and ended.exit_code and not ended.stopped:
            return ended.exit_code if ended.exit_code > 0 else 128 - ended.exit_code
        return 1
