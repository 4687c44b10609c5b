"""One invocation, from its first point to its table, its link and its exit status."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mltrace.analysis.comparison.arms import in_common
from mltrace.analysis.comparison.compare import as_configured
from mltrace.record import clock, tag_names
from mltrace.record.journal import Ended
from mltrace.record.model import Header, Hints
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir, new_id
from mltrace.report import forms
from mltrace.report.console import say, show
from mltrace.runner.liveness import sweep_ending
from mltrace.sweep.desk import Desk, Runner
from mltrace.sweep.group import Done
from mltrace.sweep.mlflow_project import Project
from mltrace.sweep.placement import placed
from mltrace.sweep.points import Point, PointGroup
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor
from mltrace.upload import locate
from mltrace.upload.uploader import report_rejected


class Sweep(ExitStack):
    """A single job is a sweep of one point, without a run for the sweep itself.

    Within its block: `open` or `reopen`, `run` as often as needed, then `close_up`.
    """

    def __init__(self, runner: Runner, project: Project | None = None) -> None:
        super().__init__()
        self._runner = runner
        self._id = new_id()
        self._numbered = 0
        self._resumable = True
        self._own: RunDir | None = None
        self.desk = Desk(project.outputs if project else Path(OUTPUTS), None, project)
        self.done: list[Done] = []
        self.desk.interrupts.install()

    def open(
        self, points: list[Point], is_sweep: bool, params: dict[str, str] | None = None
    ) -> None:
        """The sweep's params are those that its points share, unless they are given."""
        self._first = first = points[0]
        self._resumable = params is None
        if is_sweep and not first.plan.node_rank:
            self.desk.sweep_id = self._id
            headers = [point.header(self._id) for point in points]
            tags = in_common([header.tags for header in headers])
            own = Header(
                self._id,
                "sweep",
                f"sweep {self._id}",
                clock.now(),
                headers[0].experiment,
                headers[0].store,
                self._id,
                params or in_common([header.params for header in headers]),
                {
                    k: v
                    for k, v in tags.items()
                    if k != tag_names.POINT and k not in first.plan.tags
                },
                Hints(metric=first.hints.metric, min_effect_pct=first.hints.min_effect_pct),
            )
            self._own = self.desk.create(own, first, self)

    def reopen(self, own: RunDir, first: Point) -> None:
        """Go on with an earlier sweep, whose owner's lock the caller holds."""
        self._first, self._own = first, own
        self.desk.sweep_id = self._id = own.header.id
        taken = (path.suffix[1:] for path in own.path.parent.glob(f"{own.header.id}.*"))
        self._numbered = max((int(number) + 1 for number in taken if number.isdigit()), default=0)
        own.reopen(first.redactor)
        for cursor in Cursor.all_of(own):
            replace(cursor, done=False, journal_offset=0, reopened=True).save(own)
        for run in (own, *own.points()):
            self.desk.ship(run, first)

    def run(self, groups: list[PointGroup]) -> list[Done]:
        self.desk.total = max(self.desk.total, self.desk.begun + sum(map(len, groups)))
        done = self._runner(list(map(self._with_ids, groups)), self.desk)
        done.sort(key=lambda one: (len(one.point.id), one.point.id))
        self.done += done
        return done

    def _with_ids(self, group: PointGroup) -> PointGroup:
        if place := group[0].plan.place:
            # A node that is ahead must not meet the others while they are at the last point.
            group = placed(group, {"nodes.port": place.port + self._numbered})
        numbers = range(self._numbered, self._numbered + len(group))
        self._numbered = numbers.stop
        ids = [f"{self._id}.{n:03}" if self._own else new_id() for n in numbers]
        return [replace(point, id=run_id) for point, run_id in zip(group, ids, strict=True)]

    def close_up(self, table: Callable[[], None] | None = None) -> int:
        """Returns the exit status. `table` shows the results in place of the usual one."""
        interrupts = self.desk.interrupts
        if self.desk.detached:
            return 128 + (interrupts.first or 0)
        if interrupts.first and (left := self.desk.total - len(self.done)):
            again = " Add resume=true to go on." if self._own and self._resumable else ""
            say(f"Interrupted: {left} of the points did not start.{again}")
        if self._own:
            self.desk.close(self._own, self._ended())
        if not self._first.plan.node_rank:
            (table or self._show_table)()
            self._name_report()
        self.close()
        signals = interrupts.count
        self.desk.uploader.finish(
            self._first.config.tracking.wait_s, lambda: interrupts.count > signals
        )
        self._report_upload()
        return self._exit_status()

    def _ended(self) -> Ended:
        bad = [
            f"{done.point.name}: {done.result.outcome if done.result else 'no result'}"
            for done in self.done
            if not done.acceptable
        ]
        counts = (len(self.done), self.desk.total) if self.desk.interrupts.first else None
        return sweep_ending(clock.now(), bad, counts)

    def _show_table(self) -> None:
        own = self._own
        if own and own.artifacts.comparison.exists():
            show("\n" + own.artifacts.comparison.read_text(errors="surrogateescape").rstrip())
        elif runs := [Run.of(done.run, done.result) for done in self.done if done.run]:
            show("\n" + forms.as_text(as_configured(runs, self._first.hints)))

    def _name_report(self) -> None:
        last = self._own or next((done.run for done in self.done), None)
        if last and last.artifacts.report.exists():
            say(f"The report: {OUTPUTS}/{last.header.id}/artifacts/{last.artifacts.report.name}")

    def _report_upload(self) -> None:
        uploader = self.desk.uploader
        cursors = [(r, Cursor.load(r, uri)) for r, uri in self.desk.shipped if not r.is_gone]
        places: dict[tuple[str, str], str] = {}
        for run, cursor in cursors:
            report_rejected(run, cursor)
            if cursor.done and cursor.experiment_id and cursor.run_id:
                # The sweep's own run comes first, and has the view.
                place = locate.whereabouts(cursor, self._id if self._own else None)
                places.setdefault((cursor.store, cursor.experiment_id), place)
        for place in places.values():
            show(f"\n{place}")
        for run, _ in self.desk.shipped:
            if run.is_gone:
                say(f"{OUTPUTS}/{run.path.name} is gone. {uploader.fate_of(run)}")
        shipped = {run.path for run, _ in cursors}
        kept = [done.run for done in self.done if done.run and not done.run.is_gone]
        if not all(cursor.done for _, cursor in cursors):
            reason = uploader.problem or "the upload was cut short"
            say(
                f"Not all is uploaded: {reason}. What was recorded is kept in {OUTPUTS}/; "
                f"to upload it, run `{uploader.command}`."
            )
        elif self._first.plan.node_rank:
            for done in (done for done in self.done if done.result):
                say(f"{done.point.name} on this node: {done.result and done.result.outcome}")
            say("Node 0 adds this node's log and samples to its run.")
        elif any(run.path not in shipped for run in kept):
            place = "" if self._first.store == address.OFFLINE else " on the login node"
            say(f"Recorded in {OUTPUTS}/ only. To upload, run `mltrace sync`{place}.")

    def _exit_status(self) -> int:
        if self.desk.interrupts.first:
            return 128 + self.desk.interrupts.first
        if all(done.acceptable for done in self.done):
            return 0
        ended = self.done[0].ended
        passes_on = self._first.plan.kind == "run" and not self._own
        if passes_on and ended and ended.exit_code and not ended.stopped:
            return ended.exit_code if ended.exit_code > 0 else 128 - ended.exit_code
        return 1
