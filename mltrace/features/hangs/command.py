"""`mltrace stacks`: show where each process of a live run is now."""

import argparse

from mltrace.console import say, show
from mltrace.errors import UsageError
from mltrace.features.hangs import exchange, text
from mltrace.features.hangs.stacks import Trigger
from mltrace.finding import names
from mltrace.finding.finder import finding
from mltrace.finding.listing import is_running
from mltrace.record.journal import read_history
from mltrace.record.rundir import RunDir
from mltrace.wording import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=names.HELP)


def is_live(job: RunDir) -> bool:
    return not (job.result() or read_history(job.journal).ended) and is_running(job)


def live_jobs(name: str, command: str) -> list[list[RunDir]]:
    """Return the nodes of each running job that the name stands for. Raises UsageError."""
    with finding(None) as finder:
        found = finder.find(name)
    folders = [found.folders[job.id] for job in found.jobs if job.id in found.folders]
    if found.jobs and not folders:
        raise UsageError(
            f"{name} has no run directory here. Run `mltrace {command}` in the folder where the "
            "job was started, or name its run directory."
        )
    jobs: list[list[RunDir]] = []
    for job in filter(is_live, folders):
        if not any(node.path == job.path for nodes in jobs for node in nodes):
            jobs.append(exchange.running_nodes(job))
    if not jobs:
        saved = [job.artifacts.stacks for job in folders if job.artifacts.stacks.exists()]
        advice = f"Its stacks are in {saved[0]}." if saved else "`mltrace ls` shows what is."
        raise UsageError(f"{name} is not running. {advice}")
    return jobs


def _view(nodes: list[RunDir]) -> str | None:
    name = exchange.new_name(Trigger.COMMAND)
    try:
        snapshots = exchange.gather(nodes, name)
        exchange.discard(nodes, name)
    except OSError as error:
        raise UsageError(
            f"The request cannot be written to {nodes[0].stacks} ({error.strerror}). "
            "Run `mltrace stacks` as the user who started the job."
        ) from error
    if not snapshots:
        return None
    is_stalled = all(snapshot.is_stalled for snapshot in snapshots)
    return text.as_text(snapshots, text.summary(snapshots, is_stalled))


def run(args: argparse.Namespace) -> int:
    jobs = live_jobs(args.run, "stacks")
    status = 0
    for nodes in jobs:
        title = one_line(f"{nodes[0].header.id}, {nodes[0].header.name}")
        view = _view(nodes)
        if view is None:
            say(f"{title}, gave no answer. It may be starting, ending or suspended. Try again.")
            status = 1
        else:
            show(f"{title}:\n{view}\n" if len(jobs) > 1 else view)
    return status
