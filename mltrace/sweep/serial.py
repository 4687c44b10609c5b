"""Run groups on this machine, one after another. The parallel runner also uses `run_group`."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

from mltrace.errors import UsageError
from mltrace.probes.nvml import Gpu
from mltrace.record import peers
from mltrace.record.rundir import RunDir
from mltrace.report.progress import Board, on_terminal
from mltrace.runner import gpus
from mltrace.runner.barrier import Barrier
from mltrace.runner.execute import Execution
from mltrace.runner.signals import SIGNAL_LATENCY_S, Interrupts
from mltrace.sweep.placement import claim_configured_ports
from mltrace.sweep.points import Point, PointGroup
from mltrace.sweep.runs import PointResult, RunRegistry


def run_group(
    members: list[tuple[Point, RunDir]],
    runs: RunRegistry,
    interrupts: Interrupts,
    board: Board | None = None,
) -> None:
    """Execute and finalize the points of one group, all at the same time.

    If there is a board, it shows their progress, and decides how their output is printed.
    """
    barrier = Barrier(len(members))

    def run_point(point: Point, run: RunDir) -> None:
        try:
            gpu_ids = ",".join(str(gpu.index) for gpu in point.plan.gpus.gpus)
            verbose = point.config.verbose
            row = board.row(point.name, gpu_ids, point.hints.steps, verbose) if board else None
            plan = replace(point.plan, is_trial=point.is_trial or point.plan.is_trial)
            execution = Execution(plan, run, point.redactor, interrupts, barrier, row)
            ended = execution.run(runs.uploader.start)
        finally:
            # The other replicas must not wait for one that has failed.
            barrier.arrive(run)
        if point.plan.place and not point.plan.node_rank:
            peers.await_others(run, lambda: interrupts.first is not None)
        finished = PointResult(point, ended, runs.finalize(run), run)
        # The run is safe by now, however long the terminal takes.
        execution.drain_output()
        if row:
            row.close(point.id, finished.result, finished.acceptable)
        if finished.result:
            runs.say_details(point, run, ended, finished.result)
        runs.add_result(finished)

    with ThreadPoolExecutor(len(members) or 1) as threads:
        futures = [threads.submit(run_point, point, run) for point, run in members]
        # The main thread must wake now and then, so that it can handle signals.
        while wait(futures, SIGNAL_LATENCY_S).not_done:
            pass
        for future in futures:
            future.result()


class SerialRunner:
    """Runs one group at a time, on the GPUs and ports that its config names."""

    def __init__(self, runs: RunRegistry, interrupts: Interrupts) -> None:
        self._runs = runs
        self._interrupts = interrupts
        # The MiB that were in use on each GPU before the last group that had it.
        self._memory_before: dict[Gpu, float] = {}

    def run(self, groups: list[PointGroup]) -> None:
        runs = self._runs
        is_quiet = runs.sweep and on_terminal() and not any(g[0].config.verbose for g in groups)
        with Board(runs.total, runs.started) if is_quiet else nullcontext() as board:
            self._run(groups, board)

    def _run(self, groups: list[PointGroup], board: Board | None) -> None:
        for group in groups:
            self._wait_for_gpu_memory(group)
            if self._interrupts.first:
                return
            with ExitStack() as resources:
                try:
                    claim_configured_ports(group, resources)
                    group = [self._with_folder_of_node_0(point) for point in group]
                except UsageError as error:
                    self._runs.refuse(group, str(error))
                else:
                    members = self._runs.open_group(group, resources)
                    run_group(members, self._runs, self._interrupts, board)

    def _with_folder_of_node_0(self, point: Point) -> Point:
        """Name the point's own folders after node 0's run, as each node has an id of its own."""
        place = point.plan.place
        if not (place and place.rank and point.folder_id and point.outputs().names):
            return point
        first = peers.await_first(place, self._runs.outputs, lambda: bool(self._interrupts.first))
        return replace(point, folder_id=first.header.id)

    def _wait_for_gpu_memory(self, group: PointGroup) -> None:
        """Wait until the memory that earlier groups took on this group's GPUs is free again."""
        wanted = tuple({gpu for point in group for gpu in point.plan.gpus.gpus})
        # If a GPU cannot be read, the run itself reports that.
        with suppress(Exception):
            before = {gpu: mib for gpu, mib in self._memory_before.items() if gpu in wanted}
            gpus.await_release(before, lambda: self._interrupts.first is not None)
            self._memory_before |= gpus.memory_in_use(wanted)
