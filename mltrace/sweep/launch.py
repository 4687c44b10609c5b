"""Turn a job's command line into points and a search, and run that or show what it would run."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mltrace import feature_table
from mltrace.config import compose, overrides, unused_vars
from mltrace.config.arguments import Arguments
from mltrace.config.compose import Composer
from mltrace.console import say, show, stdout_to_stderr
from mltrace.imports import starting_up
from mltrace.process.supervised import keepers_reused
from mltrace.sweep.mlflow_project import Project, outputs_folder
from mltrace.sweep.points import PointGroup, own_folders_note, plan_drafts, points_in
from mltrace.sweep.resume import FindFolders, Resume
from mltrace.sweep.search import Search
from mltrace.sweep.session import SweepSession
from mltrace.sweep.slurm import describe_request


@contextmanager
def exiting_on_signals() -> Iterator[None]:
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


def plan_command_line(composer: Composer) -> list[PointGroup]:
    """Return the grid or, if a sweeper chooses the points, one point that it could choose."""
    if composer.plugin("sweeper"):
        example = {key: overrides.first(override) for key, override in composer.swept.items()}
        return plan_drafts(composer, [composer.draft(example)])
    return plan_drafts(composer, composer.grid())


def choose_search(composer: Composer, groups: list[PointGroup], is_sweep: bool) -> Search:
    """Return the first of the features' searches that the config asks for, or else the grid."""
    searches = (factory(composer, groups) for factory in feature_table.parts("searches"))
    return next(filter(None, searches), None) or Search(groups, is_sweep)


def dry_run_text(groups: Sequence[PointGroup], with_names: bool = True) -> str:
    """Return the commands of the groups."""
    lines = []
    for group in groups:
        for point in group:
            if with_names:
                lines.append(f"# {' '.join(point.name.split())}")
            lines.append(describe_request(group) if point.draft.launcher else point.shell_lines())
    return "\n".join(lines)


def _show_only(preview: str, project: Project | None) -> int:
    if preview:
        show(preview)
    if project:
        project.record_dry_run(preview or "# No point is left to run.")
    return 0


def run_command_line(job: str, arguments: Arguments, find_folders: FindFolders) -> int:
    """Run the jobs of a command line, and return the exit status."""
    project = Project.find()
    # Hydra must stay set up while the jobs run, because a search composes its trials as it goes.
    with stdout_to_stderr(arguments.as_json), keepers_reused(), ExitStack() as hydra:
        with exiting_on_signals(), starting_up():
            composer = hydra.enter_context(compose.hydra_session(job, arguments))
            groups = plan_command_line(composer)
            for warning in unused_vars.warnings([group[0].draft for group in groups]):
                say(warning)
        points = points_in(groups)
        if arguments.show_config:
            return _show_only("---\n".join(point.yaml for point in points).rstrip(), project)
        config = points[0].config
        is_search = config.is_adaptive or bool(composer.plugin("sweeper"))
        has_several_runs = arguments.multirun or len(points) > 1 or is_search
        if has_several_runs and (note := own_folders_note(groups)):
            say(note)
        # A launcher makes a sweep of a single job too.
        is_sweep = has_several_runs or bool(config.resume or points[0].draft.launcher)
        search = choose_search(composer, groups, is_sweep)
        resume = Resume(search, outputs_folder(project), find_folders) if config.resume else None
        if any(point.config.dry_run for point in points):
            groups = resume.preview() if resume else search.groups
            return _show_only(dry_run_text(groups, is_sweep), project)
        session = SweepSession(search, project, resume, own_folders=has_several_runs)
        status = session.run()
        if project:
            project.point_to_results()
    if arguments.as_json and (document := session.as_json()):
        show(document)
    return status
