"""Create, number and close the run directories of one invocation, and have them uploaded."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mltrace.config.drafts import Placement
from mltrace.console import say
from mltrace.errors import UsageError, describe
from mltrace.jobs.programs import may_use_another_mlflow
from mltrace.record import annotations, clock, tag_names
from mltrace.record.colors import arm_color
from mltrace.record.files import write_text
from mltrace.record.journal import Ended, append_events, read_history
from mltrace.record.model import Header, Result
from mltrace.record.notes import Note
from mltrace.record.run import Run
from mltrace.record.rundir import OUTPUTS, RunDir, new_id
from mltrace.sweep.finalizer import Finalizer
from mltrace.sweep.mlflow_project import Project
from mltrace.sweep.points import Point, PointGroup, replan
from mltrace.tracking import address, default_store
from mltrace.tracking.cursor import Cursor
from mltrace.upload.uploader import Uploader, may_write
from mltrace.wording import ANY_FIGURE


@dataclass(frozen=True)
class PointResult:
    """What became of one point. The other fields are None if mltrace could not record them."""

    point: Point
    ended: Ended | None = None
    result: Result | None = None
    run: RunDir | None = None

    @property
    def outcome(self) -> str:
        return self.result.outcome if self.result else "no result"

    @property
    def acceptable(self) -> bool:
        """Whether the point ended well, or with an outcome that its config allows."""
        return self.result is not None and self.result.outcome in self.point.plan.allow


def recorded_runs(results: Iterable[PointResult]) -> list[Run]:
    """Return the runs of the points that have a run directory, with their metrics."""
    return [Run.of(finished.run, finished.result) for finished in results if finished.run]


class RunRegistry:
    """Owns the run directories of one invocation, from their ids to their results.

    For each point, a runner calls either `open_group` and then `add_result`, or `refuse`. A single
    job has no sweep run.
    """

    def __init__(self, outputs: Path, project: Project | None = None, uploads: bool = True) -> None:
        self.outputs = outputs
        # The run that stands for the whole sweep, and what keeps it locked.
        self.sweep: RunDir | None = None
        self.sweep_lock = ExitStack()
        # How many points have started or been refused, and how many there are in all.
        self.started = 0
        self.total = 0
        self.uploader = Uploader()
        # The runs that were handed to the uploader, each with the address of its store.
        self.uploading: list[tuple[RunDir, str]] = []
        self._uploads = uploads
        self._finalizer = Finalizer()
        self._working_dir = outputs.resolve().parent
        self._default_store = address.default(self._working_dir)
        self._project = project
        self._next_number = 0
        # The number of each arm of the sweep, by the identity of its points.
        self._arm_numbers: dict[str, int] = {}
        self._results: list[PointResult] = []
        # The points that a resumed sweep had before.
        self._earlier: list[RunDir] = []
        self._notes_said: set[tuple[str, str]] = set()

    @property
    def sweep_id(self) -> str | None:
        return self.sweep.header.id if self.sweep else None

    def open_sweep(self, header: Header, first: Point) -> None:
        """Create the sweep's run, in the store of its first point."""
        self.sweep = self._create(header, first, self.sweep_lock)

    def reopen_sweep(self, sweep: RunDir, first: Point) -> None:
        """Continue an earlier sweep, whose lock the caller has put into `sweep_lock`."""
        self.sweep = sweep
        suffixes = (path.suffix[1:] for path in sweep.path.parent.glob(f"{sweep.header.id}.*"))
        self._next_number = max((int(n) + 1 for n in suffixes if n.isdigit()), default=0)
        sweep.reopen(first.redactor)
        if sweep.annotations.exists():
            # The description that `mltrace exclude` gave it would hide the new one.
            with suppress(UsageError), annotations.editing(sweep) as saved:
                saved.tags.pop(tag_names.DESCRIPTION, None)
        # The sweep's journal begins again, so its upload must begin again too.
        for cursor in Cursor.all_of(sweep):
            replace(cursor, done=False, journal_offset=0).save(sweep)
        self._earlier = sweep.points()
        for run in (sweep, *self._earlier):
            self.upload(run, first)
            if tag_names.POINT in run.header.tags:
                self._color_tag(run.header.tags[tag_names.POINT])

    def _color_tag(self, identity: str) -> dict[str, str]:
        """Return the tag that gives the repeats of an arm one colour, which no other arm has."""
        number = self._arm_numbers.setdefault(identity, len(self._arm_numbers))
        return {tag_names.COLOR: arm_color(number)} if self.sweep else {}

    def with_ids(self, group: PointGroup, own_folders: bool) -> PointGroup:
        """Return the group with the next free ids. Those in a sweep are SWEEP.000, SWEEP.001..."""
        nodes = group[0].plan.place
        if nodes:
            # Each point has a port of its own, or a node that is ahead of the others would meet
            # them while they still run the previous point.
            group = replan(group, Placement(nodes_port=nodes.port + self._next_number))
        numbered = []
        for point in group:
            run_id = f"{self.sweep_id}.{self._next_number:03}" if self.sweep else new_id()
            tags = self._color_tag(point.identity) | point.tags
            folder_id = run_id if own_folders and not point.config.shared_output else ""
            numbered.append(replace(point, id=run_id, folder_id=folder_id, tags=tags))
            self._next_number += 1
        return numbered

    def _create(self, header: Header, point: Point, resources: ExitStack) -> RunDir:
        """Create a run directory, which stays locked until `resources` is closed."""
        run = RunDir(self.outputs / header.id)
        try:
            resources.callback(run.create(header, point.redactor).release)
            # The table can then name the run, even if its folder is deleted meanwhile.
            run.header = header
            if not header.is_sweep:
                write_text(run.artifacts.config, point.yaml)
                write_text(run.artifacts.references, point.references_yaml)
                write_text(run.artifacts.command, point.shell_lines(run.out) + "\n")
        except OSError as error:
            raise UsageError(
                f"Cannot write {run.path} ({describe(error)}). Make room, or work elsewhere."
            ) from error
        self.upload(run, point)
        return run

    def upload(self, run: RunDir, point: Point) -> None:
        """Hand a run to the uploader, unless it is offline or another process uploads it."""
        uri = point.store or self._default_store
        if self._uploads and uri != address.OFFLINE and may_write(uri) and not point.plan.node_rank:
            if self._project and uri == self._project.store:
                self._project.adopt(run)
            self.uploading.append((run, uri))
            self.uploader.add(run, uri)

    def announce(self, point: Point) -> None:
        """Count the point as started, and say where its run directory is."""
        self.started += 1
        of_total = "" if point.is_trial or point.config.is_adaptive else f"/{self.total}"
        progress = f"[{self.started}{of_total}] " if self.sweep else ""
        say(f"{progress}{point.name} -> {OUTPUTS}/{point.id}")

    def say_details(self, point: Point, run: RunDir, ended: Ended | None, result: Result) -> None:
        """Call the plan's epilogues. Say each note once, and a doubt once for each arm."""
        if ended:
            for epilogue in point.plan.epilogues:
                epilogue(run, ended, result)
        for note in map(Note.of, result.notes):
            subject = point.name if note.is_doubt and not point.is_trial else ""
            if (said := (subject, ANY_FIGURE.sub("", note))) not in self._notes_said:
                self._notes_said.add(said)
                say(f"{point.name}: {note}")

    def open_group(self, group: PointGroup, resources: ExitStack) -> list[tuple[Point, RunDir]]:
        """Return the points that can start, with their new directories. Refuse the others."""
        opened = []
        # The checks ran just before the first group. For a later one, hours may have passed, and
        # a port may have been taken.
        check_again = self.started > 0
        for point in group:
            try:
                if check_again:
                    point.check()
                if point.folder_id:
                    point = replace(point, plan=point.outputs().move(point.folder_id))
                opened.append((point, self._create(point.header(self.sweep_id), point, resources)))
                if may_use_another_mlflow(point.plan):
                    unlinked = default_store.unlinked(self._working_dir, point.plan.python)
                    resources.enter_context(unlinked)
                self.announce(point)
            except UsageError as error:
                self.refuse([point], str(error))
        return opened

    def refuse(self, points: Iterable[Point], reason: str, stopped: str = "error") -> None:
        """Record a run for each point that could not start, so that the comparison shows it.

        A sweep goes on without these points. For a single job, this raises UsageError instead.
        """
        if not self.sweep:
            raise UsageError(reason)
        for point in points:
            self.started += 1
            say(f"{point.name} was not run. {reason}")
            ended = Ended(clock.now(), None, stopped, point.redactor.text(f"not run: {reason}"))
            try:
                with ExitStack() as resources:
                    run = self._create(point.header(self.sweep_id), point, resources)
                    run.artifacts.command.unlink()
                    self.add_result(PointResult(point, ended, self.finalize(run, ended), run))
            except UsageError:
                self.add_result(PointResult(point))

    def add_result(self, result: PointResult) -> None:
        """Record what became of a point. Any thread may call this."""
        self._results.append(result)

    @property
    def results(self) -> list[PointResult]:
        """The results so far, in the order of their ids, in which SWEEP.1000 follows SWEEP.999."""
        return sorted(self._results, key=lambda result: (len(result.point.id), result.point.id))

    def all_runs(self) -> list[Run]:
        """Return the runs so far, with those that a resumed sweep had before."""
        return [Run.of(run, run.result()) for run in self._earlier] + recorded_runs(self.results)

    def finalize(self, run: RunDir, ended: Ended | None = None) -> Result | None:
        """Derive a run's result in another process, and return it unless that fails.

        `ended` is added to the journal first. It is for a run whose end no job has recorded.
        """
        if run.is_gone:
            say(f"{run.path} was deleted or moved while it ran, so it has no log or result.")
            self.uploader.nudge()
            return None
        try:
            if ended:
                append_events(run.journal, [ended])
        except OSError as error:
            say(f"Cannot record the end of {run.header.name} ({describe(error)}).")
        reason = self._finalizer.finalize(run)
        if reason:
            advice = " What was recorded is kept: remove the cause, then run `mltrace sync`."
            say(f"Cannot summarise {run.path} ({reason}).{'' if run.is_gone else advice}")
            # The notes say what was not recorded, and there is now no result to show them.
            for note in read_history(run.journal).notes:
                say(note)
        self.uploader.nudge()
        return None if run.damage() else run.result()
