"""What all points of one invocation share, however they are run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from mltrace.errors import UsageError, describe
from mltrace.record import clock
from mltrace.record.files import write_text
from mltrace.record.journal import Ended, append_events
from mltrace.record.model import Header, Result
from mltrace.record.rundir import OUTPUTS, RunDir
from mltrace.report.console import say
from mltrace.runner.signals import Interrupts
from mltrace.sweep.group import Done, Member, finalize
from mltrace.sweep.mlflow_project import Project
from mltrace.sweep.points import Point, PointGroup
from mltrace.tracking import address
from mltrace.upload.uploader import Uploader, may_write


@dataclass
class Desk:
    outputs: Path
    sweep_id: str | None
    project: Project | None = None
    # False where another process ships the runs.
    uploads: bool = True
    interrupts: Interrupts = field(default_factory=Interrupts)
    uploader: Uploader = field(default_factory=Uploader)
    shipped: list[tuple[RunDir, str]] = field(default_factory=list)
    # True once the points are left to go on without this process.
    detached: bool = False
    # How many points have begun, and how many there are.
    begun: int = 0
    total: int = 0

    def create(self, header: Header, point: Point, owning: ExitStack) -> RunDir:
        run = RunDir(self.outputs / header.id)
        try:
            owning.callback(run.create(header, point.redactor).release)
            # The table can then name the run, even if its folder is deleted meanwhile.
            run.header = header
            if not header.is_sweep:
                write_text(run.artifacts.config, point.yaml)
                write_text(run.artifacts.command, point.commands(run.out) + "\n")
        except OSError as error:
            raise UsageError(
                f"Cannot write {run.path} ({describe(error)}). Make room, or work elsewhere."
            ) from error
        self.ship(run, point)
        return run

    def ship(self, run: RunDir, point: Point) -> None:
        uri = point.store or address.default(run.working_dir)
        if self.uploads and uri != address.OFFLINE and may_write(uri) and not point.plan.node_rank:
            if self.project and uri == self.project.store:
                self.project.claim(run)
            self.shipped.append((run, uri))
            self.uploader.add(run, uri)

    @property
    def own(self) -> RunDir:
        """The sweep's own run."""
        assert self.sweep_id
        return RunDir(self.outputs / self.sweep_id)

    def announce(self, point: Point) -> None:
        self.begun += 1
        place = f"[{self.begun}/{self.total}] " if self.sweep_id else ""
        say(f"{place}{point.name} -> {OUTPUTS}/{point.id}")

    def open(self, group: PointGroup, owning: ExitStack) -> tuple[list[Member], list[Done]]:
        """The points that can start, each with its directory; and those that cannot."""
        members, refused, is_first = [], [], not self.begun
        for point in group:
            try:
                # Hours may have passed since the first check, and a port been taken.
                for check in () if is_first else point.plan.checks:
                    check()
                members.append(
                    Member(point, self.create(point.header(self.sweep_id), point, owning))
                )
                self.announce(point)
            except UsageError as error:
                refused += self.turn_down([point], error)
        return members, refused

    def turn_down(self, group: PointGroup, error: UsageError) -> list[Done]:
        """A sweep goes on without it."""
        if not self.sweep_id:
            raise error
        return [self.refuse(point, str(error)) for point in group]

    def refuse(self, point: Point, why: str, stopped: str = "error") -> Done:
        """A point that could not start still gets a run, so that the comparison shows it."""
        self.begun += 1
        say(f"{point.name} was not run. {why}")
        ended = Ended(clock.now(), None, stopped, point.redactor.text(f"not run: {why}"))
        try:
            with ExitStack() as owning:
                run = self.create(point.header(self.sweep_id), point, owning)
                run.artifacts.command.unlink()
                return Done(point, ended, self.close(run, ended), run)
        except UsageError:
            return Done(point)

    def close(self, run: RunDir, ended: Ended | None) -> Result | None:
        """Finalize a run that no job of this process has ended."""
        try:
            if ended and not run.is_gone:
                append_events(run.journal, [ended])
        except OSError as error:
            say(f"Cannot record the end of {run.header.name} ({describe(error)}).")
        return finalize(run, self.uploader)


# Runs groups, and gives what became of those that it got to.
Runner = Callable[[list[PointGroup], Desk], list[Done]]
