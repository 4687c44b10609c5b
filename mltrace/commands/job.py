"""The commands that start jobs."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mltrace.config import arguments, compose
from mltrace.config.drafts import Draft
from mltrace.errors import UsageError
from mltrace.jobs.kinds import plan_for_elsewhere, plan_here
from mltrace.record.rundir import OUTPUTS
from mltrace.report.console import say, show
from mltrace.sweep import allocation
from mltrace.sweep.desk import Runner
from mltrace.sweep.mlflow_project import Project
from mltrace.sweep.points import Point, PointGroup, prepare
from mltrace.sweep.serial import InTurn
from mltrace.sweep.session import Sweep


def _distinct(groups: Sequence[PointGroup]) -> list[Point]:
    """The repeats of a point are one object, listed several times."""
    return list({id(point): point for group in groups for point in group}.values())


def preflight(groups: Sequence[PointGroup]) -> None:
    """Raises UsageError for what would stop a point, and says what would weaken it."""
    plans = [point.plan for point in _distinct(groups)]
    for warning in dict.fromkeys(w for plan in plans for check in plan.checks for w in check()):
        say(warning)
    for problem in {plan.gpus.problem for plan in plans} - {None, "gpus=0"}:
        say(f"No GPU metrics: {problem}.")


def _runner(composer: compose.Composer, groups: Sequence[PointGroup]) -> Runner:
    if composer.plugin("launcher"):
        from mltrace.sweep.slurm import Cluster

        return Cluster(groups)
    if any(group[0].config.parallel for group in groups):
        from mltrace.sweep.parallel import SideBySide

        return SideBySide(groups)
    return InTurn()


def _groups(composer: compose.Composer, drafts: Sequence[Draft]) -> list[PointGroup]:
    elsewhere = bool(composer.plugin("launcher"))
    resolved = {draft: draft.resolve(elsewhere=elsewhere) for draft in drafts}
    planner = plan_for_elsewhere if elsewhere else plan_here
    return prepare(resolved, planner, names_suffice=not composer.plugin("sweeper"))


def _is_dry(group: PointGroup) -> bool:
    return any(point.config.dry_run for point in group)


def _dry_run_text(groups: Sequence[PointGroup], is_sweep: bool) -> str:
    texts = []
    for group in filter(_is_dry, groups):
        for point in group:
            text = allocation.described(group) if point.draft.launcher else point.commands()
            texts.append((f"# {' '.join(point.name.split())}\n" if is_sweep else "") + text)
    return "\n".join(texts)


def _still_to_run(groups: list[PointGroup], project: Project | None) -> list[PointGroup]:
    """For a dry run of a resumed sweep."""
    from mltrace.sweep.resume import Resumption

    resumption = Resumption(groups)
    earlier = resumption.find(project.outputs if project else Path(OUTPUTS))
    return resumption.preview(earlier) if earlier else groups


def _representatives(groups: Sequence[PointGroup]) -> list[Point]:
    """Return a few points whose shared params and tags are those that all the points share.

    A sweep's own run records these. Finding them among thousands of points takes long, so it is
    done here, where a signal still ends mltrace at once.
    """
    chosen: list[Point] = []
    shared: set[tuple[str, str, str]] = set()
    for point in _distinct(groups):
        header = point.header(None)
        own = {("param", *item) for item in header.params.items()}
        own |= {("tag", *item) for item in header.tags.items()}
        if not (chosen and shared <= own):
            shared = shared & own if chosen else own
            chosen.append(point)
    return chosen


def _run(
    groups: list[PointGroup], representatives: list[Point], is_sweep: bool, sweep: Sweep
) -> int:
    first, earlier = groups[0][0], None
    if first.config.resume:
        from mltrace.sweep.resume import Resumption

        if first.plan.place:
            raise UsageError("Nodes cannot agree on what to resume. Use hydra/launcher=slurm.")
        resumption = Resumption(groups)
        if earlier := resumption.find(sweep.desk.outputs):
            groups = resumption.take_over(earlier, sweep.desk, sweep)
            sweep.reopen(earlier, first)
    if not earlier:
        sweep.open(representatives, is_sweep)
    sweep.run(groups)
    return sweep.close_up()


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """End at once on Ctrl-C or SIGTERM, for use while there is nothing to clean up.

    A KeyboardInterrupt will not do: inside OmegaConf it can turn into an error about the config.
    """
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {n: signal.signal(n, lambda number, _: os._exit(128 + number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _end_dry_run(shown: str, project: Project | None) -> int:
    if project:
        project.record_dry_run(shown or "# No point is left to run.")
    return 0


def launch(job: str, argv: Sequence[str]) -> int:
    """Returns the exit status."""
    project = Project.find()
    parsed = arguments.parse(job, argv, compose.CONF)
    with ExitStack() as session:
        with _exiting_on_signals():
            composer = session.enter_context(compose.session(job, parsed))
            study = None
            if composer.plugin("sweeper"):
                from mltrace.sweep.optuna_study import Study

                study = Study(composer, lambda drafts: _groups(composer, drafts))
            groups = study.sample if study else _groups(composer, composer.grid())
        points = [point for group in groups for point in group]
        if parsed.show_config:
            shown = "---\n".join(point.yaml for point in points).rstrip()
            show(shown)
            return _end_dry_run(shown, project)
        is_sweep = parsed.multirun or len(points) > 1 or points[0].config.resume
        is_sweep = is_sweep or bool(composer.plugin("launcher"))
        if points[0].config.resume and all(map(_is_dry, groups)):
            groups = _still_to_run(groups, project)
        shown = _dry_run_text(groups, is_sweep)
        if shown:
            show(shown)
        groups = [group for group in groups if not _is_dry(group)]
        if not groups:
            return _end_dry_run(shown, project)
        runner = _runner(composer, groups)
        preflight(groups)
        representatives = _representatives(groups)
        with Sweep(runner, project) as sweep:
            status = study.run(sweep) if study else _run(groups, representatives, is_sweep, sweep)
    if project:
        project.point_to_results()
    return status
