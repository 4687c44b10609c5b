"""The commands that start jobs."""

from collections.abc import Sequence

from mltrace.errors import UsageError
from mltrace.launch import allocation, arguments, compose
from mltrace.launch.desk import Runner
from mltrace.launch.drafts import Draft
from mltrace.launch.in_turn import InTurn
from mltrace.launch.kinds import plan_for_elsewhere, plan_here
from mltrace.launch.points import Group, prepare
from mltrace.launch.project import Project
from mltrace.launch.sweep import Sweep
from mltrace.report.console import say, show


def preflight(groups: Sequence[Group]) -> None:
    """Raises UsageError for what would stop a point, and says what would weaken it."""
    plans = [point.plan for group in groups for point in group]
    for warning in dict.fromkeys(w for plan in plans for check in plan.checks for w in check()):
        say(warning)
    for problem in {plan.gpus.problem for plan in plans} - {None, "gpus=0"}:
        say(f"No GPU metrics: {problem}.")


def _runner(composer: compose.Composer, groups: Sequence[Group]) -> Runner:
    if composer.plugin("launcher"):
        from mltrace.launch.cluster import Cluster

        return Cluster(groups)
    if any(group[0].config.parallel for group in groups):
        from mltrace.launch.side_by_side import SideBySide

        return SideBySide(groups)
    return InTurn()


def _groups(composer: compose.Composer, drafts: Sequence[Draft]) -> list[Group]:
    elsewhere = bool(composer.plugin("launcher"))
    resolved = {draft: draft.resolve(elsewhere=elsewhere) for draft in drafts}
    planner = plan_for_elsewhere if elsewhere else plan_here
    return prepare(resolved, planner, names_suffice=not composer.plugin("sweeper"))


def _without_dry_runs(groups: list[Group], is_sweep: bool) -> list[Group]:
    real = []
    for group in groups:
        if not any(point.config.dry_run for point in group):
            real.append(group)
            continue
        for point in group:
            text = allocation.described(group) if point.draft.launcher else point.commands()
            show((f"# {' '.join(point.name.split())}\n" if is_sweep else "") + text)
    return real


def _run(groups: list[Group], is_sweep: bool, sweep: Sweep) -> int:
    first, earlier = groups[0][0], None
    if first.config.resume:
        from mltrace.launch.resume import Resumption

        if first.plan.place:
            raise UsageError("Nodes cannot agree on what to resume. Use hydra/launcher=slurm.")
        resumption = Resumption(groups)
        if earlier := resumption.find(sweep.desk.outputs):
            groups = resumption.take_over(earlier, sweep.desk, sweep)
            sweep.reopen(earlier, first)
    if not earlier:
        sweep.open([point for group in groups for point in group], is_sweep)
    sweep.run(groups)
    return sweep.close_up()


def launch(job: str, argv: Sequence[str]) -> int:
    """Returns the exit status."""
    project = Project.find()
    parsed = arguments.parse(job, argv, compose.CONF)
    with compose.session(job, parsed) as composer:
        study = None
        if composer.plugin("sweeper"):
            from mltrace.launch.study import Study

            study = Study(composer, lambda drafts: _groups(composer, drafts))
        groups = study.sample if study else _groups(composer, composer.grid())
        points = [point for group in groups for point in group]
        if parsed.show_config:
            show("---\n".join(point.yaml for point in points).rstrip())
            return 0
        is_sweep = parsed.multirun or len(points) > 1 or points[0].config.resume
        is_sweep = is_sweep or bool(composer.plugin("launcher"))
        if not (groups := _without_dry_runs(groups, is_sweep)):
            return 0
        runner = _runner(composer, groups)
        preflight(groups)
        with Sweep(runner, project) as sweep:
            return study.run(sweep) if study else _run(groups, is_sweep, sweep)
