"""Run groups one after another."""

from contextlib import ExitStack, suppress

from mltrace.launch.desk import Desk
from mltrace.launch.group import Done, run_together
from mltrace.launch.points import Group
from mltrace.probes.nvml import Gpu
from mltrace.runner import gpus


class InTurn:
    def __init__(self) -> None:
        self._memory_before: dict[Gpu, float] = {}

    def __call__(self, groups: list[Group], desk: Desk) -> list[Done]:
        done: list[Done] = []
        for group in groups:
            self._await_gpus(group, desk)
            if desk.interrupts.first:
                break
            with ExitStack() as owning:
                members, refused = desk.open(group, owning)
                done += run_together(members, desk.interrupts, desk.uploader) + refused
        return done

    def _await_gpus(self, group: Group, desk: Desk) -> None:
        wanted = tuple({gpu for point in group for gpu in point.plan.gpus.gpus})
        # A GPU that cannot be read is reported by the run itself.
        with suppress(Exception):
            before = {gpu: mib for gpu, mib in self._memory_before.items() if gpu in wanted}
            gpus.await_release(before, lambda: desk.interrupts.first is not None)
            self._memory_before |= gpus.memory_in_use(wanted)
