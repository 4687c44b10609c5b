"""`parallel=true`: run groups at the same time, each on GPUs and ports of its own."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

from mltrace.errors import UsageError
from mltrace.jobs import common
from mltrace.probes import nvml, visible
from mltrace.probes.nvml import Gpu
from mltrace.record import tag_names
from mltrace.report.progress import Board
from mltrace.sweep.desk import Desk
from mltrace.sweep.group import Done, run_together
from mltrace.sweep.placement import with_own_ports
from mltrace.sweep.points import PointGroup
from mltrace.sweep.pool import Pool

_POLL_S = 0.25


def _need(group: PointGroup) -> int:
    """A job that would see every GPU gets one."""
    planned = [point.plan for point in group if point.plan.gpus.gpus]
    return sum(len(plan.gpus.gpus) if plan.hints.gpus_assigned else 1 for plan in planned)


class SideBySide:
    def __init__(self, groups: Sequence[PointGroup]) -> None:
        for point in (point for group in groups for point in group):
            if isinstance(point.config.gpus, list | str) or visible.VARIABLE in point.config.env:
                raise UsageError(
                    "With parallel=true, gpus is the count for each point. Choose the GPUs to "
                    f"share out by starting mltrace with {visible.VARIABLE} set."
                )
            if point.plan.place:
                raise UsageError("Points that span nodes run one by one. Drop parallel=true.")
        names = visible.named(nvml.inventory(), common.environment(groups[0][0].config))
        self._pool = Pool(names, max(map(_need, groups)))
        # With the GPUs that each has, and what holds its claims and its directories.
        self._running: dict[Future[list[Done]], tuple[list[Gpu], ExitStack]] = {}

    def __call__(self, groups: list[PointGroup], desk: Desk) -> list[Done]:
        waiting, done = list[PointGroup](), list[Done]()
        for group in groups:
            try:
                self._pool.require(_need(group))
                waiting.append(group)
            except UsageError as error:
                done += desk.turn_down(group, error)
        self._pool.remember(desk.own.points() if desk.sweep_id else [])
        with (
            Board(desk.total, desk.begun) as board,
            ThreadPoolExecutor(len(groups) or 1) as threads,
        ):
            while self._running or (waiting and not desk.interrupts.first):
                if not desk.interrupts.first and (turn := self._next(waiting)):
                    group, gpus = waiting.pop(turn[0]), turn[1]
                    done += self._start(group, gpus, desk, threads, board)
                else:
                    done += self._collect()
        return done

    def _next(self, waiting: list[PointGroup]) -> tuple[int, list[Gpu]] | None:
        """The first group that can start now, and its GPUs."""
        on_cpu = sum(not gpus for gpus, _ in self._running.values())
        self._pool.look()
        for number, group in enumerate(waiting):
            if need := _need(group):
                if gpus := self._pool.take(group[0].tags[tag_names.POINT], need):
                    return number, gpus
            elif on_cpu < len(os.sched_getaffinity(0)):
                return number, []
        return None

    def _changes(self, group: PointGroup, gpus: list[Gpu]) -> dict[str, object]:
        changes: dict[str, object] = {}
        if gpus:
            changes[f"env.{visible.VARIABLE}"] = ",".join(map(self._pool.names.__getitem__, gpus))
            if group[0].plan.kind == "run":
                changes["gpus"] = len(gpus)
        return changes

    def _start(
        self,
        group: PointGroup,
        gpus: list[Gpu],
        desk: Desk,
        threads: ThreadPoolExecutor,
        board: Board,
    ) -> list[Done]:
        """Returns the points that could not start."""
        owning = ExitStack()
        owning.callback(self._pool.give_back, gpus)
        try:
            group = with_own_ports(group, self._changes(group, gpus), owning)
        except UsageError as error:
            owning.close()
            return desk.turn_down(group, error)
        members, refused = desk.open(group, owning)
        future = threads.submit(run_together, members, desk.interrupts, desk.uploader, board)
        self._running[future] = gpus, owning
        return refused

    def _collect(self) -> list[Done]:
        if not self._running:
            time.sleep(_POLL_S)
        done = []
        for future in wait(self._running, _POLL_S, FIRST_COMPLETED).done:
            self._running.pop(future)[1].close()
            done += future.result()
        return done
