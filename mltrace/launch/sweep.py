"""Run points one after another, each into its own run directory, and report on them."""

import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.launch.points import Point
from mltrace.probes.nvml import Gpu
from mltrace.process.supervised import own_environment, own_module
from mltrace.record import clock
from mltrace.record.files import write_text
from mltrace.record.journal import Ended, Journal
from mltrace.record.model import Header, Hints, Outcome, Result
from mltrace.record.rundir import OUTPUTS, RunDir, new_id
from mltrace.report import table
from mltrace.report.console import say, show
from mltrace.runner import gpus
from mltrace.runner.execute import Execution
from mltrace.runner.faults import describe
from mltrace.runner.signals import Interrupts
from mltrace.runner.uploader import Uploader, report_rejected
from mltrace.tracking import address
from mltrace.tracking.cursor import Cursor


@dataclass(frozen=True)
class _Done:
    point: Point
    ended: Ended | None
    result: Result | None

    @property
    def acceptable(self) -> bool:
        if self.result is None:
            # mltrace's own trouble does not change the job's status.
            return bool(self.ended and self.ended.exit_code == 0 and not self.ended.stopped)
        return self.result.outcome in self.point.plan.allow


class Sweep:
    """One invocation. A single job is a sweep of one point, without a run for the sweep itself."""

    def __init__(self, points: Sequence[Point], is_sweep: bool) -> None:
        self._points = points
        self._id = new_id()
        self._sweep_id = self._id if is_sweep else None
        self._interrupts = Interrupts()
        self._uploader = Uploader()
        self._shipped: list[tuple[RunDir, str]] = []
        self._done: list[_Done] = []
        self._memory_before: dict[Gpu, float] = {}

    def run(self) -> int:
        """Returns the exit status."""
        first = self._points[0]
        self._interrupts.install()
        for problem in {point.plan.gpus.problem for point in self._points} - {None, "gpus=0"}:
            say(f"No GPU metrics: {problem}.")
        with ExitStack() as owning:
            own = self._create(self._own_header(), first, owning) if self._sweep_id else None
            for number, point in enumerate(self._points):
                self._await_gpus(point)
                if self._interrupts.first:
                    say(f"Interrupted: {len(self._points) - number} points were not started.")
                    break
                self._done.append(self._run_point(number, point))
            text = table.render([(done.point.name, done.result) for done in self._done])
            show(f"\n{text}")
            if own:
                self._close_own(own, text)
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
        return replace(first, kind="sweep", name=name, params=params, tags=tags, hints=Hints())

    def _create(self, header: Header, point: Point, owning: ExitStack) -> RunDir:
        run = RunDir(Path(OUTPUTS) / header.id)
        try:
            owning.callback(run.create(header, point.redactor).release)
            if header.kind != "sweep":
                write_text(run.artifacts.config, point.yaml)
                write_text(
                    run.artifacts.command, point.plan.command.as_shell(point.redactor) + "\n"
                )
        except OSError as error:
            raise UsageError(
                f"Cannot write {run.path} ({describe(error)}). Make room, or work elsewhere."
            ) from error
        if point.store != address.OFFLINE:
            uri = point.store or address.default(run.working_dir)
            self._shipped.append((run, uri))
            self._uploader.add(run, uri)
        return run

    def _await_gpus(self, point: Point) -> None:
        wanted = point.plan.gpus.gpus
        # A GPU that cannot be read is reported by the run itself.
        with suppress(Exception):
            before = {gpu: mib for gpu, mib in self._memory_before.items() if gpu in wanted}
            gpus.await_release(before, lambda: self._interrupts.first is not None)
            self._memory_before |= gpus.memory_in_use(wanted)

    def _run_point(self, number: int, point: Point) -> _Done:
        run_id = f"{self._id}.{number:03}" if self._sweep_id else self._id
        with ExitStack() as owning:
            try:
                run = self._create(point.header(run_id, self._sweep_id), point, owning)
                place = f"[{number + 1}/{len(self._points)}] " if self._sweep_id else ""
                say(f"{place}{point.name} -> {OUTPUTS}/{run_id}")
                execution = Execution(point.plan, run, point.redactor, self._interrupts)
                ended = execution.run(self._uploader.start)
            except (UsageError, OSError) as error:
                if not self._sweep_id:
                    raise
                say(f"{point.name} was not run. {error}")
                return _Done(point, None, None)
            result = self._finalize(run)
        # The run is safe by now, however slow the terminal is.
        execution.drain_output()
        for note in result.notes if result else ():
            say(f"{point.name}: {note}")
        return _Done(point, ended, result)

    def _finalize(self, run: RunDir) -> Result | None:
        done = subprocess.run(
            [*own_module("runner.finalize"), str(run.path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=own_environment(),
            process_group=0,
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            say(f"Cannot summarise {run.path} ({reason}). Its data is kept: run `mltrace sync`.")
        self._uploader.nudge()
        return run.result()

    def _close_own(self, run: RunDir, text: str) -> None:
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
            write_text(run.artifacts.comparison, text + "\n")
            with closing(Journal(run.journal)) as journal:
                journal.write(ended)
        except OSError as error:
            say(f"Cannot store the table ({describe(error)}).")
        self._finalize(run)

    def _report_upload(self) -> None:
        cursors = [(run, Cursor.load(run, uri)) for run, uri in self._shipped]
        links = {}
        for run, cursor in cursors:
            report_rejected(run, cursor)
            if cursor.done and cursor.experiment_id and cursor.run_id:
                where = (cursor.store, cursor.experiment_id)
                if self._sweep_id:
                    links[address.sweep_link(*where, self._sweep_id)] = cursor.store
                else:
                    links[address.run_link(*where, cursor.run_id)] = cursor.store
        for link, store in links.items():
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
