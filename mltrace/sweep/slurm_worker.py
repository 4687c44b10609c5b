"""On a compute node: plan a submitted group for the GPUs and ports here, and only record it."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hydra.core.utils import setup_globals

from mltrace.errors import UsageError
from mltrace.probes import slurm
from mltrace.record.files import write_text
from mltrace.record.rundir import new_id
from mltrace.sweep.desk import Desk
from mltrace.sweep.placement import placed, with_own_ports
from mltrace.sweep.points import PointGroup
from mltrace.sweep.serial import InTurn

_ROLL_CALL_S = 600.0


def _planned(group: PointGroup, nodes: int, owning: ExitStack) -> PointGroup:
    configs = group[0].draft.resolve().values()
    group = [replace(point, config=config) for point, config in zip(group, configs, strict=True)]
    group = placed(group, {}) if nodes > 1 else with_own_ports(placed(group, {}), {}, owning)
    for check in (check for point in group for check in point.plan.checks):
        check()
    return group


def _roll_call(desk: Desk, run_id: str, nodes: int, problem: str) -> str:
    """Any node's problem. Without this, the others would wait for one that cannot start."""
    answers = [desk.own.submitted / f"{run_id}.node{rank}" for rank in range(nodes)]
    write_text(answers[slurm.task_rank() or 0], problem)
    deadline = time.monotonic() + _ROLL_CALL_S
    while absent := set(answers) - set(desk.own.submitted.iterdir()):
        if desk.interrupts.first:
            return problem
        if time.monotonic() > deadline:
            return f"node {answers.index(min(absent))} did not start. See {desk.own.submitted}."
        time.sleep(0.5)
    said = ((rank, answer.read_text(errors="replace")) for rank, answer in enumerate(answers))
    return next((f"node {rank}: {text}" for rank, text in said if text), "")


def work(group: PointGroup, outputs: Path, sweep_id: str, nodes: int) -> None:
    setup_globals()
    desk = Desk(outputs, sweep_id, uploads=False, total=len(group))
    desk.interrupts.install()
    leads, problem = not slurm.task_rank(), ""
    with ExitStack() as owning:
        try:
            group = _planned(group, nodes, owning)
        except UsageError as error:
            problem = group[0].redactor.text(str(error))
        if nodes > 1:
            problem = _roll_call(desk, group[0].id, nodes, problem)
        if problem:
            done = [desk.refuse(point, problem) for point in group if leads]
        else:
            if not leads:
                desk.sweep_id, group = None, [replace(group[0], id=new_id())]
            done = InTurn(claims_ports=False)([group], desk)
    # Another node's status could make srun kill node 0 while it finalizes.
    if leads and not all(one.acceptable for one in done):
        raise SystemExit(1)
