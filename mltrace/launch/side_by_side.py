"""`parallel=true`: run groups at the same time, each on GPUs and ports of its own."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

from mltrace.errors import UsageError
from mltrace.jobs import common
from mltrace.jobs.serve import ServeConfig
from mltrace.launch.desk import Desk
from mltrace.launch.group import Done, run_together
from mltrace.launch.points import POINT_TAG, Group, placed
from mltrace.launch.pool import Pool
from mltrace.probes import nvml, ports, visible
from mltrace.probes.nvml import Gpu
from mltrace.report.progress import Board

_POLL_S = 0.25


def _need(group: Group) -> int:
    """A job that would see every GPU gets one."""
    planned = [point.plan for point in group if point.plan.gpus.gpus]
    return sum(len(plan.gpus.gpus) if plan.hints.gpus_assigned else 1 for plan in planned)


def _ports(group: Group) -> set[int]:
    return {port for point in group if point.plan.service for port in point.plan.service.ports}


@dataclass(frozen=True)
class _Running:
    gpus: list[Gpu]
    ports: set[int]
    owning: ExitStack


class SideBySide:
    def __init__(self, groups: Sequence[Group]) -> None:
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
        self._running: dict[Future[list[Done]], _Running] = {}

    def __call__(self, groups: list[Group], desk: Desk) -> list[Done]:
        waiting, done = list(groups), list[Done]()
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
        return sorted(done, key=lambda one: (len(one.point.id), one.point.id))

    def _next(self, waiting: list[Group]) -> tuple[int, list[Gpu]] | None:
        """The first group that can start now, and its GPUs."""
        on_cpu = sum(not running.gpus for running in self._running.values())
        self._pool.look()
        for number, group in enumerate(waiting):
            if need := _need(group):
                if gpus := self._pool.take(group[0].tags[POINT_TAG], need):
                    return number, gpus
            elif on_cpu < len(os.sched_getaffinity(0)):
                return number, []
        return None

    def _changes(self, group: Group, gpus: list[Gpu]) -> dict[str, object]:
        changes: dict[str, object] = {}
        if gpus:
            changes[f"env.{visible.VARIABLE}"] = ",".join(map(self._pool.names.__getitem__, gpus))
            if group[0].plan.kind == "run":
                changes["gpus"] = len(gpus)
        taken = {port for running in self._running.values() for port in running.ports}
        if not isinstance(config := group[0].config, ServeConfig):
            port = ports.free(taken)
            # The second is where torchrun looks.
            names = (name for name in ("MASTER_PORT", "PET_MASTER_PORT") if name not in config.env)
            return changes | {f"env.{name}": port for name in names}
        shifts = count(0, max(config.port_stride, 1))
        shift = next(n for n in shifts if not taken & {port + n for port in _ports(group)})
        return changes | {f"ports.{name}": port + shift for name, port in config.ports.items()}

    def _start(
        self, group: Group, gpus: list[Gpu], desk: Desk, threads: ThreadPoolExecutor, board: Board
    ) -> list[Done]:
        """Returns the points that could not start."""
        owning, changes = ExitStack(), self._changes(group, gpus)
        try:
            group = placed(group, changes)
            if _ports(group) & {port for one in self._running.values() for port in one.ports}:
                raise UsageError(
                    "Another point has its ports. Set them in ports.*, not by replica."
                )
        except UsageError as error:
            self._pool.give_back(gpus)
            return [desk.refuse(point, str(error)) for point in group]
        members, refused = desk.open(group, owning)
        future = threads.submit(run_together, members, desk.interrupts, desk.uploader, board)
        own = {port for key, port in changes.items() if "MASTER" in key and isinstance(port, int)}
        self._running[future] = _Running(gpus, _ports(group) | own, owning)
        return refused

    def _collect(self) -> list[Done]:
        if not self._running:
            time.sleep(_POLL_S)
        done = []
        for future in wait(self._running, _POLL_S, FIRST_COMPLETED).done:
            running = self._running.pop(future)
            running.owning.close()
            self._pool.give_back(running.gpus)
            done += future.result()
        return done
