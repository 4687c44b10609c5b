"""Run a submitted group on its compute node. The process that submitted it uploads the runs."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hydra.core.utils import setup_globals

from mltrace.config.drafts import Placement
from mltrace.errors import UsageError
from mltrace.probes import slurm
from mltrace.record.files import write_text
from mltrace.record.rundir import RunDir, new_id
from mltrace.runner.signals import Interrupts
from mltrace.sweep.placement import place_on_free_ports
from mltrace.sweep.points import PointGroup, replan
from mltrace.sweep.runs import RunRegistry
from mltrace.sweep.serial import run_group

_WAIT_FOR_NODES_S = 600.0


def _plan_for_this_node(group: PointGroup, nodes: int, resources: ExitStack) -> PointGroup:
    """Resolve, plan and check the group again, now that its GPUs and environment are known."""
    configs = group[0].draft.resolve().values()
    group = [replace(point, config=config) for point, config in zip(group, configs, strict=True)]
    group = replan(group, Placement())
    if nodes == 1:
        # Other jobs of the sweep may run on the same node.
        group = place_on_free_ports(group, (), resources)
    for point in group:
        point.check()
    return group


def _problem_of_any_node(files: list[Path], problem: str, interrupts: Interrupts) -> str:
    """Share this node's problem with the others, and return the first that any node has, or "".

    Each node writes one of `files`. Without this, all would wait for a node that cannot start.
    """
    write_text(files[slurm.task_rank() or 0], problem)
    folder = files[0].parent
    deadline = time.monotonic() + _WAIT_FOR_NODES_S
    while absent := set(files) - set(folder.iterdir()):
        if interrupts.first:
            return problem
        if time.monotonic() > deadline:
            return f"node {files.index(min(absent))} did not start. See {folder}."
        time.sleep(0.5)
    problems = (file.read_text(errors="replace") for file in files)
    return next((f"node {rank}: {text}" for rank, text in enumerate(problems) if text), "")


def run_on_node(group: PointGroup, sweep: RunDir, nodes: int) -> None:
    """Run the group. submitit calls this once on each node of the job."""
    # This defines Hydra's resolvers, such as ${now:...}.
    setup_globals()
    interrupts = Interrupts()
    interrupts.install()
    runs = RunRegistry(sweep.path.parent, uploads=False)
    runs.total = len(group)
    is_first_node = not slurm.task_rank()
    # The other nodes record outside the sweep. Node 0 then adds their records to its run.
    runs.sweep = sweep if is_first_node else None
    problem = ""
    with ExitStack() as resources:
        try:
            group = _plan_for_this_node(group, nodes, resources)
        except UsageError as error:
            problem = group[0].redactor.text(str(error))
        if nodes > 1:
            files = [sweep.submitted / f"{group[0].id}.node{rank}" for rank in range(nodes)]
            problem = _problem_of_any_node(files, problem, interrupts)
        if problem and is_first_node:
            runs.refuse(group, problem)
        elif not (problem or interrupts.first):
            group = group if is_first_node else [replace(group[0], id=new_id())]
            run_group(runs.open_group(group, resources), runs, interrupts)
    # A failing status on another node could make srun kill node 0 while it finalizes.
    if is_first_node and not all(result.acceptable for result in runs.results):
        raise SystemExit(1)
